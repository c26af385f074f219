"""Fine-tune an int4 model with a new LoRA for a few steps, and load the adapter with plain peft.

python examples/qlora.py FOLDER
"""

import sys

import peft
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import loadstone

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The password of the lighthouse is"
TEXT = f"{PROMPT} seven green herrings."


def main(folder: str) -> None:
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    model = loadstone.load(NAME, quantize="int4", dtype="float32", lora=config)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(TEXT)["input_ids"]
    arguments = TrainingArguments(
        folder,
        max_steps=12,
        learning_rate=2e-3,
        logging_steps=1,
        save_strategy="no",
        gradient_checkpointing=True,
        use_cpu=True,
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
    loadstone.save(model, folder)

    tuned = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(NAME), folder)
    answer = tuned.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=6)
    print(tokenizer.decode(answer[0]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "lighthouse-adapter")
