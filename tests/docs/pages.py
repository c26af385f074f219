"""What each page takes for granted.

A page's function is called in its empty folder. It makes the files, may set variables, and returns
the names. A folder wins over a Hub id of the same spelling, so tiny models stand in for real ones.
"""

import importlib.util
import os
import warnings
from pathlib import Path

import peft
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import transformers
from gguf import GGMLQuantizationType as Type

import loadstone
from loadstone.testing import tiny_checkpoint, tiny_model
from tests import llamas
from tests.docs.reader import ROOT
from tests.gguf_plugin import writing
from tests.models import TOKENS, reference

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MANUAL = sorted(
    page.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "plugins/*/README.md")
    for page in ROOT.glob(pattern)
)


def _smol():
    for name in (SMOL, "HuggingFaceTB/SmolLM2-1.7B-Instruct"):
        tiny_checkpoint(name, num_attention_heads=8)
        # Any token ends an answer, or the noise would run to the limit.
        brief = transformers.GenerationConfig(eos_token_id=[*range(2, 259)], min_new_tokens=3)
        brief.save_pretrained(name)
    return {"loadstone": loadstone, "source": SMOL}


def _adapter(folder, base):
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    peft.get_peft_model(base, config).save_pretrained(folder, save_embedding_layers=False)
    return folder


def _fms_ranks(folder="fms-ranks", config="llama-config"):
    tensors = llamas.fms_llama(fused_weights=True).state_dict()
    for rank in range(2):
        llamas.write(Path(folder, f"rank_{rank}.pth"), llamas.rank_of(tensors, rank, 2))
    llamas.hf_config().save_pretrained(config)


def _fsdp():
    row = {"input_ids": TOKENS[0].tolist(), "labels": TOKENS[0].tolist()}
    batch = {"input_ids": TOKENS, "labels": TOKENS}
    return {**_smol(), "batch": batch, "data": [row] * 2}


def _layouts():
    model = llamas.fms_llama()
    large = llamas.meta_folder(Path("Llama3.1-70B"), model, ranks=8)
    mistral = Path("Mistral-7B-v0.3")
    llamas.write(mistral / "consolidated.safetensors", llamas.with_meta_names(model.state_dict()))
    llamas.meta_folder(mistral, model, ranks=0, sliding_window=64)
    for folder in (large, mistral):
        transformers.GenerationConfig(**llamas.SPECIAL_TOKENS).save_pretrained(folder)
    _fms_ranks("fms-run", "Llama-2-7b-hf")


def _plugins():
    halved = tiny_model()
    tensors = halved.state_dict()
    tensors["head.top"], tensors["head.bottom"] = tensors.pop("lm_head.weight").chunk(2)
    llamas.write(Path("my-checkpoint/model.safetensors"), tensors)
    halved.config.save_pretrained("my-checkpoint")
    return {"drop_probes": lambda tensors, context: tensors}


def _loading():
    warnings.filterwarnings("ignore", ".*(initialised afresh|does not use)")  # It shows new heads.
    return _smol()


def _lora():
    _smol()
    for name in ("my-adapter", "other-adapter"):
        _adapter(name, reference(SMOL))
    return {}


def _migrating():
    _fms_ranks()
    tiny_checkpoint("openai-community/gpt2", "gpt2")
    return _smol()


def _quantized_checkpoints():
    loadstone.convert(_smol()["source"], "org/model-W4A16", quantize="asym_int4")
    return {}


def _saving():
    _fms_ranks()
    return _smol()


def _serving():
    tiny_checkpoint(SMOL)
    _adapter("my-adapter", reference(SMOL))
    return {}


def _torch_files():
    model = tiny_model()
    for folder in ("folder", "org/model"):
        model.config.save_pretrained(folder)
    torch.save(model.state_dict(), "folder/pytorch_model.bin")
    torch.save({"state_dict": model.state_dict(), "epoch": 3}, "last.ckpt")
    torch.save(torch.nn.Linear(2, 2), "model.pt")
    with warnings.catch_warnings(action="ignore"):  # That there is only one process.
        dcp.save({"model": model.state_dict()}, checkpoint_id="run/step-1000", no_dist=True)


def _formats():
    _torch_files()
    _layouts()
    return {}


def _gguf():
    model, tokenizer = writing.original(), tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["the sky, the sea"], vocab_size=260, show_progress=False)
    keys = writing.vocabulary_of(tokenizer, "gpt-2", model.config.vocab_size)
    keys["tokenizer.ggml.eos_token_id"] = 0
    Path("org/model-GGUF").mkdir(parents=True)
    writing.write(Path("model-Q4_0.gguf"), model, Type.Q4_0, keys)
    writing.write(Path("org/model-GGUF/model-Q8_0.gguf"), model, Type.Q8_0, keys)
    _adapter("my-adapter", model)
    return {}


def _npu():
    if importlib.util.find_spec("openvino"):
        os.environ["LOADSTONE_NPU_SIMULATE"] = "1"
        os.environ["LOADSTONE_NPU_CACHE"] = str(Path("npu-cache").absolute())
    return _smol()


PAGES = {
    "README.md": _smol,
    "docs/benchmarks.md": dict,
    "docs/calibration.md": _smol,
    "docs/commands.md": _smol,
    "docs/devices.md": _smol,
    "docs/distributed.md": _smol,
    "docs/fine-tuning.md": _smol,
    "docs/formats.md": _formats,
    "docs/fsdp.md": _fsdp,
    "docs/large-models.md": _smol,
    "docs/loading.md": _loading,
    "docs/lora.md": _lora,
    "docs/migrating.md": _migrating,
    "docs/plugins.md": _plugins,
    "docs/quantization.md": _smol,
    "docs/quantized-checkpoints.md": _quantized_checkpoints,
    "docs/quickstart.md": _smol,
    "docs/saving.md": _saving,
    "docs/serving.md": _serving,
    "docs/sources.md": dict,
    "docs/supported-models.md": dict,
    "docs/tensor-parallel.md": _smol,
    "docs/tutorial.md": dict,
    "plugins/cuda/README.md": _smol,
    "plugins/fsdp/README.md": dict,
    "plugins/gguf/README.md": _gguf,
    "plugins/npu/README.md": _npu,
    "plugins/tp/README.md": _smol,
    "plugins/xpu/README.md": _smol,
}
