"""What the `quantize` hook answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    """

    name: str
    encoding: Callable[[Param, Quantization, Backend], Encoding | Dense]
    _: KW_ONLY
    aliases: Sequence[str] = ()
    priority: int = 0
    embeddings: bool = False
