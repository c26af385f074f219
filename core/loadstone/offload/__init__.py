"""Weights that stay on the disk, or in the CPU's memory, until the model computes with them."""
