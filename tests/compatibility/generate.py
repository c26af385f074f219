"""Writes what a release saves, and what each thing must compute, into a new folder.

Run it with that release installed. It wrote `a69a85f/`, which must never be written again:

    torchrun --nproc-per-node 2 tests/compatibility/generate.py tests/compatibility/RELEASE

All paths are relative to that folder, since some of the files record them.
"""

import copy
import gzip
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import loadstone_fsdp
import peft
import torch
import torch.distributed as dist
import transformers

import loadstone

TOKENS = torch.tensor([[3, 14, 15, 9, 2, 6]])
LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}


def facts(model):
    """The last token's logits, and a digest of every name and bit of the state dict."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        digest.update(name.encode() + whole.flatten().view(torch.uint8).numpy().tobytes())
    with torch.no_grad():
        logits = model.eval()(TOKENS).logits[0, -1]
    return {"logits": [round(each, 6) for each in logits.tolist()], "weights": digest.hexdigest()}


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2, eps=1e-4)


def step(model, optimizer):
    model.train()(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def trainer(model, output, rows):
    arguments = transformers.TrainingArguments(
        output,
        max_steps=3,
        save_steps=2,
        per_device_train_batch_size=rows,
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        disable_tqdm=True,
    )
    tokens = (TOKENS + torch.arange(6).unsqueeze(1)) % 16
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return loadstone_fsdp.Trainer(model, arguments, train_dataset=data)


def _randomised(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def _llama():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, mlp_bias=True, **sizes)
    return _randomised(transformers.LlamaForCausalLM(config))


def _stop_after_the_commit(model, folder):
    replace, committed = os.replace, []

    def stopping(source, target):
        if committed:
            raise KeyboardInterrupt
        replace(source, target)
        committed.extend([target] * (Path(target).name == "config.json"))

    with mock.patch.object(os, "replace", stopping):
        try:
            loadstone.save(model, folder)
        except KeyboardInterrupt:
            return
    raise AssertionError("The save was not stopped.")


def _folders():
    loadstone.save(model := _llama(), "dense")
    yield "dense", model
    loadstone.save(model := loadstone.load("./dense", quantize="int4"), "int4")
    yield "int4", model
    loadstone.convert("./dense", "sharded", quantize="int8", max_shard_bytes=6000)
    yield "sharded", loadstone.load("./dense", quantize="int8")
    shutil.copytree("int4", "half-saved")
    _stop_after_the_commit(model := _llama(), "half-saved")
    yield "half-saved", model


def _adapters():
    config = peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["norm"])
    loadstone.save(model := _randomised(loadstone.load("./dense", lora=config)), "adapter")
    yield "adapter", model
    model = _randomised(loadstone.load("./dense", lora=peft.LoraConfig(**LORA)))
    model.add_adapter("second", peft.LoraConfig(**LORA | {"r": 3, "init_lora_weights": False}))
    loadstone.save(model, "adapters")
    for name, folder in (("second", "adapters/second"), ("default", "adapters")):
        alone = copy.deepcopy(model)
        alone.set_adapter(name)
        yield folder, alone


def _pickles():
    qlora = loadstone.load("./dense", quantize="int4", lora=peft.LoraConfig(**LORA))
    models = {
        "dense": loadstone.load("./dense"),
        "int8": loadstone.load("./dense", quantize="int8"),
        "qlora": _randomised(qlora),
        "auto": loadstone.AutoModelForCausalLM.from_pretrained("./dense", load_in_4bit=True),
        "npu": loadstone.load(
            "./dense", device="npu", quantize=loadstone.Quantization("int4", skip="*.mlp.*")
        ),
    }
    Path("pickles").mkdir()
    for name, model in models.items():
        with gzip.GzipFile(path := f"pickles/{name}.pt.gz", "wb", mtime=0) as file:
            torch.save(model, file)
        yield path, model


def _training():
    model = loadstone.load("./dense", strategy="fsdp")
    step(model, optimizer := adamw(model))
    loadstone_fsdp.save_state(model, optimizer, "state", extra={"step": 1})
    yield "state", model
    step(model, optimizer)
    yield "state, a step later", model
    model = loadstone.load("./dense", strategy="fsdp", lora=peft.LoraConfig(**LORA))
    trainer(model, "trainer", rows=1).train()
    yield "trainer, at its end", model


def main(folder):
    os.environ |= {"LOADSTONE_DEVICE": "cpu", "LOADSTONE_NPU_SIMULATE": "1"}
    loadstone.init_distributed()
    first, expected = dist.get_rank() == 0, {}
    if first:
        folder.mkdir()
    dist.barrier()
    os.chdir(folder)
    torch.manual_seed(0)
    for things in (_folders, _adapters, _pickles) if first else ():
        expected |= {name: facts(model) for name, model in things()}
    dist.barrier()
    expected |= {name: facts(model) for name, model in _training()}
    if first:
        shutil.rmtree("trainer/checkpoint-3")
        for card in Path().rglob("README.md"):  # They hold only the template of peft.
            card.unlink()
        expected["versions"] = {each.__name__: each.__version__ for each in (transformers, peft)}
        lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in expected.items())
        Path("expected.json").write_text(f"{{\n{lines}\n}}\n")
        Path(".gitattributes").write_text("* -text\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
