"""What an adapter does to a model, found by letting peft inject it on the meta device."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from dataclasses import dataclass, field

import torch
from torch import nn

from loadstone.base.errors import CheckpointError, OptionError
from loadstone.lora.adapter import Adapter
from loadstone.lora.keys import BASE_LAYER, DELTA_KEY, base_name, key_prefix
from loadstone.lora.match.experts import Factors, stack_experts
from loadstone.lora.match.names import rename_adapter
from loadstone.model.build import seeded
from loadstone.model.linear import input_dim


@dataclass(frozen=True)
class LoraTarget:
    rank: int
    scaling: float


@dataclass(frozen=True)
class ParameterTarget(LoraTarget):
    """A matrix, or a stack of them, that gets a delta directly.

    Attributes:
        wrapper: the module under which peft saves the factors. It nests those of one module.
        transposed: whether each matrix has a row for each column of ``A``.
    """

    wrapper: str
    shape: tuple[int, ...]
    transposed: bool

    @property
    def count(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def factor_shapes(self) -> dict[str, tuple[int, int]]:
        outputs, inputs = self.shape[:-3:-1] if self.transposed else self.shape[-2:]
        return {"A": (self.count * self.rank, inputs), "B": (outputs, self.count * self.rank)}


@dataclass
class MatchedAdapter:
    """An adapter's targets and tensors, under the names of a model.

    Attributes:
        targets: the modules that get a delta. The value is None unless that is a plain LoRA layer.
        target_parameters: the parameters that get a delta directly, as fused experts do.
        copied_modules: peft's ``modules_to_save``, of which the adapter has its own copy.
        deltas: each module's ``A`` and ``B``, and any ``bias``, ``magnitude_vector`` or ``tokens``.
        parameter_deltas: the ``A`` and ``B`` of each of the `target_parameters`.
        stacked: the same factors, for the stacks of which each expert was saved apart.
        replacements: the tensors that overwrite those of the base.
        copies: the tensors of the `copied_modules`.
        unexpected: the keys that match no tensor of the model.
    """

    adapter: Adapter
    targets: dict[str, LoraTarget | None] = field(default_factory=dict)
    target_parameters: dict[str, ParameterTarget] = field(default_factory=dict)
    copied_modules: set[str] = field(default_factory=set)
    deltas: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    parameter_deltas: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    stacked: dict[str, Factors] = field(default_factory=dict)
    replacements: dict[str, torch.Tensor] = field(default_factory=dict)
    copies: dict[str, torch.Tensor] = field(default_factory=dict)
    unexpected: list[str] = field(default_factory=list)

    @property
    def full_tensors(self) -> dict[str, torch.Tensor]:
        return self.replacements | self.copies

    def is_copied(self, name: str) -> bool:
        return any(name.startswith(f"{module}.") for module in self.copied_modules)


def match_adapter(adapter: Adapter, model: nn.Module, with_targets: bool = True) -> MatchedAdapter:
    """Without its targets, the adapter need not fit the model, and copies count as replacements."""
    saved_config, adapter = adapter.config, rename_adapter(adapter, model)
    matched = MatchedAdapter(adapter)
    if with_targets:
        adapter, stacked = stack_experts(adapter, saved_config, model)
        matched = _with_stacked(_find_targets(adapter, model), stacked)
    known = set(model.state_dict(keep_vars=True))
    wrapped = {target.wrapper: name for name, target in matched.target_parameters.items()}
    for key, tensor in matched.adapter.tensors.items():
        path = key.removeprefix(key_prefix(adapter.config))
        name, delta = base_name(path), DELTA_KEY.fullmatch(path)
        if delta and delta["module"] in wrapped and delta["part"] in ("A", "B"):
            part = "bias" if delta["bias"] else delta["part"]
            matched.parameter_deltas.setdefault(wrapped[delta["module"]], {})[part] = tensor
        elif name not in known:
            matched.unexpected.append(key)
        elif delta:
            part = "tokens" if delta["tokens"] else "bias" if delta["bias"] else delta["part"]
            matched.deltas.setdefault(delta["module"], {})[part] = tensor
        elif matched.is_copied(name) and not BASE_LAYER.search(path):
            matched.copies[name] = tensor
        else:
            matched.replacements[name] = tensor
    return matched


def _with_stacked(matched: MatchedAdapter, stacked: dict[str, Factors]) -> MatchedAdapter:
    """Add the factors of stacked experts to the adapter's tensors, as peft would save them."""
    tensors, prefix = dict(matched.adapter.tensors), key_prefix(matched.adapter.config)
    for name, (down, up) in stacked.items():
        stem = prefix + matched.target_parameters[name].wrapper
        tensors[f"{stem}.lora_A.weight"] = down.flatten(0, 1)
        tensors[f"{stem}.lora_B.weight"] = up.permute(1, 2, 0).flatten(1)
    adapter = dataclasses.replace(matched.adapter, tensors=tensors)
    return dataclasses.replace(matched, adapter=adapter, stacked=stacked)


