"""peft adapters: merged by a lazy step, or attached by a change to the model."""
