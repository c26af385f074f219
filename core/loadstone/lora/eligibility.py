"""Which adapters can be merged, and which peft can attach."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from loadstone.base.errors import OptionError
from loadstone.base.request import LoadRequest
from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.tensor import node_of
from loadstone.lora.adapter import Tensors
from loadstone.lora.initialisers import is_repeatable, needs_dense_base, rewrites_base
from loadstone.lora.match import tokens
from loadstone.lora.match.targets import MatchedAdapter
from loadstone.lora.merge import combine_replacements
from loadstone.lora.residual import can_be_plain, must_be_plain

# With any of these set, a LoRA is more than a delta on each weight.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
_MERGEABLE_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def why_not_a_delta(matched: MatchedAdapter, model: nn.Module) -> str | None:
    """Why an adapter is more than a delta on weights, or None if it is just that."""
    config, method = matched.adapter.config, matched.adapter.method
    advice = "loadstone.load can only attach it"
    if method != "LORA":
        return f"{method} cannot be merged as a stream; {advice}"
    init = config.init_lora_weights
    if needs_dense_base(config) and (matched.target_parameters or not is_repeatable(config)):
        return f"its initialiser, {init}, makes it more than a delta on the base; {advice}"
    for variant in _VARIANTS:
        if getattr(config, variant, None):
            return f"with {variant} it cannot be merged as a stream; {advice}"
    with_rows = [module for module, parts in matched.deltas.items() if "tokens" in parts]
    if tokens.splits_a_tie(matched.adapter, model, with_rows):
        return f"it trains tokens on one side of a tied embedding; {advice}"
    modules = dict(model.named_modules())
    for name, target in matched.targets.items():
        layer = modules.get(name)
        plain = isinstance(layer, _MERGEABLE_LAYERS) or type(layer).__name__ == "Conv1D"
        is_convolution = isinstance(layer, _MERGEABLE_LAYERS[2:])
        if is_convolution and rewrites_base(config):
            return f"its initialiser, {init}, has changed the convolution {name}; {advice}"
        if target is None or not plain or getattr(layer, "groups", 1) != 1:
            return f"{name} is not a layer with one plain weight; {advice}"
    return None


def why_not_merge(matched: MatchedAdapter, tensors: Tensors, request: LoadRequest) -> str | None:
    """What merging such a delta would lose, or None if it would lose nothing."""
    if matched.adapter.trainable:
        return "it is to be trained"
    record = matched.adapter.record
    several = record is not None and len(record.status.names) > 1
    if matched.adapter.was_training and several and not request.merge_lora:
        return "which of the adapters train would be lost"
    if rewrites_base(matched.adapter.config) and not request.merge_lora:
        return "its initial delta is recomputed, and so is merged only when asked"
    if not matched.adapter.active:
        return "it is not active"
    if not request.weights:
        return "with weights=False there is no base to merge it into"
    if low_bit := _find_low_bit_targets(matched, tensors):
        return (
            f"{low_bit[0]} is low-bit already, and rounding again would swallow the delta. Pass "
            "dequantize=True for a dense model, or merge it into the original, with quantize="
        )
    for module, parts in matched.deltas.items():
        if "bias" in parts and f"{module}.bias" not in tensors:
            return f"it adds a bias to {module}, which has none"
    return None


def _find_low_bit_targets(matched: MatchedAdapter, tensors: Tensors) -> list[str]:
    names = (*(f"{module}.weight" for module in matched.targets), *matched.target_parameters)
    return [name for name in names if name in tensors and holds_encoded(node_of(tensors[name]))]


def check_attachable(
    matches: Sequence[MatchedAdapter], tensors: Tensors, request: LoadRequest
) -> None:
    """Refuse the adapters that peft cannot attach to this base, or would attach wrongly."""
    for matched in matches:
        adapter = matched.adapter
        if adapter.weight != 1 and adapter.method != "LORA":
            raise OptionError(f"weight= is for LoRA, and {adapter.label} is {adapter.method}.")
        if not needs_dense_base(adapter.config):
            continue
        init = adapter.config.init_lora_weights
        rewrites = f"The initialiser {init!r} of {adapter.label} rewrites the base's weights"
        if request.strategies:
            raise OptionError(
                f"{rewrites}, which no rank holds whole under a strategy. Convert it to a plain "
                "LoRA with peft."
            )
        if request.quantize or _find_low_bit_targets(matched, tensors):
            raise OptionError(f"{rewrites}, which low-bit ones do not allow. Load the base dense.")
        if must_be_plain(matched, matches) and not can_be_plain(matched):
            raise OptionError(
                f"{rewrites}, so it takes no weight= and no other adapter beside it. Train it "
                "alone, or convert it to a plain LoRA with peft."
            )
    # peft writes all replacements into the one base, where the last would silently win.
    if not request.headers_only:
        combine_replacements([matched.replacements for matched in matches])
