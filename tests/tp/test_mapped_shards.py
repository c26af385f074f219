"""Row-parallel shards are cut from a mapping of the file, with the values that a read gives."""

import sys

import pytest
import torch

import loadstone
from loadstone.execution import block_reader


@pytest.mark.skipif(sys.platform != "linux", reason="a fast path for Linux")
@pytest.mark.parametrize("quantize", [None, "int4", "int8"])
def test_mapped_shards_equal_those_that_are_read(ranks, llama, quantize):
    def check():
        read = loadstone.load(llama, strategy="tp", quantize=quantize, mmap=False).state_dict()
        blocks, map_with_gaps = [], block_reader.BlockReader._map_with_gaps

        def record(*arguments):
            blocks.append(block := map_with_gaps(*arguments))
            return block

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(block_reader, "_LARGE_BYTES", 0)
            patch.setattr(block_reader.BlockReader, "_map_with_gaps", record)
            mapped = loadstone.load(llama, strategy="tp", quantize=quantize, mmap=True)
        torch.testing.assert_close(mapped.state_dict(), read, rtol=0, atol=0)
        return any(block is not None for block in blocks)

    # An int8 scale needs whole rows, which have no gaps.
    assert ranks(2).run(check) == [quantize != "int8"] * 2
