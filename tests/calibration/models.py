"""Tiny models whose inputs are far from white noise, as those of trained models are."""

import torch

import loadstone
from loadstone.testing import tiny_checkpoint, tiny_model


def structured(folder, model_type="llama", **config):
    """A checkpoint with a tokenizer. Its matrices have spectra that decay."""
    tiny_checkpoint(folder, model_type, **config)
    save_structured(tiny_model(model_type, **config), folder)
    return folder


def save_structured(model, folder):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.ndim in (2, 3) and min(weight.shape[-2:]) > 16:
            left, _, right = torch.linalg.svd(
                torch.randn(weight.shape, generator=generator), full_matrices=False
            )
            weight.data = left * torch.logspace(0.3, -1.3, right.shape[-2]) @ right
    model.save_pretrained(folder)


def ids(seed, rows=8, length=48):
    return torch.randint(3, 128, (rows, length), generator=torch.Generator().manual_seed(seed))


def calibrated(scheme="int4", **options):
    return loadstone.Quantization(scheme, **{"calibration": [{"input_ids": ids(0, 32)}], **options})


def divergence(model, dense, batch=None):
    batch = batch or {"input_ids": ids(1)}
    with torch.no_grad():
        own, reference = (each(**batch).logits.log_softmax(-1) for each in (model, dense))
    return (reference.exp() * (reference - own)).sum(-1).mean().item()


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
