"""The methods of transformers that a low-bit or offloaded model needs in another form.

Pickled models name this module's public functions.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from torch import nn

from loadstone.base.device_map import CPU, DISK
from loadstone.base.errors import LoadstoneError, OptionError
from loadstone.base.units import parse_bytes
from loadstone.lowbit.head import take_kernels_away
from loadstone.lowbit.module import LowBit, make_dense
from loadstone.model import bridge
from loadstone.model.holding import is_dtensor, ranks_of
from loadstone.model.methods import give_method
from loadstone.offload.resident import make_resident
from loadstone.offload.tensor import OffloadedTensor
from loadstone.saving.api import save_model
from loadstone.saving.writer import MAX_SHARD_BYTES, OutputFolder


def give_methods(model: nn.Module) -> None:
    """Give them to each model of any library within `model` that needs them."""
    for module in model.modules():
        if not hasattr(type(module), "save_pretrained") or hasattr(type(module), "get_base_model"):
            continue  # peft saves only adapters.
        is_low_bit, is_offloaded = _is_low_bit(module), _is_offloaded(module)
        if (is_low_bit or is_offloaded) and len(ranks_of(model)) == 1:
            give_method(module, "save_pretrained", save_pretrained)
        functions = (
            *(_FOR_LOW_BIT if is_low_bit else ()),
            *(_FOR_OFFLOADED if is_offloaded else ()),
        )
        for function in functions:
            if hasattr(type(module), function.__name__):
                give_method(module, function.__name__, function)


def _is_low_bit(model: nn.Module) -> bool:
    return any(isinstance(module, LowBit) for module in model.modules())


def _is_offloaded(model: nn.Module) -> bool:
    return any(isinstance(param, OffloadedTensor) for param in model.parameters())


def save_pretrained(
    model: Any, save_directory: str | os.PathLike[str], *args: Any, **options: Any
) -> None:
    """`loadstone.save`, without the source's other files, which ``push_to_hub`` would publish."""
    if getattr(model, "_hf_peft_config_loaded", False) or not (
        _is_low_bit(model) or _is_offloaded(model)
    ):
        type(model).save_pretrained(model, save_directory, *args, **options)
    else:
        _save(model, save_directory, *args, **options)


def _save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: Mapping[str, torch.Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = MAX_SHARD_BYTES,
    variant: str | None = None,
    **options: Any,
) -> None:
    if len(ranks_of(model)) > 1:
        raise LoadstoneError(
            "save_pretrained cannot write a low-bit model that has a strategy. Call "
            "loadstone.save(model, folder) on every rank."
        )
    if variant is not None:
        raise OptionError("variant= is not supported for this model. Save to a folder of its own.")
    if not is_main_process:
        return
    if state_dict is not None and not _is_current(state_dict, model):
        raise OptionError(
            "state_dict= differs from the model's weights, which are what would be saved. Call "
            "load_state_dict first."
        )
    output = OutputFolder.of(folder, parse_bytes("max_shard_size", max_shard_size))
    if not push_to_hub:
        save_model(model, output, None, with_side_files=False)
        return
    api, before = HfApi(token=options.get("token")), _modification_times(output.folder)
    name = options.get("repo_id", output.folder.absolute().name)
    repo = api.create_repo(name, exist_ok=True, private=options.get("private")).repo_id
    save_model(model, output, None, with_side_files=False)
    written = _modification_times(output.folder).items() - before.items()
    commit = {key: options[key] for key in ("commit_message", "create_pr") if key in options}
    names = [name for name, _ in written if not name.startswith(".")]
    # A file that a save would only repeat is left as it is.
    names += ["config.json", "generation_config.json"]
    api.upload_folder(repo_id=repo, folder_path=output.folder, allow_patterns=names, **commit)


def _modification_times(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*") if path.is_file()}


def _is_current(state_dict: Mapping[str, torch.Tensor], model: nn.Module) -> bool:
    own = model.state_dict()
    return own.keys() == state_dict.keys() and all(
        torch.equal(tensor.cpu(), state_dict[name].cpu()) for name, tensor in own.items()
    )


def half(model: nn.Module) -> nn.Module:
    """transformers refuses this for any quantized model. Here the codes stay as they are."""
    return nn.Module.half(model)


def float(model: nn.Module) -> nn.Module:
    return nn.Module.float(model)


def dequantize(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """Make every weight dense, in place."""
    _make_dense(model)
    take_kernels_away(model)
    bridge.unmark_quantized(model)
    return model if dtype is None else model.to(dtype)


def _make_dense(model: nn.Module) -> None:
    packed = (each for each in model.modules() if isinstance(each, LowBit))
    if any(is_dtensor(part) for module in packed for part in module.parameters(recurse=False)):
        raise LoadstoneError(
            "Low-bit weights that FSDP has sharded cannot be made dense in place. Load the model "
            "with dequantize=True, or with no quantize=."
        )
    make_dense(model, with_values=True)


def resize_token_embeddings(model: Any, *args: Any, **options: Any) -> Any:
    """A low-bit embedding or head becomes dense first, and an offloaded one comes into memory."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    asks_for_change = any(each is not None for each in (*args[:2], *options.values()))
    if asks_for_change and (packed := [each for each in ends if isinstance(each, LowBit)]):
        _make_dense(nn.ModuleList(packed))
        bridge.unmark_quantized(model)
        bridge.mark_quantized(model, {each for each in model.modules() if isinstance(each, LowBit)})
        give_methods(model)
    if asks_for_change:
        make_resident(model, (p for end in ends if end is not None for p in end.parameters()))
    return type(model).resize_token_embeddings(model, *args, **options)


def load_adapter(model: Any, *args: Any, **options: Any) -> Any:
    """transformers follows ``hf_device_map``, and would drop what it reads for a layer on disk."""
    places = vars(model).get("hf_device_map")
    offloaded = next((p for p in model.parameters() if isinstance(p, OffloadedTensor)), None)
    if places is None or offloaded is None:
        return type(model).load_adapter(model, *args, **options)
    model.hf_device_map = {
        name: offloaded.device if place in (CPU, DISK) else place for name, place in places.items()
    }
    try:
        return type(model).load_adapter(model, *args, **options)
    finally:
        model.hf_device_map = places


_Methods = tuple[Callable[..., Any], ...]
_FOR_LOW_BIT: _Methods = (half, float, dequantize, resize_token_embeddings)
_FOR_OFFLOADED: _Methods = (load_adapter, resize_token_embeddings)
