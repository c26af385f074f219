"""The integer kernel for a stack of matrices, such as experts, in one native call."""

from __future__ import annotations

from collections.abc import Callable

import torch

from loadstone.builtin.cpu import integer_builds
from loadstone.builtin.cpu.described import stored_addresses
from loadstone.builtin.cpu.description import parse
from loadstone.builtin.cpu.extensions import DTYPE_CODES, NOT_BUILT


def _linear(
    inputs: torch.Tensor,
    packed: torch.Tensor,
    others: list[torch.Tensor],
    description: str,
    ends: torch.Tensor,
) -> torch.Tensor:
    module, weight = integer_builds.find_module(), parse(description)
    if module is None:
        raise RuntimeError(NOT_BUILT)
    (tokens, columns), (count, rows) = inputs.shape, packed.shape[:2]
    tensors = [each.contiguous() for each in (packed, *others)]
    if weight.table_bytes or ends.shape != (count,):
        raise RuntimeError(f"These tensors do not hold {ends.numel()} matrices in {weight.name}.")
    addresses = stored_addresses(tensors, description, count * rows, columns)
    outputs = inputs.new_empty((tokens, rows))
    if not (tokens and packed.numel()):
        return outputs.zero_()
    inputs, ends = inputs.contiguous(), ends.long().contiguous()
    module.stacked_linear(
        *(ends.data_ptr(), count, weight.struct),
        *(inputs.data_ptr(), DTYPE_CODES[inputs.dtype], tokens, columns, rows),
        *(outputs.data_ptr(), torch.get_num_threads(), *addresses),
    )
    return outputs


def _linear_on_meta(inputs: torch.Tensor, packed: torch.Tensor, *_: object) -> torch.Tensor:
    # One argument on the meta device is enough for a call to come here.
    if not inputs.is_meta:
        raise RuntimeError("These experts or their offsets are on the meta device.")
    return inputs.new_empty((inputs.shape[0], packed.shape[1]))


_LIBRARY = torch.library.Library("loadstone", "FRAGMENT")
_LIBRARY.define(
    "integer_linear.stacked(Tensor inputs, Tensor packed, Tensor[] others, str description, "
    "Tensor ends) -> Tensor"
)
_LIBRARY.impl("integer_linear.stacked", _linear, "CPU")
_LIBRARY.impl("integer_linear.stacked", _linear_on_meta, "Meta")

stacked_linear: Callable[..., torch.Tensor] = torch.ops.loadstone.integer_linear.stacked
