"""The fields of a ``quantization_config`` that let other readers in, or make them refuse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.checksums.manifest import NEWEST_VERSION
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import Node
from loadstone.saving.engines import Obstacles, expert_aliases, target_aliases
from loadstone.saving.forms import REFUSAL

#: The name and the target of a group without weights, which only vLLM and SGLang fail to validate.
ENGINE_REFUSAL = "not_for_vllm_or_sglang"


def name_layers_for_engines(
    config: dict[str, Any], stored: Mapping[str, Node], heads: Sequence[str]
) -> None:
    """Engines fuse layers and rename experts, and their output head is no ``Linear``."""
    for group in config["config_groups"].values():
        if group["targets"] == ["Linear"]:
            group["targets"] += [name.removesuffix(".weight") for name in heads]
        else:
            group["targets"] += target_aliases(group["targets"])
    dense = (name for name, node in stored.items() if not isinstance(node, Encoded))
    config["ignore"] = sorted({*config["ignore"], *expert_aliases(dense)})


def shut_out(config: dict[str, Any], obstacles: Obstacles) -> None:
    """Make the readers fail that would otherwise run with random or wrong weights.

    transformers validates a whole group, and the engines only its ``weights`` and activations.
    """
    groups = config["config_groups"]
    if obstacles.transformers is not None:
        groups["group_0"][REFUSAL] = True
        if not obstacles.servers:
            groups["group_0"]["weights"][REFUSAL] = True
    elif obstacles.misread:
        groups[ENGINE_REFUSAL] = {"targets": [ENGINE_REFUSAL], "weights": None}
        config["loadstone"]["format_version"] = NEWEST_VERSION
