"""Tiny models whose weights are stored in one encoding, and the same models dense."""

from dataclasses import dataclass

import torch

import loadstone
from loadstone.testing import tiny_model
from tests.lowbit.encodings import ENCODINGS, random_fields, reference_values

# Two and three ranks cut the heads at 96 and 64 columns, and the MLP at 192 and 128.
_SIZES = {"hidden_size": 192, "intermediate_size": 384, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 32}


@dataclass(frozen=True)
class EncodedSource:
    """A plugin whose source ``"encoded"`` has every matrix but the router in one encoding."""

    encoding: str
    model_type: str = "llama"
    tied: bool = False

    def _weights(self):
        model = tiny_model(self.model_type, tie_word_embeddings=self.tied, **_SIZES, **_HEADS)
        encoded = {}
        for seed, (name, weight) in enumerate(model.named_parameters()):
            if weight.ndim > 1 and not name.endswith(".gate.weight"):
                *rows, columns = weight.shape
                encoding = ENCODINGS[self.encoding](columns)
                fields = random_fields(encoding, weight[..., 0].numel(), columns, seed)
                weight.data = reference_values(encoding, fields).view(weight.shape)
                encoded[name] = encoding, {k: f.view(*rows, -1) for k, f in fields.items()}
        return model.eval(), encoded

    def dense(self):
        return self._weights()[0]

    @loadstone.hookimpl
    def resolve_checkpoint(self, source):
        if source != "encoded":
            return None
        model, encoded = self._weights()
        tensors = {name: weight.detach() for name, weight in model.named_parameters()}
        for name, (encoding, fields) in encoded.items():
            shape = tensors[name].shape
            tensors[name] = loadstone.LazyTensor.from_encoded(
                encoding, fields, shape, torch.float32
            )
        config = {**model.config.to_dict(), "architectures": [type(model).__name__]}
        return loadstone.Checkpoint(tensors, config=config, name="encoded")

    def load(self, **options):
        return loadstone.load("encoded", plugins=[self], **{"dtype": "float32", **options})
