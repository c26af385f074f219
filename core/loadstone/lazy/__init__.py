"""Lazy tensors: a shape, a dtype and a way to read any region."""
