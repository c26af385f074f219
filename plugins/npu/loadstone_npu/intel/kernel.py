"""A kernel that runs a graph on any number of tokens, in the static shapes that the NPU needs."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, ClassVar

import torch

from loadstone import LoadstoneWarning
from loadstone_npu.intel.graph import Graph
from loadstone_npu.intel.runtime import Runtime, runtime

#: The token counts that graphs are compiled for. More tokens go in pieces of the last.
BUCKETS = (1, 8, 32, 128, 512)

_FLOAT16_MAX = torch.finfo(torch.float16).max
# Each token is scaled to a peak below 2**2, which leaves float16 room for small values and sums.
_PEAK_EXPONENT = 2
_MIN_EXPONENT = -100
# This is ten times the rounding of bfloat16, and far below what a wrong layout gives.
_TOLERANCE = 0.04
# Layers share a graph, so a second weight is checked to show that the driver drops the first.
_CHECKED_WEIGHTS = 2

#: The same product on the CPU, in float32.
Reference = Callable[[torch.Tensor], torch.Tensor]


class _Bucket:
    """A compiled graph, and the buffers for its tokens."""

    def __init__(self, device: Runtime, graph: Graph, tokens: int):
        compiled = device.compile(graph.model(device.ov, tokens), low_bit=graph.groups > 0)
        self._device, self._operands, self.tokens = device, graph.operands, tokens
        self._request = compiled.create_infer_request()
        with torch.inference_mode(False):
            self._inputs = device.allocate((tokens, graph.columns), torch.float16).zero_()
            self._outputs = device.allocate((tokens, graph.rows), torch.float16)
        inputs = device.share(self._inputs, (1, tokens, graph.columns), "f16")
        outputs = device.share(self._outputs, (1, tokens, graph.rows), "f16")
        self._request.set_input_tensor(0, inputs)
        self._request.set_output_tensor(0, outputs)
        self._bound: list[Any] = []
        #: The addresses of the weights with which it has been compared with the CPU.
        self.checked: set[int] = set()

    def run(self, inputs: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        """The result lies in a buffer that the next run overwrites."""
        bound = [
            self._device.share(weight, *operand)
            for weight, operand in zip(weights, self._operands, strict=True)
        ]
        for index, tensor in enumerate(bound, 1):
            self._request.set_input_tensor(index, tensor)
        # The request only borrows this memory, and its driver may keep it mapped.
        self._bound = [*bound, *weights]
        self._inputs[: len(inputs)] = inputs
        self._request.infer(share_outputs=True)
        return self._outputs[: len(inputs)]


class Kernel:
    """The compiled graphs for one shape of layer, shared by all such layers and freed with them."""

    _live: ClassVar[MutableMapping[tuple[Graph, bool], Kernel]] = weakref.WeakValueDictionary()

    def __init__(self, graph: Graph, simulated: bool):
        self.graph, self.simulated = graph, simulated
        self._buckets: dict[int, _Bucket] = {}
        self._converted: torch.Tensor | None = None
        self._failed = False
        self._lock = threading.Lock()

    @classmethod
    def of(cls, graph: Graph, simulated: bool) -> Kernel:
        return cls._live.setdefault((graph, simulated), cls(graph, simulated))

    def __reduce__(self) -> Any:
        return Kernel.of, (self.graph, self.simulated)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self,
        inputs: torch.Tensor,
        weights: Sequence[torch.Tensor],
        reference: Reference,
        strict: bool = False,
    ) -> torch.Tensor | None:
        """The product in float32; or, after a warning, None to have the CPU compute it.

        With `strict`, a graph that fails raises its error instead.
        """
        with self._lock, torch.no_grad(), torch.autocast("cpu", enabled=False):
            if self._failed:
                return None
            # The factors are powers of two, so that scaling rounds nothing.
            exponents = torch.frexp(inputs.abs().amax(1, keepdim=True).float()).exponent
            factors = torch.exp2(exponents.clamp_(min=_MIN_EXPONENT).float() - _PEAK_EXPONENT)
            scaled = inputs / factors
            outputs = factors.new_empty(len(inputs), self.graph.rows)
            try:
                address, weights = weights[0].data_ptr(), self._cast_weights(weights)
                for start in range(0, len(inputs), BUCKETS[-1]):
                    span = slice(start, start + BUCKETS[-1])
                    bucket = self._find_bucket(len(scaled[span]))
                    if len(bucket.checked) < _CHECKED_WEIGHTS and address not in bucket.checked:
                        _compare_with_cpu(bucket, self.graph, weights, reference)
                        bucket.checked.add(address)
                    outputs[span] = bucket.run(scaled[span], weights)
            except RuntimeError as error:
                if strict:
                    raise
                self._failed = True
                _warn(f"The NPU failed on {self.graph}, which now run on the CPU: {error}")
                return None
            if _has_overflow(outputs) and inputs.isfinite().all():
                _warn(f"One of the {self.graph} overflowed the NPU's float16, and ran on the CPU.")
                return None
            return outputs.mul_(factors)

    def _cast_weights(self, weights: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The NPU has no bfloat16, so such a weight is copied into this shape's float16 buffer."""
        if weights[0].dtype != torch.bfloat16:
            return weights
        if self._converted is None:
            with torch.inference_mode(False):
                self._converted = runtime(self.simulated).allocate(weights[0].shape, torch.float16)
        return [self._converted.copy_(weights[0])]

    def _find_bucket(self, count: int) -> _Bucket:
        tokens = next(size for size in BUCKETS if size >= count)
        if tokens not in self._buckets:
            self._buckets[tokens] = _Bucket(runtime(self.simulated), self.graph, tokens)
        return self._buckets[tokens]


def _compare_with_cpu(
    bucket: _Bucket, graph: Graph, weights: Sequence[torch.Tensor], reference: Reference
) -> None:
    """The compiler makes other code for each shape, so each is compared with the CPU."""
    generator, tokens = torch.Generator().manual_seed(0), bucket.tokens
    probe = torch.randn(tokens, graph.columns, generator=generator, device="cpu").half().float()
    ends = sorted({0, tokens - 1})
    found, expected = bucket.run(probe, weights)[ends].float(), reference(probe[ends])
    # The floor is for a weight so small that float16 holds its products coarsely.
    allowed = _TOLERANCE * expected.norm() + torch.finfo(torch.float16).tiny
    if not _has_overflow(expected) and not (found - expected).norm() <= allowed:
        raise RuntimeError(f"its result for {tokens} tokens differs from the CPU's.")


def _has_overflow(values: torch.Tensor) -> bool:
    """Hardware may stop at the largest number rather than give infinity."""
    return not values.abs().amax() < _FLOAT16_MAX


def _warn(message: str) -> None:
    warnings.warn(message, LoadstoneWarning, stacklevel=1)
