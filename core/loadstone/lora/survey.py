"""What an adapter does to a model, found by letting peft inject it into an empty copy."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, field

import torch
from torch import nn

from loadstone.base.errors import CheckpointError, OptionError
from loadstone.lora.adapter import Adapter
from loadstone.model.build import seeded


@dataclass(frozen=True)
class Target:
    rank: int
    scaling: float


@dataclass(frozen=True)
class Survey:
    """What an adapter changes.

    Attributes:
        targets: the modules that get a delta.
        copied: the modules that the adapter holds a copy of its own of.
        parameters: those that get a delta themselves, not through a module, as experts do.
    """

    targets: dict[str, Target | None] = field(default_factory=dict)
    copied: set[str] = field(default_factory=set)
    parameters: set[str] = field(default_factory=set)


def survey(adapter: Adapter, model: nn.Module) -> Survey:
    import peft
    from peft.tuners.lora import LoraLayer, ParamWrapper
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    config = copy.deepcopy(adapter.config)
    if config.is_prompt_learning or adapter.method != "LORA":
        # Other methods compute with real values as they are set up, so they are only matched.
        return _by_name(config, model)
    # These would read the weights, and change nothing that is asked here.
    config.init_lora_weights, config.use_dora, config.trainable_token_indices = False, False, None
    empties: dict[int, torch.Tensor] = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta"), p.requires_grad)
        for p in model.parameters()
    }
    empties |= {id(b): torch.empty_like(b, device="meta") for b in model.buffers()}
    twin = copy.deepcopy(model, empties)
    try:
        with seeded(0), warnings.catch_warnings(action="ignore"), torch.device("meta"):
            peft.get_peft_model(twin, config, autocast_adapter_dtype=False)
    except Exception as error:
        kind = CheckpointError if adapter.checkpoint else OptionError
        raise kind(f"{type(model).__name__} cannot take {adapter.label}: {error}") from error

    found = Survey()
    for name, module in twin.named_modules():
        if isinstance(module, ParamWrapper):
            name = name.replace(".base_layer", "")
            found.targets[name] = None
            found.parameters.add(f"{name}.{module.parameter_name}")
        elif isinstance(module, LoraLayer) and "default" in module.scaling:
            found.targets[name] = Target(module.r["default"], module.scaling["default"])
        elif isinstance(module, BaseTunerLayer):
            found.targets[name] = None
        elif isinstance(module, ModulesToSaveWrapper):
            found.copied.add(name)
    return found


def _by_name(config: object, model: nn.Module) -> Survey:
    from peft.tuners.tuners_utils import check_target_module_exists

    names = [name for name, _ in model.named_modules() if name]
    endings = tuple(getattr(config, "modules_to_save", None) or ())
    matching = names if getattr(config, "target_modules", None) else []
    targets = [name for name in matching if check_target_module_exists(config, name) is True]
    return Survey(dict.fromkeys(targets), {name for name in names if name.endswith(endings)})
