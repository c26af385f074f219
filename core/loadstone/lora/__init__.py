"""peft adapters. A load opens each one (`open`), matches it to the model (`match`), and decides in
`plan` whether to `merge` it or to attach it (`attaching`). `save` completes what peft saves."""
