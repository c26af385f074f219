"""The `Backend` record, checks of its kernels, and uploads to an accelerator."""
