"""Which serving engines open a folder, and the names under which they look its layers up.

The rules are those of vLLM 0.36 and SGLang 1.0 on NVIDIA's GPUs. They are about the format, so an
engine may still lack the architecture.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import Node
from loadstone.planning.fused import fused_module, fused_name
from loadstone.saving.form_choice import outer_scale_of
from loadstone.saving.forms import BlockFloatQuantized, FloatQuantized, Form, Nvfp4, PackQuantized

_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(\w+)(?:\.weight)?")
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_PROJECTIONS = {
    "w1": ("gate_proj",),
    "w2": ("down_proj",),
    "w3": ("up_proj",),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}
_CONV1D = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
_FP8_BLOCK = 128
_MARLIN_GROUPS = (None, 32, 64, 128)
_MARLIN_TILE = 64


@dataclass(frozen=True)
class Obstacles:
    """Why each reader cannot open a folder, or None if it can.

    Attributes:
        misread: whether vLLM or SGLang might compute wrong results instead of failing.
    """

    transformers: str | None = None
    vllm: str | None = None
    sglang: str | None = None
    misread: bool = False

    @property
    def servers(self) -> list[str]:
        """The serving engines that open the folder."""
        reasons = {"vLLM": self.vllm, "SGLang": self.sglang}
        return [engine for engine, reason in reasons.items() if reason is None]

    def by_engine(self, model: nn.Module) -> dict[str, str | None]:
        found = {"transformers": self.transformers, "vLLM": self.vllm, "SGLang": self.sglang}
        gguf = "that takes a target whose name ends in .gguf"
        if not isinstance(model, PreTrainedModel):
            gguf = f"{type(model).__name__} is not a model of transformers"
            found = dict.fromkeys(found, gguf)
        return {**found, "llama.cpp": gguf, "Ollama": gguf}


def find_obstacles(
    tensors: Mapping[str, Node],
    forms: Mapping[str, Form],
    transposed: Iterable[str],
    embeddings: Iterable[str],
    heads: Iterable[str],
) -> Obstacles:
    """For vLLM and SGLang. `embeddings` and `heads` name the low-bit weights of those kinds."""
    forms = {name: form for name, form in forms.items() if name in tensors}
    fused = _group(tensors, fused_name)
    if reason := next(_misreadings(tensors, forms, transposed, embeddings, fused), None):
        return Obstacles(vllm=reason, sglang=reason, misread=True)
    if reason := next(_shared_refusals(tensors, forms, heads, fused), None):
        return Obstacles(vllm=reason, sglang=reason)
    return Obstacles(sglang=next(_sglang_refusals(tensors, forms, heads, fused), None))


def target_aliases(modules: Iterable[str]) -> list[str]:
    """Further targets for modules that a scheme lists one by one.

    SGLang does not know the parts of every model's fused layers, and then seeks the fused name.
    transformers logs each target that it cannot match, so one regex serves all the layers.
    """
    names, layers = set(modules), defaultdict(list)
    fused = {fused_module(name) for name in names if not _EXPERT.fullmatch(name)}
    for name in sorted((fused | expert_aliases(names)) - names):
        before, number, after = re.split(r"([0-9]+(?=\.)|$)", name, maxsplit=1)
        layers[re.escape(before), re.escape(after)].append(number)
    return [f"re:{start}({'|'.join(each)}){end}$" for (start, end), each in layers.items()]


def expert_aliases(names: Iterable[str]) -> set[str]:
    """SGLang takes a layer's scheme from its expert 0 under Qwen's names, however it is stored."""
    found = set()
    for name in names:
        match = _STACK.fullmatch(name) or _EXPERT.fullmatch(name)
        if match is not None:
            layer, *_, projection = match.groups()
            found |= {f"{layer}.0.{each}" for each in _PROJECTIONS.get(projection, ())}
    return found


def _group(tensors: Mapping[str, Node], key: Callable[[str], str | None]) -> list[list[str]]:
    """The names of the matrices that have the same key, leaving out those that have none."""
    groups = defaultdict(list)
    for name, node in tensors.items():
        if len(node.shape) == 2 and name.endswith(".weight") and (found := key(name)):
            groups[found].append(name)
    return list(groups.values())


def _layer_of_expert(name: str) -> str | None:
    return match[1] if (match := _EXPERT.fullmatch(name)) else None


def _misreadings(
    tensors: Mapping[str, Node],
    forms: Mapping[str, Form],
    transposed: Iterable[str],
    embeddings: Iterable[str],
    fused: list[list[str]],
) -> Iterator[str]:
    """The engines do not check these, and SGLang skips a tensor for which it has no parameter."""
    for name, form in forms.items():
        shape = tensors[name].shape
        if reason := form.obstacle(shape[-1], is_expert=False):
            yield f"{name} {reason}"
        if len(shape) > 2:
            yield f"{name} is a stack of low-bit experts, which must be stored one by one"
        if not name.endswith(".weight"):
            yield f"{name} is not the weight of a Linear"
    for name in filter(forms.__contains__, transposed):
        # The engines transpose a Conv1D's tensor named `weight`, and take packed ones as they are.
        if isinstance(forms[name], FloatQuantized) or not name.endswith(_CONV1D):
            yield f"{name} is a transposed weight"
    yield from (f"{name} is a low-bit embedding" for name in embeddings)
    for names in fused:
        low_bit = [(n, w) for n in names if isinstance(w := tensors[n], Encoded)]
        for (first, one), (second, other) in itertools.pairwise(low_bit):
            if _scheme(forms[first]) != _scheme(forms[second]):
                yield f"{first} is fused with {second}, which has another scheme"
            elif isinstance(forms[first], Nvfp4) and outer_scale_of(one) != outer_scale_of(other):
                yield f"{first} is fused with {second}, which has another global scale"


def _scheme(form: Form | None) -> object:
    """What an engine sees of a form, which leaves out the encoding's name and its scales' dtype."""
    return form and (form.format, form.arguments())


def _shared_refusals(
    tensors: Mapping[str, Node],
    forms: Mapping[str, Form],
    heads: Iterable[str],
    fused: list[list[str]],
) -> Iterator[str]:
    for name in heads:
        form, rows = forms[name], tensors[name].shape[0]
        if (
            isinstance(form, PackQuantized)
            and not form.is_symmetric
            and rows * form.encoding.bits % 32
        ):
            yield f"{name} has zero points for {rows} tokens, which do not fill whole words"
    for names in fused:
        dense, low_bit = [n for n in names if n not in forms], [n for n in names if n in forms]
        if dense and low_bit:
            yield f"{low_bit[0]} is fused with {dense[0]}, which is dense"
    for first, *others in _group(tensors, _layer_of_expert):
        for name in others:
            if _scheme(forms.get(name)) != _scheme(forms.get(first)):
                yield f"{first} and {name} differ in scheme, and a layer's experts must share one"
    for name, form in forms.items():
        size = _FP8_BLOCK if isinstance(form, BlockFloatQuantized) else None
        if isinstance(form, FloatQuantized) and form.encoding.group_size != size:
            yield f"{name} is {form.encoding.name}, and FP8 needs rows or blocks of 128 by 128"


def _sglang_refusals(
    tensors: Mapping[str, Node],
    forms: Mapping[str, Form],
    heads: Iterable[str],
    fused: list[list[str]],
) -> Iterator[str]:
    mixed, formats = len(set(forms.values())) > 1, {form.format for form in forms.values()}
    for names in fused:
        form, name = forms.get(names[0]), names[0]
        if isinstance(form, BlockFloatQuantized) and (mixed or name in heads):
            yield f"{name} is FP8 in blocks, which it reads neither in a head nor in a mix"
        if not isinstance(form, PackQuantized):
            continue
        encoding, widths = form.encoding, (4, 8) if form.is_symmetric else (4,)
        if encoding.bits not in widths or encoding.group_size not in _MARLIN_GROUPS:
            yield f"{name} is {encoding.name}, for which it has no kernel"
        if _layer_of_expert(name):
            if len(formats) > 1:
                yield f"{name} is an integer expert, which it does not read beside FP8 or FP4"
            continue
        rows, columns = sum(tensors[each].shape[0] for each in names), tensors[name].shape[1]
        # Marlin pads the rows to whole tiles, and works on two tiles at a time along either dim.
        tiles = -(-rows // _MARLIN_TILE) * (columns // _MARLIN_TILE)
        if columns % _MARLIN_TILE or tiles % 2:
            yield f"its integer kernel cannot tile {name}, with {columns} inputs and {rows} outputs"
