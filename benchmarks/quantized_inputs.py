"""The model in other tools' quantized formats, each written by that format's own tool."""

import shutil
import subprocess
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks.model import GGUF_FILE

_CONVERTER = "convert_hf_to_gguf.py"


def q4_k_m(model: Path, folder: Path) -> None:
    converter, dense = shutil.which(_CONVERTER), folder / "f16.gguf"
    if converter is None or shutil.which("llama-quantize") is None:
        sys.exit(f"Put llama.cpp's {_CONVERTER} and llama-quantize on PATH.")
    folder.mkdir()
    for command in (
        [sys.executable, converter, model, "--outtype", "f16", "--outfile", dense],
        ["llama-quantize", dense, folder / GGUF_FILE, "Q4_K_M"],
    ):
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    dense.unlink()


def nf4(model: Path, folder: Path) -> None:
    """As QLoRA has it: with double quantization, computing in bfloat16."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )
    loaded = AutoModelForCausalLM.from_pretrained(model, quantization_config=config)
    loaded.save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def gptq(model: Path, folder: Path) -> None:
    """Four bits in groups of 128, rounded to nearest, since the values do not affect the speed."""
    from auto_round import AutoRound

    loaded = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    rounder = AutoRound(*loaded, iters=0, disable_opt_rtn=True, bits=4, group_size=128, sym=True)
    scratch = folder.with_suffix(".new")
    rounder.quantize_and_save(str(scratch), format="auto_gptq")
    next(scratch.rglob("config.json")).parent.rename(folder)
