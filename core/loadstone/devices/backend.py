"""What the core needs to know about a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import ModuleType

    import torch

    from loadstone.lowbit.encoding import Encoding, Packing


@dataclass(frozen=True)
class Backend:
    """A device and its capabilities.

    Attributes:
        name: such as ``"cpu"``.
        device: where the weights go.
        priority: for ``device="auto"``, the highest wins. The CPU has 0. A backend that comes
            from a `DeviceKind` has the kind's priority.
        collective: the ``torch.distributed`` backend for this device.
        dtypes: the floating dtypes it computes in; None for all.
        group_size: the default group size for int4, if its kernels need another than 32.
        pack: given an encoding and a weight's rows and columns, the packing of a kernel that
            takes it; or None, and the weight stays canonical and computes by dequantizing.
            The core tries each kind of kernel on a small matrix before it relies on it.
        pack_stack: the same for each matrix of a stack, such as experts; by default `pack`.
        head_linear: given a dense weight and inputs with any leading dims, ``inputs @ weight.T``;
            or None, and torch computes it. It serves the head of a low-bit model in inference.
            Pickled models refer to it, so it must be a function of a module.
        free_memory: the bytes that this rank may still take on the device; None if unknown.
        allocate: uninitialised memory for a weight; by default ``torch.empty`` on the device, or
            huge pages on the CPU.
        upload: moves a block that has been read to where it is converted. It is called from
            several threads, and by default the block stays on the CPU until it is written.
        synchronize: waits until every write to the device has landed.
        activate: makes the device the current one, as a process group needs.
        runtime: torch's module for the device, if it has streams and events as ``torch.cuda``
            has. Blocks then go through pinned buffers and side streams instead of `upload`, and
            are cast and quantized on the device.
        whole_tensors: whether each tensor must be finished on the CPU and then copied in one
            piece, because the device cannot take parts of it from several threads.
        offloads: whether it computes on a device that torch does not know, from weights in the
            CPU's memory. They then all come from `allocate`, and the plan shows `name`.
    """

    name: str
    device: torch.device
    _: KW_ONLY
    priority: int = 0
    collective: str = "gloo"
    dtypes: Sequence[torch.dtype] | None = None
    group_size: int | None = None
    pack: Callable[[Encoding, int, int], Packing | None] = lambda encoding, rows, columns: None
    pack_stack: Callable[[Encoding, int, int], Packing | None] | None = None
    head_linear: Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None] | None = None
    free_memory: Callable[[], int | None] = lambda: None
    allocate: Callable[[Sequence[int], torch.dtype], torch.Tensor] | None = None
    upload: Callable[[torch.Tensor], torch.Tensor] = lambda block: block
    synchronize: Callable[[], None] = lambda: None
    activate: Callable[[], None] = lambda: None
    runtime: ModuleType | None = None
    whole_tensors: bool = False
    offloads: bool = False

    def packing(
        self, encoding: Encoding, rows: int, columns: int, stacked: bool = False
    ) -> Packing:
        """How a low-bit matrix is held on this device, alone or in a stack."""
        pack = self.pack_stack if stacked and self.pack_stack else self.pack
        return pack(encoding, rows, columns) or encoding.canonical(rows, columns)


@dataclass(frozen=True)
class DeviceKind:
    """A kind of device that a plugin drives, whether or not this machine has one.

    The core calls its functions only if it may be chosen, so they are the place for imports.

    Attributes:
        name: what ``device=`` calls it. Of the kinds with one name, only the one of highest
            priority counts.
        find: a description of each visible device, in the order of their indices. If there is
            none it raises `OptionError`, saying what is missing and the way out.
        backend: the backend for the device with an index. It raises `OptionError` if that cannot
            serve the request, and ``"auto"`` then passes over it with a warning.
        priority: ``"auto"`` tries the highest first. CUDA has 40, XPU 30, NPUs 20, other
            accelerators 10 and the CPU 0.
        aliases: other names, which several kinds may share.
        visibility: the environment variable that hides devices.
        current: the index that the process has made current. Unless it is 0, it comes before the
            local rank.
        planned: a backend that touches no device, with which `loadstone.plan` can plan for this
            kind on a machine that lacks it.
    """

    name: str
    find: Callable[[], Sequence[str]]
    backend: Callable[[int], Backend]
    _: KW_ONLY
    priority: int = 10
    aliases: Sequence[str] = ()
    visibility: str | None = None
    current: Callable[[], int] = lambda: 0
    planned: Callable[[], Backend] | None = None
