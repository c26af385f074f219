"""Where in its files a tensor lies, if its bytes there are those that it has in memory."""

from __future__ import annotations

from loadstone.files.file import File
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region

#: A file, an offset and a length.
Span = tuple[File, int, int]

# A tensor in shorter pieces than this, such as single rows, would be too slow to read.
_MIN_SPAN_BYTES = 256 << 10
# A matrix may be fused from several, such as gate and up.
_SPANS_PER_MATRIX = 4


def spans_in_order(node: Node) -> list[Span] | None:
    """The spans that give a tensor when they are joined, such as those of a stack's experts."""
    matrices = node.shape[0] if len(node.shape) > 2 else 1
    limit = node.nbytes // _MIN_SPAN_BYTES + _SPANS_PER_MATRIX * matrices
    spans: list[Span] = []
    pending = [Region.whole(node.shape)]
    while pending:
        region = pending.pop()
        if (extent := node.extent(region)) is not None:
            (file, offset), length = extent, region.numel * node.dtype.itemsize
            if spans and spans[-1][0] is file and spans[-1][1] + spans[-1][2] == offset:
                _, offset, before = spans.pop()
                length += before
            spans.append((file, offset, length))
            if len(spans) > limit:
                return None
            continue
        dim = next((dim for dim, size in enumerate(region.shape[:-1]) if size > 1), None)
        if dim is None:
            return None
        start, stop = region.bounds[dim]
        middle = (start + stop) // 2
        pending += [region.along(dim, middle, stop), region.along(dim, start, middle)]
    return spans
