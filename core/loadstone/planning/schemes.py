"""Which scheme each weight is to have, and the encoding that its quantizer gives for that."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import OptionError, PluginError
from loadstone.base.quantization import Quantization
from loadstone.base.request import matches_glob
from loadstone.lazy.encoded import Dequantized, as_encoded, columns_last, holds_encoded
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lowbit.encoding import Encoding
from loadstone.planning.fused import fused_name
from loadstone.planning.inputs import LoadInputs
from loadstone.plugins.claims import Claim, blame_plugin
from loadstone.plugins.param import Param
from loadstone.plugins.quantizer import Dense, Quantizer


class Schemes:
    """A layer has the scheme of the first glob that matches it, or one that is fused with it."""

    def __init__(self, inputs: LoadInputs, params: Sequence[Param]):
        options, self._inputs = inputs.request.quantization, inputs
        assert options is not None
        self._options, self._quantizers = options, {options.scheme: inputs.quantizer}
        self._named: dict[str, str] = {}
        for pattern, scheme in dict(options.schemes).items():
            found = [
                p for p in params if any(matches_glob(n, [pattern]) for n in (p.name, *p.tied))
            ]
            if not found:
                raise OptionError(
                    f"Quantization(schemes=...) has {pattern!r}, which matches no module."
                )
            for param in found:
                self._named.setdefault(fused_name(param.name), scheme)

    def is_named(self, param: Param) -> bool:
        return fused_name(param.name) in self._named

    def choose(self, param: Param) -> Encoding | Dense:
        if (scheme := self._named.get(fused_name(param.name))) is None:
            return self.ask(param, self._options)
        return self.ask(param, dataclasses.replace(self._options, scheme=scheme, group_size=None))

    def rounded(self, param: Param, source: Node, encoding: Encoding) -> Node:
        """A weight's source after its quantizer's own rounding, if that has one."""
        claim = self._quantizer(self._named.get(fused_name(param.name), self._options.scheme))
        stored = as_encoded(source) if claim.answer.round and holds_encoded(source) else None
        if claim.answer.round is None or (stored and stored[0].encoding == encoding):
            return source
        if self._inputs.resident and self.choose(param) != encoding:
            return source  # The live weight has the encoding that its checkpoint had.
        dense = Dequantized(source) if holds_encoded(source) else source
        weight = lazy(columns_last(dense, param.column_dim)).to(param.dtype)
        with blame_plugin(claim.plugin, f"rounding {param.name}"):
            return columns_last(node_of(claim.answer.round(weight, encoding)), param.column_dim)

    def _quantizer(self, scheme: str) -> Claim[Quantizer]:
        if scheme not in self._quantizers:
            options = dataclasses.replace(self._options, scheme=scheme, group_size=None)
            request = dataclasses.replace(self._inputs.request, quantize=options)
            self._quantizers[scheme] = self._inputs.plugins.quantize(request)
        claim = self._quantizers[scheme]
        assert claim is not None
        return claim

    def ask(self, param: Param, options: Quantization) -> Encoding | Dense:
        inputs, claim = self._inputs, self._quantizer(options.scheme)
        # To a quantizer, an embedding is a linear layer with one output for each token.
        linear = dataclasses.replace(_placed(param, inputs.model), input_dim=param.column_dim)
        with blame_plugin(claim.plugin, f"choosing an encoding for {param.name}"):
            answer = claim.answer.encoding(linear, options, inputs.backend)
        if not isinstance(answer, Encoding | Dense):
            raise PluginError(f"Plugin {claim.plugin} gave {answer!r} as an encoding.")
        return answer


def _placed(param: Param, model: nn.Module) -> Param:
    """The parameter with what it is to the model as a whole."""
    parent, layer, config = model, None, None
    for part in param.name.split(".")[:-1]:
        if isinstance(parent, PreTrainedModel):
            config = parent.config
        elif layer is None and isinstance(parent, nn.ModuleList) and part.isdecimal():
            layer = int(part), len(parent)
        parent = parent.get_submodule(part)
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    owners = (model.get_submodule(name.rpartition(".")[0]) for name in (param.name, *param.tied))
    is_head = any(owner is head for owner in owners)
    return dataclasses.replace(param, is_head=is_head, layer=layer, config=config)
