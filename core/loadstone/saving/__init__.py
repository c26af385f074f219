"""Writing a Hugging Face folder from lazy tensors, for both `save` and `convert`."""
