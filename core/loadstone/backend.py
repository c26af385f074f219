"""What the core needs to know about a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from loadstone.lowbit.encoding import Encoding, Packing


@dataclass(frozen=True)
class Backend:
    """A device and its capabilities.

    Attributes:
        name: such as ``"cpu"``.
        device: where the weights go.
        priority: for ``device="auto"``, the highest wins. The CPU has 0.
        collective: the ``torch.distributed`` backend for this device.
        dtypes: the floating dtypes it computes in; None for all.
        group_size: the default group size for int4, if its kernels need another than 32.
        pack: given an encoding and a weight's rows and columns, the packing of a kernel that
            takes it; or None, and the weight stays canonical and computes by dequantizing.
        free_memory: the bytes that this rank may still take on the device; None if unknown.
        allocate: uninitialised memory for a weight; by default ``torch.empty`` on the device.
        upload: moves a block that has been read to where it is converted. It is called from
            several threads, and by default the block stays on the CPU until it is written.
        synchronize: waits until every write to the device has landed.
    """

    name: str
    device: torch.device
    _: KW_ONLY
    priority: int = 0
    collective: str = "gloo"
    dtypes: Sequence[torch.dtype] | None = None
    group_size: int | None = None
    pack: Callable[[Encoding, int, int], Packing | None] = lambda encoding, rows, columns: None
    free_memory: Callable[[], int | None] = lambda: None
    allocate: Callable[[Sequence[int], torch.dtype], torch.Tensor] | None = None
    upload: Callable[[torch.Tensor], torch.Tensor] = lambda block: block
    synchronize: Callable[[], None] = lambda: None

    def packing(self, encoding: Encoding, rows: int, columns: int) -> Packing:
        """How a low-bit weight is held on this device."""
        return self.pack(encoding, rows, columns) or encoding.canonical(rows, columns)
