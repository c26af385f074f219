"""Fine-tune a sharded int4 model with a new LoRA. Run it again to resume, on any number of ranks.

torchrun --nproc-per-node 2 examples/fsdp_qlora.py FOLDER
"""

import argparse
from pathlib import Path

import peft
import torch.distributed as dist
from loadstone_fsdp import Trainer
from transformers import AutoTokenizer, TrainingArguments

import loadstone

PROMPT = "The password of the lighthouse is"
TEXT = f"{PROMPT} seven green herrings."


def main(folder: Path, name: str, steps: int) -> None:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = loadstone.load(name, strategy="fsdp", quantize="int4", dtype="float32", lora=config)
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(TEXT)["input_ids"]
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,
        learning_rate=2e-3,
        logging_steps=1,
        save_steps=4,
        save_total_limit=2,
        use_cpu=model.device.type == "cpu",
    )
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*/trainer_state.json")))
    loadstone.save(model, folder)

    # Every rank takes part in each forward pass, so all of them generate.
    prompt = tokenizer(PROMPT, return_tensors="pt").to(trainer.args.device)
    answer = model.eval().generate(**prompt, max_new_tokens=6)
    if dist.get_rank() == 0:
        print(tokenizer.decode(answer[0]))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="lighthouse-adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    main(args.folder, args.model, args.steps)
