"""Reading lazy tensors whole, with no model to put them in."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from loadstone.errors import ResourceError
from loadstone.execution import pages
from loadstone.execution.executor import Transfer, execute
from loadstone.execution.sinks import DenseSink
from loadstone.lazy.tensor import node_of
from loadstone.request import LoadRequest
from loadstone.units import format_bytes


def read_all(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    results, transfers = {}, []
    # The executor's threads may not write to tensors that were made under inference mode.
    with torch.inference_mode(False):
        for name, tensor in tensors.items():
            node = node_of(tensor)
            try:
                results[name] = pages.allocate(node.shape, node.dtype)
            except (MemoryError, RuntimeError) as error:
                size = format_bytes(node.nbytes)
                raise ResourceError(f"Cannot allocate {size} for {name}: {error}") from error
            transfers.append(Transfer(node, DenseSink(name, results[name], lambda block: block)))
    execute(transfers, LoadRequest.staging_bytes, lambda done: None)
    return results
