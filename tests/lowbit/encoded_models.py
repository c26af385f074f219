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
                pieces = self._stored_as(name, weight.data).items()
                for part, (stored, (expert, matrix)) in enumerate(pieces):
                    *rows, columns = matrix.shape
                    encoding = ENCODINGS[self.encoding](columns, expert)
                    count = matrix[..., 0].numel()
                    fields = random_fields(encoding, count, columns, seed + 100 * part)
                    matrix.copy_(reference_values(encoding, fields).view(matrix.shape))
                    fields = {key: field.view(*rows, -1) for key, field in fields.items()}
                    encoded[stored] = encoding, fields, matrix.shape
        return model.eval(), encoded

    def _stored_as(self, name, weight):
        """The checkpoint's tensors for a parameter, each with the number of its expert."""
        if weight.ndim == 2 or "act_order" not in self.encoding:
            return {name: (0, weight)}
        experts = name.rpartition(".")[0].replace(".mlp.", ".block_sparse_moe.")
        parts = ("w1", "w3") if name.endswith("gate_up_proj") else ("w2",)
        return {
            f"{experts}.{expert}.{part}.weight": (expert, matrix)
            for expert, fused in enumerate(weight)
            for part, matrix in zip(parts, fused.chunk(len(parts)), strict=True)
        }

    def dense(self):
        return self._weights()[0]

    @loadstone.hookimpl
    def resolve_checkpoint(self, source):
        if source != "encoded":
            return None
        model, encoded = self._weights()
        tensors = {name: each.detach() for name, each in model.named_parameters() if each.ndim < 3}
        for name, (encoding, fields, shape) in encoded.items():
            tensors[name] = loadstone.LazyTensor.from_encoded(
                encoding, fields, shape, torch.float32
            )
        config = {**model.config.to_dict(), "architectures": [type(model).__name__]}
        return loadstone.Checkpoint(tensors, config=config, name="encoded")

    def load(self, **options):
        return loadstone.load("encoded", plugins=[self], **{"dtype": "float32", **options})
