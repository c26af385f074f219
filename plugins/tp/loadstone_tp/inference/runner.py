"""Running a twin: every operator is computed, but a product with a weight gives noise.

The noise depends on the weight, the call, the token and the output's place in the whole weight. So
a rank's twin gets the very values that the whole twin got for the rows which that rank holds.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from loadstone_tp.inference.examples import CACHES, Example
from loadstone_tp.inference.twin import Ghost, Weight, noise, noise_at, twin_of

# The place of the left operand, which the right one follows. A bias comes before them.
PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_grouped_mm": 0, "grouped_mm_fallback": 0}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"

_LARGE_ELEMENTS = 1 << 22
_MAX_KEYS = 32
_RANDOM_FILLS = ("bernoulli_", "uniform_", "normal_", "exponential_")


@dataclass(frozen=True)
class Axis:
    """The stretch of a weight's dim that one dim of a view of it runs along."""

    dim: int
    start: int
    size: int


@dataclass(frozen=True)
class Product:
    """A product with a weight. `inputs` and `outputs` have the features last."""

    weight: Weight
    contracted: Axis | None
    produced: Axis | None
    inputs: torch.Tensor
    outputs: torch.Tensor
    bias: torch.Tensor | None
    key: tuple[str, str, int]


def _axis(ghost: Ghost, dim: int) -> Axis | None:
    assert ghost.weight is not None
    stride = 1
    for own, size in reversed(list(enumerate(ghost.weight.shape))):
        start = int(ghost.meta.storage_offset()) // stride % size
        if stride == ghost.meta.stride(dim) and start + ghost.shape[dim] <= size:
            return Axis(own, start, ghost.shape[dim])
        stride *= size
    return None


def digest(values: torch.Tensor) -> torch.Tensor:
    """One number for each feature, which depends on every token and on their order."""
    rows = values.reshape(-1, values.shape[-1] if values.ndim else 1).float()
    return (noise("digest", len(rows)) - 0.9) @ rows


def results_in(output: Any) -> list[torch.Tensor]:
    """What a caller uses. A cache only ever goes back into the model."""
    if isinstance(output, Mapping):
        output = [value for name, value in output.items() if name not in CACHES]
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]


