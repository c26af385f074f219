"""The CPU backend."""

from loadstone import Backend, hookimpl


@hookimpl
def select_device(device: str) -> Backend | None:
    if device not in ("auto", "cpu", "cpu:0"):
        return None
    import torch

    from loadstone.builtin.cpu import kernels, pages

    return Backend("cpu", torch.device("cpu"), pack=kernels.pack, allocate=pages.allocate)
