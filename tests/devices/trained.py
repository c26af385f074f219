"""One rank of a stock Trainer, which trains a new LoRA on an int4 model under DDP."""

import sys

import peft
import torch
import torch.distributed as dist
import transformers

import loadstone

if __name__ == "__main__":
    source, output, device = sys.argv[1:]
    arguments = transformers.TrainingArguments(
        output,
        max_steps=4,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        use_cpu=device == "cpu",
        save_strategy="no",
        report_to="none",
    )
    lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = loadstone.load(source, device=device, quantize="int4", lora=lora)
    assert model.device.type == arguments.device.type
    assert (model.device.index or 0) == (arguments.device.index or 0)
    tokens = torch.randint(3, 128, (32, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()

    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert "intel_extension_for_pytorch" not in sys.modules
    learnt = torch.cat([p.detach().flatten() for n, p in model.named_parameters() if "lora_B" in n])
    first = learnt.clone()
    dist.broadcast(first, 0)
    assert learnt.any() and torch.equal(learnt, first)
    dist.destroy_process_group()