class Runner(TorchDispatchMode):
    """Subclasses watch what happens through `on_product` and `on_operator`."""

    def __init__(self, model: nn.Module, eager: bool, computed: Collection[str] = ()):
        super().__init__()  # type: ignore[no-untyped-call]
        self.example, self._computed = "", computed
        self._uses: Counter[tuple[str, str]] = Counter()
        names = {id(t): name for name, t in (*model.named_buffers(), *model.named_parameters())}
        self.twin = twin_of(model, lambda t, saved: self._stand_in(names[id(t)], t, saved), eager)

    def weight(self, name: str, shape: tuple[int, ...]) -> Weight:
        return Weight(name, shape)

    def scale(self, weight: Weight) -> float:
        """What the noise of a product with this weight is multiplied by."""
        return 1.0

    def on_stand_in(self, weight: Weight, tensor: torch.Tensor, trains: bool) -> None: ...

    def on_product(self, product: Product) -> None: ...

    def on_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None: ...

    def _stand_in(self, name: str, tensor: torch.Tensor, saved: bool) -> torch.Tensor:
        floating, trains = tensor.is_floating_point(), isinstance(tensor, nn.Parameter)
        if not saved:
            return tensor.to("cpu", torch.float32 if floating else tensor.dtype, copy=True)
        weight = self.weight(name, tuple(tensor.shape))
        values: torch.Tensor
        if floating and trains and tensor.ndim >= 2 and name not in self._computed:
            values = Ghost.of(torch.empty(weight.shape, dtype=torch.float32, device="meta"), weight)
        elif floating and (trains or tensor.is_meta):
            values = weight.values()
        elif tensor.is_meta:
            values = torch.zeros(weight.shape, dtype=tensor.dtype)
        else:
            values = weight.values(tensor.to("cpu", torch.float32 if floating else tensor.dtype))
        self.on_stand_in(weight, values, trains)
        return values

    def run(self, examples: Sequence[Example]) -> Iterator[tuple[Example, Callable[[], Any]]]:
        """Each example, with the function that runs it."""
        output = None

        def call() -> Any:
            nonlocal output
            before, output = output, None
            self.twin.train(example.training)
            with (
                warnings.catch_warnings(action="ignore"),
                torch.autocast("cpu", enabled=False),
                torch.no_grad(),
                self,
            ):
                output = example.call(self.twin, before)
            return output

        for example in examples:
            self.example = example.name
            yield example, call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if Ghost in types:
            if func.is_view or name == "_unsafe_view":
                view = func(args[0].meta, *args[1:], **kwargs)
                return tree_map_only(torch.Tensor, lambda v: Ghost.of(v, args[0].weight), view)
            if name in PRODUCTS and (result := self._product(args, PRODUCTS[name])) is not None:
                return result
            result = self._with_values(func, args, kwargs)
        elif name == ATTENTION:
            result = _short_attention(func, args, kwargs)
        elif torch.Tag.nondeterministic_seeded in func.tags:
            result = _not_random(func, name, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self.on_operator(func, args, kwargs, result)
        return result

    def _key(self, name: str) -> tuple[str, str, int]:
        self._uses[self.example, name] += 1
        return self.example, name, self._uses[self.example, name]

    def _product(self, args: Sequence[Any], at: int) -> torch.Tensor | None:
        left, right = args[at : at + 2]
        turned = isinstance(left, Ghost)
        inputs, ghost = (right, left) if turned else (left, right)
        if isinstance(inputs, Ghost) or not isinstance(ghost, Ghost) or ghost.weight is None:
            return None
        inputs, (inner, outer) = (inputs.mT, (-1, -2)) if turned else (inputs, (-2, -1))
        if inputs.shape[-1] != ghost.shape[inner]:
            raise RuntimeError(f"{ghost.weight.name} gets {inputs.shape[-1]} inputs")
        weight, key, produced = ghost.weight, self._key(ghost.weight.name), _axis(ghost, outer)
        places = torch.arange(ghost.shape[outer]) + (produced.start if produced else 0)
        if produced and produced.dim == weight.dim and weight.indices is not None:
            places = weight.indices[places]
        tokens = noise(key, inputs.shape[:-1].numel()) * 40
        outputs = torch.outer(tokens, noise_at(weight.name, places)).sin_()
        outputs = outputs.mul_(self.scale(weight)).view(*inputs.shape[:-1], len(places))
        result = outputs.mT.contiguous() if turned else outputs
        bias = args[0] if at else args[3] if len(args) > 3 else None
        if bias is not None:
            if turned or isinstance(bias, Ghost):
                return None
            result += bias
        outputs = result.mT if turned else result
        self.on_product(Product(weight, _axis(ghost, inner), produced, inputs, outputs, bias, key))
        return result

    def _with_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        ghosts = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Ghost)]
        if func._schema.is_mutable and isinstance(args[0], Ghost):
            return args[0]
        if all(g.weight and torch.Size(g.weight.whole).numel() <= _LARGE_ELEMENTS for g in ghosts):
            args, kwargs = tree_map_only(Ghost, _values, (args, kwargs))
            return func(*args, **kwargs)
        key = self._key(ghosts[0].weight.name if ghosts[0].weight else str(func))

        def made_up(like: torch.Tensor) -> torch.Tensor:
            if like.numel() > _LARGE_ELEMENTS and len(ghosts) == len(tensors):
                return Ghost.of(like, None)
            return (noise(key, like.numel()) - 1).view(like.shape).to(like.dtype)

        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        if func is torch.ops.aten.embedding.default:  # Its meta kernel is slow to import.
            return made_up(torch.empty(*args[1].shape, args[0].shape[1], device="meta"))
        args, kwargs = tree_map_only(torch.Tensor, _meta, (args, kwargs))
        return tree_map_only(torch.Tensor, made_up, func(*args, **kwargs))


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.meta if isinstance(tensor, Ghost) else tensor.to("meta")


def _values(ghost: Ghost) -> torch.Tensor:
    assert ghost.weight is not None
    meta = ghost.meta
    return ghost.weight.values().as_strided(meta.shape, meta.stride(), meta.storage_offset())


def _short_attention(func: Any, args: Any, kwargs: Any) -> Any:
    """Sound and images make long sequences, of which a few keys show the same structure."""
    query, key, value, *rest = args
    if key.shape[1] and query.shape[1] % key.shape[1]:
        raise RuntimeError("the heads of the queries and the keys do not fit")
    if (mask := kwargs.get("attn_mask")) is not None:
        kwargs = {**kwargs, "attn_mask": mask[..., :_MAX_KEYS]}
    return func(query, key[..., :_MAX_KEYS, :], value[..., :_MAX_KEYS, :], *rest, **kwargs)


def _not_random(func: Any, name: str, args: Any, kwargs: Any) -> Any:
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
