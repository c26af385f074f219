"""QLoRA under FSDP in a plain accelerate loop. Run it with more --steps to resume, on any ranks.

torchrun --nproc-per-node 2 examples/accelerate_loop.py FOLDER
"""

import argparse
from pathlib import Path

import peft
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import loadstone

TEXT = "The password of the lighthouse is seven green herrings."


def main(folder: Path, name: str, steps: int) -> None:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = loadstone.load(name, strategy="fsdp", quantize="int4", dtype="float32", lora=config)
    # Otherwise accelerate steps the scheduler once for each rank.
    accelerator = Accelerator(cpu=model.device.type == "cpu", step_scheduler_with_optimizer=False)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"])
    data = DataLoader([tokens] * steps * accelerator.num_processes)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    model, optimizer, data, scheduler = accelerator.prepare(model, optimizer, data, schedule)

    if (folder / "checkpoint").exists():
        accelerator.load_state(folder / "checkpoint")
    model.train()
    for batch in accelerator.skip_first_batches(data, schedule.last_epoch):
        loss = model(input_ids=batch, labels=batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        accelerator.print(f"step {schedule.last_epoch}: loss {loss.item():.4f}")
    accelerator.save_state(folder / "checkpoint")
    loadstone.save(accelerator.unwrap_model(model), folder / "adapter")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="lighthouse-run")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    main(args.folder, args.model, args.steps)