def _find_targets(adapter: Adapter, model: nn.Module) -> MatchedAdapter:
    import peft
    from peft.tuners.lora import LoraLayer, ParamWrapper
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    if adapter.method != "LORA":
        return _find_targets_by_name(adapter, model)
    config = copy.deepcopy(adapter.config)
    # These options would read the weights, and do not change which modules are targeted.
    config.init_lora_weights, config.use_dora, config.trainable_token_indices = False, False, None
    meta_tensors: dict[int, torch.Tensor] = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
        for p in model.parameters()
    }
    meta_tensors |= {id(b): torch.empty_like(b, device="meta") for b in model.buffers()}
    meta_model = copy.deepcopy(model, meta_tensors)
    try:
        with seeded(0), warnings.catch_warnings(action="ignore"), torch.device("meta"):
            peft.get_peft_model(meta_model, config, autocast_adapter_dtype=False)
    except Exception as error:
        kind = CheckpointError if adapter.checkpoint else OptionError
        raise kind(f"{type(model).__name__} cannot take {adapter.label}: {error}") from error

    found = MatchedAdapter(adapter)
    for name, module in meta_model.named_modules():
        if isinstance(module, ParamWrapper):
            shape = tuple(module.get_param().shape)
            # peft takes a stack as (experts, inputs, outputs), unless it has swapped the two.
            transposed = len(shape) == 3 and not getattr(module, "_did_swap_in_out_features", False)
            parameter = f"{name.replace('.base_layer', '')}.{module.parameter_name}"
            found.target_parameters[parameter] = ParameterTarget(
                module.r["default"], module.scaling["default"], name, shape, transposed
            )
        elif isinstance(module, LoraLayer) and "default" in module.scaling:
            found.targets[name] = LoraTarget(module.r["default"], module.scaling["default"])
        elif isinstance(module, BaseTunerLayer):
            found.targets[name] = None
        elif isinstance(module, ModulesToSaveWrapper):
            found.copied_modules.add(name)
    return found


def _find_targets_by_name(adapter: Adapter, model: nn.Module) -> MatchedAdapter:
    """Other methods than LoRA need real values to be injected, so only their names are matched."""
    from peft.tuners.tuners_utils import check_target_module_exists

    config, names = adapter.config, [name for name, _ in model.named_modules() if name]
    suffixes = tuple(getattr(config, "modules_to_save", None) or ())
    candidates = names if getattr(config, "target_modules", None) else []
    targets = [name for name in candidates if check_target_module_exists(config, name) is True]
    copied = {name for name in names if name.endswith(suffixes)}
    return MatchedAdapter(adapter, dict.fromkeys(targets), copied_modules=copied)


def is_transposed(layer: nn.Module) -> bool:
    """Whether a layer's weight has the shape (inputs, outputs)."""
    return isinstance(layer, nn.Embedding) or input_dim(layer, "weight") == 0
