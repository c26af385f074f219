"""What scenarios need beside the model, made once in a scratch folder and not timed."""

from collections.abc import Mapping
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import loadstone

LORA_RANK = 16
TIMES_LARGER = 4
SMALLER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def low_bit(model: Path, folder: Path) -> None:
    loadstone.convert(model, folder, quantize="int4", progress=False)


def adapter(model: Path, folder: Path) -> None:
    config = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(
        str(folder)
    )


def larger(model: Path, folder: Path) -> None:
    """The same model with its layers repeated."""
    depth = AutoConfig.from_pretrained(model).num_hidden_layers

    def repeat(tensors: Mapping[str, torch.Tensor], context: object) -> dict[str, torch.Tensor]:
        return {
            name.replace(f".layers.{layer % depth}.", f".layers.{layer}."): tensor
            for layer in range(depth * TIMES_LARGER)
            for name, tensor in tensors.items()
        }

    class Repeat:
        @loadstone.hookimpl
        def adapt_state_dict(self) -> loadstone.Step:
            return loadstone.Step("repeat-layers", repeat, stage="rank")

    config = {"num_hidden_layers": depth * TIMES_LARGER}
    loadstone.convert(model, folder, config=config, plugins=[Repeat()], progress=False)


def smaller(model: Path, folder: Path) -> None:
    loadstone.convert(SMALLER, folder, progress=False)


NEEDS = {
    "reload": low_bit,
    "merge-lora": adapter,
    "int4-smaller": smaller,
    "int4-larger": larger,
    "convert-larger": larger,
}
