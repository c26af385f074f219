"""What scenarios need beside the model, made once in a scratch folder and not timed."""

import json
from collections.abc import Mapping
from pathlib import Path

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import loadstone
from benchmarks import quantized_inputs

MANIFEST = "loadstone.json"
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
    (folder / MANIFEST).unlink()  # The model that it is compared with has none.


def smaller(model: Path, folder: Path) -> None:
    loadstone.convert(SMALLER, folder, progress=False)
    (folder / MANIFEST).unlink()


def saved(model: Path, folder: Path) -> None:
    """A saved folder, with the same files again in ``plain``, which has no checksums, and in
    ``sha256``, which has no CRC-32s."""
    loadstone.convert(model, folder, progress=False)
    files = [path for path in folder.iterdir() if path.is_file() and path.name != MANIFEST]
    for name in ("plain", "sha256"):
        (folder / name).mkdir()
        for path in files:
            (folder / name / path.name).hardlink_to(path)
    hashes = json.loads((folder / MANIFEST).read_text())["sha256"]
    lines = (f"{digest}  {name}\n" for name, digest in hashes.items())
    (folder / "sha256" / "SHA256SUMS").write_text("".join(lines))


#: These scenarios need tools that `make bench` does not install, so they run only if named.
NEED_TOOLS = ("q4_k_m", "nf4", "gptq")
NEEDS = {
    "q4_k_m": quantized_inputs.q4_k_m,
    "nf4": quantized_inputs.nf4,
    "gptq": quantized_inputs.gptq,
    "reload": low_bit,
    "checksums": saved,
    "checksums-int4": saved,
    "checksums-cold": saved,
    "copying": saved,
    "copying-int4": saved,
    "merge-lora": adapter,
    "int4-smaller": smaller,
    "int4-larger": larger,
    "convert-larger": larger,
}
