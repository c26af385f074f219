"""Short runs of TRL's trainers on a tiny model, with the same samples at any number of ranks."""

import os
import zlib

import datasets
import loadstone_fsdp.trl_trainers
import peft
import tokenizers
import torch
import transformers
import trl

import loadstone
from tests.models import reference

ROWS, STEPS = 8, 4
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
datasets.disable_progress_bars()


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(128)}, "w3")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def draw(seed):
    """Three to six tokens, so that ranks have different numbers of them."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(30, 100, (3 + seed % 4,), generator=generator).tolist()


def text(seed):
    return "".join(f" w{token}" for token in draw(seed))


def dataset(kind):
    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[kind]
    return datasets.Dataset.from_list(
        [
            {name: text(row + 101 * at) for at, name in enumerate(["prompt", *columns])}
            for row in range(ROWS * STEPS)
        ]
    )


def fixed_rollout(prompts, trainer):
    """Completions that depend only on the prompt and their place in its group of two."""
    seeds = [zlib.crc32(prompt.encode()) + row % 2 for row, prompt in enumerate(prompts)]
    ids = trainer.processing_class(prompts)["input_ids"]
    return {"prompt_ids": ids, "completion_ids": list(map(draw, seeds)), "logprobs": None}


def reward(completion_ids, **_):
    return [sum(ids) / 100 for ids in completion_ids]


def lora(**options):
    options = {"target_modules": "all-linear", "lora_alpha": 16} | options
    return peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options)


def saved_adapter(source, folder):
    """An adapter that is not zero, for which TRL adds a second one named "ref"."""
    torch.manual_seed(0)
    model = peft.get_peft_model(reference(source), lora())
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    model.save_pretrained(folder)
    return folder


def build(kind, model, folder, copies=1, module=loadstone_fsdp, given=(), **options):
    """SGD, unlike Adam, would show a gradient that is wrong by a factor."""
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": ROWS // 2 // copies,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    given = {"train_dataset": dataset(kind), "processing_class": tokenizer()} | dict(given)
    if kind == "GRPO":
        settings |= {"num_generations": 2, "beta": 0.5, "max_completion_length": 6}
        given = {"reward_funcs": reward, "rollout_func": fixed_rollout} | given
    args = getattr(trl, f"{kind}Config")(str(folder), **settings | options)
    trainer = getattr(module, f"{kind}Trainer")(model, args=args, **given)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def curve(trainer, **options):
    """Each step's loss and gradient norm."""
    trainer.train(**options)
    logs = (log for log in trainer.state.log_history if "loss" in log)
    return torch.tensor([[log["loss"], log["grad_norm"]] for log in logs])


def run(kind, source, folder, adapter, strategy=None, quantize=None, resume=None, **options):
    """`adapter` is "full", "peft_config", or a saved adapter to pass as ``lora=``."""
    saved = adapter not in ("full", "peft_config")
    attached = loadstone.Lora(adapter, trainable=True) if saved else None
    model = loadstone.load(source, strategy=strategy, quantize=quantize, lora=attached)

    copies = int(os.environ.get("WORLD_SIZE", 1)) // (2 if "tp" in str(strategy) else 1)
    given = {"peft_config": lora()} if adapter == "peft_config" else {}
    given |= options.pop("given", {})
    trainer = build(kind, model, folder, copies, given=given, **options)
    return curve(trainer, resume_from_checkpoint=resume)


def run_stock(kind, source, folder, adapter, **options):
    """The same script with ``from_pretrained`` and TRL's own class."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    if adapter not in ("full", "peft_config"):
        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    given = {"peft_config": lora()} if adapter == "peft_config" else {}
    given |= options.pop("given", {})
    return curve(build(kind, model, folder, module=trl, given=given, **options))
