"""The dispatch mode that runs a fake model. Each matmul with a weight returns noise.

The noise depends on the weight, the call, the token and the output's index in the full weight. So
a rank's fake model gets exactly the values that the full one got for the features of that rank.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from loadstone_tp.hf_model import CACHE_NAMES
from loadstone_tp.plan import tensor_names
from loadstone_tp.tracing.example_inputs import Example
from loadstone_tp.tracing.fake_model import (
    FakeWeight,
    WeightSpec,
    make_fake_model,
    noise,
    noise_range,
)

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"

# The position of each matmul's left operand. The right one follows it, and a bias may precede it.
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}
_MAX_MATERIALIZED = 1 << 22
_MAX_KEYS = 32
_RANDOM_FILLS = ("bernoulli_", "uniform_", "normal_", "exponential_")


@dataclass(frozen=True)
class DimSlice:
    """The slice of a weight's `dim` that one dim of a view of that weight covers."""

    dim: int
    start: int
    size: int


@dataclass(frozen=True)
class Matmul:
    """A matmul with a weight. `inputs` and `outputs` have their features last."""

    weight: str
    in_features: DimSlice | None
    out_features: DimSlice | None
    inputs: torch.Tensor
    outputs: torch.Tensor
    bias: torch.Tensor | None
    key: tuple[str, str, int]


def digest(values: torch.Tensor) -> torch.Tensor:
    """Reduce each feature to one number, which depends on every token and on their order."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1).float()
    return torch.from_numpy(noise_range("digest", 0, rows.shape[0]) - 0.9) @ rows


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class Interpreter(TorchDispatchMode):
    """Subclasses observe a run through `on_weight`, `on_matmul` and `on_operator`.

    The `materialized` matrices get values, so that their matmuls are ordinary operators.
    """

    example: Example

    def __init__(self, model: nn.Module, eager: bool, materialized: Collection[str]):
        super().__init__()  # type: ignore[no-untyped-call]
        self._materialized, self._names = materialized, tensor_names(model)
        self._uses: Counter[tuple[str, str]] = Counter()
        self._last_output: Any = None
        self.fake_model = make_fake_model(model, self._make_tensor, eager)

    def weight_spec(self, name: str, shape: tuple[int, ...]) -> WeightSpec:
        return WeightSpec(name, shape)

    def output_scale(self, weight: str) -> float:
        """The factor for the noise that a matmul with this weight returns."""
        return 1.0

    def on_weight(self, spec: WeightSpec, tensor: torch.Tensor, is_parameter: bool) -> None: ...

    def on_matmul(self, matmul: Matmul) -> None: ...

    def on_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None: ...

    def run(self, example: Example) -> list[torch.Tensor]:
        """Return the output tensors but for the cache, which only ever goes back into the model."""
        previous, self._last_output, self.example = self._last_output, None, example
        self.fake_model.train(example.training)
        with (
            warnings.catch_warnings(action="ignore"),
            torch.autocast("cpu", enabled=False),
            torch.no_grad(),
            self,
        ):
            output = self._last_output = example.call(self.fake_model, previous)
        if isinstance(output, Mapping):
            output = [value for name, value in output.items() if name not in CACHE_NAMES]
        return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]

    def _make_tensor(self, tensor: torch.Tensor, persistent: bool) -> torch.Tensor:
        floating, is_parameter = tensor.is_floating_point(), isinstance(tensor, nn.Parameter)
        dtype = torch.float32 if floating else tensor.dtype
        if not persistent:
            return tensor.to("cpu", dtype, copy=True)
        spec = self.weight_spec(self._names[id(tensor)], tuple(tensor.shape))
        fake: torch.Tensor
        if floating and is_parameter and tensor.ndim >= 2 and spec.name not in self._materialized:
            fake = FakeWeight.wrap(torch.empty(spec.shape, dtype=dtype, device="meta"), spec)
        elif floating and (is_parameter or tensor.is_meta):
            fake = spec.materialize()
        elif tensor.is_meta:
            fake = torch.zeros(spec.shape, dtype=dtype)
        else:
            fake = spec.materialize(tensor.to("cpu", dtype))
        self.on_weight(spec, fake, is_parameter)
        return fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if FakeWeight in types:
            if func.is_view or name == "_unsafe_view":
                view = func(args[0].meta, *args[1:], **kwargs)
                if isinstance(view, torch.Tensor):
                    return FakeWeight.wrap(view, args[0].spec)
                return tree_map_only(torch.Tensor, lambda v: FakeWeight.wrap(v, args[0].spec), view)
            if name in _MATMULS and (result := self._run_matmul(args, _MATMULS[name])) is not None:
                return result
            result = self._run_on_weights(func, args, kwargs)
        elif name == ATTENTION:
            result = _run_short_attention(func, args, kwargs)
        elif torch.Tag.nondeterministic_seeded in func.tags:
            result = _run_deterministically(func, name, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self.on_operator(func, args, kwargs, result)
        return result

    def _next_key(self, weight: str) -> tuple[str, str, int]:
        """Identify this use of a weight in a way that is the same in every fake model."""
        self._uses[self.example.name, weight] += 1
        return self.example.name, weight, self._uses[self.example.name, weight]

    def _run_matmul(self, args: Sequence[Any], position: int) -> torch.Tensor | None:
        """Return None unless the operands are an activation and a weight."""
        left, right = args[position : position + 2]
        transposed = isinstance(left, FakeWeight)
        inputs, fake = (right, left) if transposed else (left, right)
        if isinstance(inputs, FakeWeight) or not isinstance(fake, FakeWeight) or fake.spec is None:
            return None
        inputs, inner, outer = (inputs.mT, -1, -2) if transposed else (inputs, -2, -1)
        spec = fake.spec
        if inputs.shape[-1] != fake.shape[inner]:
            raise RuntimeError(f"{spec.name} gets {inputs.shape[-1]} inputs")
        in_features, out_features = (_find_slice(spec, fake.meta, dim) for dim in (inner, outer))
        start, count = out_features.start if out_features else 0, fake.shape[outer]
        if out_features and out_features.dim == spec.dim and spec.indices is not None:
            indices = spec.indices.numpy()[start : start + count]
            features = noise_range(spec.name, 0, spec.full_shape[spec.dim])[indices]
        else:
            features = noise_range(spec.name, start, count)
        key = self._next_key(spec.name)
        tokens = noise_range(key, 0, inputs.shape[:-1].numel()) * 40
        outputs = torch.from_numpy((tokens[:, None] * features).reshape(*inputs.shape[:-1], count))
        outputs.sin_()
        if (scale := self.output_scale(spec.name)) != 1:
            outputs.mul_(scale)
        result = outputs.mT.contiguous() if transposed else outputs
        bias = args[0] if position else args[3] if len(args) > 3 else None
        if bias is not None:
            if transposed or isinstance(bias, FakeWeight):
                return None
            result += bias
        outputs = result.mT if transposed else result
        self.on_matmul(Matmul(spec.name, in_features, out_features, inputs, outputs, bias, key))
        return result

    def _run_on_weights(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run any other operator: on noise if its weights are small, or else only for shapes."""
        if func._schema.is_mutable and isinstance(args[0], FakeWeight):
            return args[0]
        specs = [leaf.spec for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, FakeWeight)]
        if all(spec and torch.Size(spec.full_shape).numel() <= _MAX_MATERIALIZED for spec in specs):
            args, kwargs = tree_map_only(FakeWeight, _materialize, (args, kwargs))
            return func(*args, **kwargs)
        key = self._next_key(specs[0].name if specs[0] else str(func))
        only_weights = len(specs) == sum(map(torch.is_tensor, tree_leaves(args)))

        def fill(meta: torch.Tensor) -> torch.Tensor:
            if meta.numel() > _MAX_MATERIALIZED and only_weights:
                return FakeWeight.wrap(meta, None)
            return (noise(key, *meta.shape) - 1).to(meta.dtype)

        if func is torch.ops.aten.embedding.default:  # Its meta kernel is slow to import.
            return fill(torch.empty(*args[1].shape, args[0].shape[1], device="meta"))
        args, kwargs = tree_map_only(torch.Tensor, _to_meta, (args, kwargs))
        return tree_map_only(torch.Tensor, fill, func(*args, **kwargs))


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.meta if isinstance(tensor, FakeWeight) else tensor.to("meta")


