"""Refusals of the TRL options that would be wrong, or would hang, with a Loadstone model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.distributed.fsdp import FSDPModule

import loadstone
from loadstone import OptionError
from loadstone_fsdp.parallel_dims import find_parallel_dims
from loadstone_fsdp.reference_model import holds_low_bit

# These values of `init_lora_weights` make an adapter without reading its base layer's weight.
_PLAIN_INITS = (True, False, "gaussian", "orthogonal")


def check_options(model: Any, args: Any, given: Mapping[str, Any]) -> None:
    """`given` has the arguments of the trainer's constructor."""
    dims = find_parallel_dims(model)
    has_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    is_split = has_fsdp or (dims is not None and dims.tp > 1)
    is_low_bit = any(map(holds_low_bit, model.modules()))
    if dims is not None and dims.tp > 1:
        _check_head_is_whole(model)
    if is_split:
        _check_late_adapter(given.get("peft_config"))
    if getattr(args, "use_vllm", False) and (is_split or is_low_bit):
        raise OptionError(
            "use_vllm would send vLLM this model's parameters, which are shards or packed "
            "integers. Leave it out, or generate with a rollout_func of your own."
        )
    if getattr(args, "use_transformers_continuous_batching", False) and dims is not None:
        raise OptionError(
            "Continuous batching casts the model and runs it outside its strategy's hooks. Leave "
            "out use_transformers_continuous_batching."
        )
    casts = has_fsdp or (dims is not None and dims.param_dtype is not None)
    if getattr(args, "cast_lm_head_to_fp32", False) and casts:
        raise OptionError(
            "cast_lm_head_to_fp32 would change a parameter that the strategy manages. Leave it "
            "out, and load with dtype='float32'."
        )
    if has_fsdp and (given.get("tools") or given.get("environment_factory")):
        raise OptionError(
            "With tools, ranks generate a different number of times, and FSDP needs every rank in "
            "each forward pass. Use the strategy 'ddp'."
        )


def _check_head_is_whole(model: Any) -> None:
    head = model.get_output_embeddings()
    if head is not None and loadstone.holding(head, "weight").shape != tuple(head.weight.shape):
        raise OptionError(
            "TRL computes its loss from lm_head.weight, of which this rank holds only a shard. "
            "Load without split_head=True, and leave the head out of any plan=."
        )


def _check_late_adapter(config: Any) -> None:
    if getattr(config, "is_prompt_learning", False):
        raise OptionError(
            "A learned prompt would be outside the model that has the strategy. Pass its config to "
            "load as lora=."
        )
    init = getattr(config, "init_lora_weights", True)
    for option, reads_base in {
        f"init_lora_weights={init!r}": init not in _PLAIN_INITS,
        "use_dora=True": getattr(config, "use_dora", False),
        "trainable_token_indices": getattr(config, "trainable_token_indices", None),
    }.items():
        if reads_base:
            raise OptionError(
                f"With {option}, peft reads the base's weights, which no rank holds whole. Make "
                "the adapter in one process, save it, and pass that to load as lora=."
            )


def check_generation_batch(args: Any) -> None:
    """`GRPOConfig` works its sizes out from the ranks that accelerate saw when it was made."""
    rows = args.per_device_train_batch_size * args.steps_per_generation * args.world_size
    if args.generation_batch_size != rows:
        raise OptionError(
            f"GRPOConfig did not see the {args.world_size} ranks of this model. On a CPU, make it "
            "with use_cpu=True."
        )
