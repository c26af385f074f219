"""What the `quantize` hook answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from loadstone.base.quantization import Quantization
    from loadstone.devices.backend import Backend
    from loadstone.lowbit.encoding import Encoding
    from loadstone.plugins.param import Param


@dataclass(frozen=True)
class Dense:
    """The decision to leave a weight dense. The plan shows the reason."""

    reason: str


@dataclass(frozen=True)
class Quantizer:
    """A scheme that ``quantize=`` can name.

    Attributes:
        name: such as ``"int4"``.
        encoding: chooses how one linear weight is stored. It is not asked about weights that the
            core keeps dense: heads, routers, tied, fp32-kept and skipped ones. The answer must
            not depend on the rank or the world size.
        aliases: other names for the scheme.
        priority: of the quantizers with one name, the highest is used.
        embeddings: whether it is asked about the token embedding and the head too, unless
            ``Quantization(embeddings=False)`` is given.
        round: for a rule that looks beyond a block of rows. It gets a lazy weight in the model's
            dtype, with one row for each output, and the answer of `encoding`. It returns a lazy
            low-bit weight, or a dense one that is then rounded as usual. A calibration and a
            refresh do not use it.
    """

    name: str
    encoding: Callable[[Param, Quantization, Backend], Encoding | Dense]
    _: KW_ONLY
    aliases: Sequence[str] = ()
    priority: int = 0
    embeddings: bool = False
    round: Callable[[torch.Tensor, Encoding], torch.Tensor] | None = None