def _find_slice(spec: WeightSpec, view: torch.Tensor, dim: int) -> DimSlice | None:
    stride = 1
    for weight_dim, size in reversed(list(enumerate(spec.shape))):
        start = int(view.storage_offset()) // stride % size
        if stride == view.stride(dim) and start + view.shape[dim] <= size:
            return DimSlice(weight_dim, start, view.shape[dim])
        stride *= size
    return None


def _materialize(fake: FakeWeight) -> torch.Tensor:
    assert fake.spec is not None
    meta = fake.meta
    return fake.spec.materialize().as_strided(meta.shape, meta.stride(), meta.storage_offset())


def _run_short_attention(func: Any, args: Any, kwargs: Any) -> Any:
    """Audio and images make long sequences, and a few of their keys show the same structure."""
    query, key, value, *rest = args
    if key.shape[1] and query.shape[1] % key.shape[1]:
        raise RuntimeError("the heads of the queries and the keys do not fit")
    if (mask := kwargs.get("attn_mask")) is not None:
        kwargs = {**kwargs, "attn_mask": mask[..., :_MAX_KEYS]}
    return func(query, key[..., :_MAX_KEYS, :], value[..., :_MAX_KEYS, :], *rest, **kwargs)


def _run_deterministically(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Dropout keeps everything, no layer is skipped, and the process's generator is left alone."""
    if name in _RANDOM_FILLS:
        return args[0].fill_(1)
    if name == "native_dropout":
        return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
    packet = func.overloadpacket
    schemas = (getattr(packet, each)._schema for each in packet.overloads())
    if any(argument.name == "generator" for schema in schemas for argument in schema.arguments):
        args = [each for each in args if not isinstance(each, torch.Generator)]
        func, kwargs = packet, {**kwargs, "generator": torch.Generator().manual_seed(0)}
    result = func(*args, **kwargs)
    return result.fill_(1) if name in ("rand", "rand_like", "randn_like", "bernoulli") else result
