"""Comparing a rank's model with a whole one that the same process holds."""

import torch

import loadstone
from tests.models import inputs_for

BATCH = torch.tensor([[3, 14, 15, 92, 65, 35, 8, 0], [27, 18, 28, 0, 28, 45, 90, 4]])
MASK = torch.tensor([[1] * 6 + [0] * 2, [1] * 8])


def batch_for(model):
    """Two rows with padding, the padding token as a real one too, and ignored labels."""
    tokens = BATCH % model.config.get_text_config().vocab_size
    labels = tokens.masked_fill(MASK == 0, -100)
    labels[1, 2] = -100
    if model.main_input_name == "input_features":
        features = inputs_for(model)["input_features"]
        return {"input_features": torch.cat([features, features.flip(-1)]), "labels": labels}
    return {"input_ids": tokens, "attention_mask": MASK, "labels": labels}


def close(actual, expected, what, tolerance=2e-4, floor=0.0):
    """Within rounding of float32 sums in another order, as a share of the largest value."""
    scale = max(float(expected.detach().abs().max()), 1e-3) if expected.numel() else 1
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0,
        atol=max(tolerance * scale, floor),
        msg=lambda text: f"{what}: {text}",
    )


def own_part(model, name, whole):
    """What this rank should hold of a whole tensor: its pieces, and zeros around them."""
    path, _, attribute = name.rpartition(".")
    expected = torch.zeros_like(model.get_parameter(name))
    for own, part in loadstone.holding(model.get_submodule(path), attribute).pieces:
        expected[own.slices] = whole[part.slices]
    return expected


def assert_same_gradients(model, whole, nudged=None):
    """`nudged` is the whole model with other roundings. Some deep tiny models magnify those past
    the usual tolerance, and a gradient may then be off by as much as that one's is, ten times."""
    norms = [torch.nn.utils.clip_grad_norm_(each.parameters(), 1e9) for each in (model, whole)]
    ours = dict(model.named_parameters())
    for name, expected in whole.named_parameters():
        if name not in ours:
            assert not expected.requires_grad, name  # It is low-bit.
            continue
        assert (ours[name].grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            other = expected.grad if nudged is None else nudged.get_parameter(name).grad
            floor = 10 * float((other - expected.grad).abs().max())
            part = own_part(model, name, expected.grad)
            close(ours[name].grad.detach(), part, f"gradient of {name}", floor=floor)
    close(*norms, "the norm")


def assert_same_pass(model, whole, batch=None, nudged=None):
    """The logits, the loss, every gradient and their norm."""
    batch = batch or batch_for(whole)
    ours, theirs, *others = (each(**batch) for each in (model, whole, nudged) if each is not None)
    close(ours.logits, theirs.logits, "logits")
    for each in (ours, theirs, *others):
        if getattr(each, "loss", None) is None:
            each.loss = each.logits.square().mean()
        each.loss.backward()
    close(ours.loss, theirs.loss, "loss")
    assert_same_gradients(model, whole, nudged)


def generated(model, **options):
    inputs = inputs_for(model)
    inputs.pop("decoder_input_ids", None)
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False} | options
    return model.generate(**inputs, **settings)


def cut_names(model):
    return {e.name for e in loadstone.report(model).entries if e.held_shape != e.shape}
