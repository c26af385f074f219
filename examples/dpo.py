"""Teach an int4 model a preference with TRL's DPO and a new LoRA. Run it again to resume.

python examples/dpo.py FOLDER
torchrun --nproc-per-node 2 examples/dpo.py FOLDER --strategy fsdp
"""

import argparse
from pathlib import Path

import peft
import torch.distributed as dist
from datasets import Dataset
from loadstone_fsdp import DPOTrainer
from trl import DPOConfig

import loadstone

SAMPLE = {"prompt": "The best pet is a", "chosen": " herring.", "rejected": " dog."}


def main(folder: Path, name: str, strategy: str | None, steps: int) -> None:
    model = loadstone.load(name, strategy=strategy, quantize="int4", dtype="float32")
    arguments = DPOConfig(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=5e-4,
        logging_steps=1,
        save_steps=4,
        use_cpu=model.device.type == "cpu",
        bf16=False,
    )
    trainer = DPOTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_list([SAMPLE] * 64),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"),
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*/trainer_state.json")))
    trainer.save_model()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="dpo-adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--strategy", choices=["ddp", "fsdp", "tp"])
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    main(args.folder, args.model, args.strategy, args.steps)
    if dist.is_initialized():
        dist.destroy_process_group()
