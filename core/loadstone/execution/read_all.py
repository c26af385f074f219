"""Reading lazy tensors whole, with no model to put them in."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from loadstone.base.errors import ResourceError
from loadstone.base.request import LoadRequest
from loadstone.base.units import format_bytes
from loadstone.execution import huge_pages
from loadstone.execution.executor import Transfer, execute
from loadstone.execution.readahead import is_cold
from loadstone.execution.sinks import DenseSink
from loadstone.files.direct import DirectFile
from loadstone.lazy.region import Region
from loadstone.lazy.stored import Stored
from loadstone.lazy.tensor import node_of

# A disk reaches its full rate only with several large requests waiting.
_DIRECT_BLOCK_BYTES = 16 << 20


def read_all(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Read tensors into CPU memory. A large file that is not cached is read with O_DIRECT."""
    results, transfers = {}, []
    open_direct = functools.cache(lambda file: DirectFile(file) if is_cold(file) else None)
    # The executor's threads may not write to tensors that were made under inference mode.
    with torch.inference_mode(False):
        for name, tensor in tensors.items():
            node, page_offset, block_bytes = node_of(tensor), 0, None
            if type(node) is Stored and (file := open_direct(node.file)):
                node = Stored(file, node.offset, node.shape, node.dtype, node.strides, node.name)
                # float32 matmul sums in another order for a weight not aligned to 16 bytes.
                alignment = 16 if node.dtype.itemsize >= 4 else node.dtype.itemsize
                if node.offset % alignment == 0:
                    page_offset = file.page_offset(node.offset)
                if node.extent(Region.whole(node.shape)):
                    block_bytes = _DIRECT_BLOCK_BYTES
            try:
                results[name] = huge_pages.allocate(node.shape, node.dtype, page_offset)
            except (MemoryError, RuntimeError) as error:
                size = format_bytes(node.nbytes)
                raise ResourceError(f"Cannot allocate {size} for {name}: {error}") from error
            sink = DenseSink(name, results[name], lambda values: values)
            transfers.append(Transfer(node, sink, block_bytes))
    execute(transfers, LoadRequest.staging_bytes, lambda done: None)
    return results
