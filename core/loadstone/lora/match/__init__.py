"""Matching an adapter's tensors and config to the modules of a model."""
