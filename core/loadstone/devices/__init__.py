"""Choosing a device, checking its kernels, and getting bytes onto it."""
