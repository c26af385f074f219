"""The ``quantization_config`` of compressed-tensors, and the record that Loadstone adds to it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import CheckpointError

if TYPE_CHECKING:
    from loadstone import Encoding

#: The format of a group whose weights are the canonical tensors of the encoding in the record.
CANONICAL = "loadstone"
NVFP4, MXFP4 = "nvfp4-pack-quantized", "mxfp4-pack-quantized"

_NEWEST_VERSION = 2
_INTEGERS = {("int", bits) for bits in range(2, 9)}
_NUMBERS = {
    "pack-quantized": _INTEGERS,
    "int-quantized": _INTEGERS,
    "float-quantized": {("float", 8)},
    "mxfp8-quantized": {("float", 8)},
    "naive-quantized": {*_INTEGERS, ("float", 8)},
    NVFP4: {("float", 4)},
    MXFP4: {("float", 4)},
}
_FP4_GROUPS = {NVFP4: ("tensor_group", 16), MXFP4: ("group", 32)}
# Loadstone adds this group, which has no weights, to make serving engines refuse a folder.
_ENGINE_REFUSAL = "not_for_vllm_or_sglang"
_NO_SCHEME = "no scheme for its weights in config_groups"


@dataclass(frozen=True)
class Scheme:
    """How the weights of one config group are stored.

    Attributes:
        rows, columns: how many of each share a scale, or None for all.
        encoding: the one that Loadstone saved them from, if it recorded that.
    """

    format: str
    kind: str = "int"
    bits: int = 8
    rows: int | None = 1
    columns: int | None = None
    symmetric: bool = True
    act_order: bool = False
    encoding: Encoding | None = None


@dataclass(frozen=True)
class Record:
    """What Loadstone states beside the library's fields.

    Attributes:
        transposed: the weights that it transposed, to store one row for each output.
        scale_dtype: that of the model's scales, if it widened them for the sake of transformers.
        encodings: a description of the encoding of some groups.
    """

    transposed: Sequence[Any]
    scale_dtype: str | None
    encodings: Mapping[str, Any]

    @classmethod
    def of(cls, config: Mapping[str, Any], where: str) -> Record:
        match config.get("loadstone"):
            case None:
                return cls([], None, {})
            case {"format_version": int(version)} if version > _NEWEST_VERSION:
                raise CheckpointError(
                    f"{where} was saved in version {version} of Loadstone's format, and this "
                    f"release reads up to version {_NEWEST_VERSION}. Upgrade Loadstone."
                )
            case {"format_version": 1 | 2, "transposed": list(names), **rest}:
                dtype, encodings = rest.get("scale_dtype"), rest.get("encodings", {})
                if dtype in (None, "bfloat16", "float16") and isinstance(encodings, dict):
                    return cls(names, dtype, encodings)
        raise CheckpointError(
            f"The quantization_config of {where} has a damaged 'loadstone' entry."
        )


class Config:
    """The schemes of a checkpoint, and the modules that each is for.

    Attributes:
        named: the scheme of each target that is not a regex, and so names a module or a class.
        is_ours: whether Loadstone saved the checkpoint.
        activations, cache: whether those are quantized too.
    """

    def __init__(self, config: Mapping[str, Any], where: str):
        self.record, self._where = Record.of(config, where), where
        self._refuse_other_compression(config)
        self.is_ours = config.get("loadstone") is not None
        self._ignored, self._ignored_patterns = self._parse_names(config.get("ignore"), "ignore")
        self.activations, self.cache = False, bool(config.get("kv_cache_scheme"))
        groups = config.get("config_groups") or {}
        if not isinstance(groups, dict) or not (groups or self.cache):
            raise self._unsupported(_NO_SCHEME)
        self.named: dict[str, Scheme] = {}
        self._patterns: dict[re.Pattern[str], Scheme] = {}
        self._all: list[Scheme] = []
        for name, group in groups.items():
            if name != _ENGINE_REFUSAL:
                self._add_group(name, group, config.get("format"))

    def schemes_for(self, module: str) -> list[Scheme]:
        """The schemes whose targets name a module, in the library's order of priority."""
        if module in self.named:
            return [self.named[module]]
        patterns = sorted(self._patterns, key=lambda each: each.pattern)
        return [self._patterns[pattern] for pattern in patterns if pattern.match(module)]

    def ignores(self, module: str) -> bool:
        return module in self._ignored or any(p.match(module) for p in self._ignored_patterns)

    def other_schemes(self) -> list[Scheme]:
        """Any may be that of a module which no target names.

        Files do not tell a module's class, and transformers renames some modules as it saves.
        """
        return [scheme for scheme in self._all if scheme.format != CANONICAL]

    def _unsupported(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self._where} is a compressed-tensors checkpoint with {what}, which Loadstone does "
            "not read. Load the original model with quantize= instead."
        )

    def _refuse_other_compression(self, config: Mapping[str, Any]) -> None:
        if config.get("transform_config"):
            raise self._unsupported("rotations (a transform_config)")
        # In the format "dense", pruned weights are stored as the zeros that they are.
        sparsity = config.get("sparsity_config") or {}
        stored = sparsity.get("format", "dense") if isinstance(sparsity, dict) else sparsity
        if stored != "dense":
            raise self._unsupported(f"sparse compression (the sparsity_config {stored!r})")

    def _add_group(self, name: str, group: object, format: object) -> None:
        if not isinstance(group, dict):
            raise self._unsupported(_NO_SCHEME)
        activations = bool(group.get("input_activations") or group.get("output_activations"))
        # Loadstone declares them for the engines' FP8 kernels. Its model did not round them.
        self.activations |= activations and not self.is_ours
        if group.get("weights") is None and activations:
            self.cache = True  # Such a group is for attention's queries, keys and values.
            return
        if not isinstance(group.get("weights"), dict):
            raise self._unsupported(_NO_SCHEME)
        format, encoding = group.get("format") or format, None
        if name in self.record.encodings:
            try:
                encoding = loadstone.encoding_from_json(self.record.encodings[name])
            except CheckpointError as error:
                raise CheckpointError(f"{self._where} cannot be read. {error}") from error
        if format == CANONICAL and encoding is not None:
            scheme = Scheme(CANONICAL, encoding=encoding)
        else:
            scheme = self._parse_scheme(format, group["weights"], encoding)
        self._all.append(scheme)
        names, patterns = self._parse_names(group.get("targets"), "targets")
        self.named.update(dict.fromkeys(names, scheme))
        self._patterns.update(dict.fromkeys(patterns, scheme))

    def _parse_names(self, entries: object, key: str) -> tuple[set[str], list[re.Pattern[str]]]:
        """The plain names in a list of modules, and its regexes."""
        entries = entries or []
        if not isinstance(entries, list) or not all(isinstance(each, str) for each in entries):
            raise self._unsupported(f"the {key} {entries!r:.80}")
        try:
            patterns = [re.compile(each[3:]) for each in entries if each.startswith("re:")]
        except (re.error, OverflowError, RecursionError) as error:
            raise self._unsupported(f"an invalid regex in {key} ({error})") from error
        return {each for each in entries if not each.startswith("re:")}, patterns

    def _parse_scheme(
        self, format: object, weights: Mapping[str, Any], encoding: Encoding | None
    ) -> Scheme:
        if not isinstance(format, str) or format not in _NUMBERS:
            raise self._unsupported(f"the format {format!r}")
        kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
        if type(bits) is not int or (kind, bits) not in _NUMBERS[format]:
            raise self._unsupported(f"{kind}{bits} weights in the format {format!r}")
        symmetric, order = weights.get("symmetric", True), weights.get("actorder")
        if symmetric is not True and (symmetric is not False or kind != "int"):
            raise self._unsupported(f"{kind}{bits} weights whose symmetric is {symmetric!r}")
        strategy, rows, columns = self._parse_strategy(weights)
        is_for_fp4 = strategy == "tensor_group" or format in _FP4_GROUPS
        if is_for_fp4 and (strategy, columns) != _FP4_GROUPS.get(format):
            raise self._unsupported(f"scales by {strategy} of {columns} in {format!r}")
        act_order = order in ("group", "dynamic", True)
        known = (kind, strategy) == ("int", "group") if act_order else not order
        if not known and order not in ("weight", "static"):
            raise self._unsupported(f"the actorder {order!r} for {kind} scales by {strategy}")
        return Scheme(format, kind, bits, rows, columns, symmetric, act_order, encoding)

    def _parse_strategy(self, weights: Mapping[str, Any]) -> tuple[str, int | None, int | None]:
        size, block = weights.get("group_size"), weights.get("block_structure")
        implied = "tensor" if size is None else "channel" if size == -1 else "group"
        strategy = weights.get("strategy") or implied
        if isinstance(block, str) and re.fullmatch(r"[0-9]{1,9}x[0-9]{1,9}", block):
            block = [int(each) for each in block.split("x")]
        match strategy, block:
            case "tensor", _:
                return strategy, None, None
            case "channel", _:
                return strategy, 1, None
            case "group" | "tensor_group", _ if _is_count(size):
                return strategy, 1, size
            case "block", [rows, columns] if _is_count(rows) and _is_count(columns):
                return strategy, rows, columns
        detail = f"block_structure {block!r}" if strategy == "block" else f"group_size {size!r}"
        raise self._unsupported(f"scales by {strategy} and the {detail}")


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
