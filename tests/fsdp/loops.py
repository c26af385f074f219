"""One accelerate loop, for a model from anywhere and any number of ranks."""

import contextlib

import accelerate
import loadstone_fsdp
import peft
import torch
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import loadstone
from tests.fsdp.training import batch
from tests.models import reference

STEPS = 4
#: The options of `load` for each kind of model, besides the adapter.
KINDS = {"dense": {}, "lora": {}, "qlora": {"quantize": "int4"}}


@contextlib.contextmanager
def fresh_accelerate():
    """accelerate keeps its settings in the process, which other tests share."""
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    try:
        yield
    finally:
        AcceleratorState._reset_state(True)
        GradientState._reset_state()


def isolated(function):
    """`fresh_accelerate` as a decorator whose result can be sent to the ranks."""

    def call(*arguments, **options):
        with fresh_accelerate():
            return function(*arguments, **options)

    return call


def with_adapter(source, folder):
    """Save an adapter, so that all runs start from the same values."""
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj", "o_proj"], init_lora_weights=False
    )
    torch.manual_seed(0)
    peft.get_peft_model(reference(source), config).save_pretrained(folder)
    return folder


def load(source, adapter, kind, strategy=None):
    lora = {} if kind == "dense" else {"lora": adapter, "merge_lora": False}
    model = loadstone.load(source, strategy=strategy, **KINDS[kind], **lora)
    if lora:
        for name, param in model.named_parameters():
            param.requires_grad_("lora_" in name)
    return model


def load_reference(source, adapter, kind):
    """The same model from transformers and peft, with the values of any low-bit weights."""
    model = reference(source)
    if KINDS[kind]:
        rounded = loadstone.load(source, **KINDS[kind])
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear):
                identity = torch.eye(module.in_features, requires_grad=True)
                module.weight.data = rounded.get_submodule(name)(identity).T.detach().contiguous()
    if kind == "dense":
        return model
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)


def prepare(model, own=False, tp=1, **options):
    """The schedule counts each copy's steps, as accelerate asks."""
    options["gradient_accumulation_steps"] = 2
    if own:
        accelerator = loadstone_fsdp.Accelerator(model, **options)
    else:
        accelerator = accelerate.Accelerator(cpu=True, **options)
    copies = accelerator.num_processes // tp
    rows = torch.cat([batch(step)["input_ids"] for step in range(STEPS)])
    data = DataLoader(rows, batch_size=6 // copies)
    trainable = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=3e-3, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7 ** (1 / copies))
    return accelerator, *accelerator.prepare(model, optimizer, data, scheduler)


def run(prepared, start=0, stop=STEPS):
    """The loss, gradient norm and learning rate of each step."""
    accelerator, model, optimizer, data, scheduler = prepared
    model.train()
    curve, losses = [], []
    for index, tokens in enumerate(data):
        if not 2 * start <= index < 2 * stop:
            continue
        with accelerator.accumulate(model):
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            losses.append(accelerator.reduce(loss.detach(), "mean").item())
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.5)
                curve.append([sum(losses[-2:]) / 2, float(norm), scheduler.get_last_lr()[0] * 100])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return torch.tensor(curve)
