"""The weights in one file written by ``torch.save``."""

from loadstone import File, LazyTensor
from loadstone.builtin.torchfiles.containers import open_container
from loadstone.builtin.torchfiles.nesting import find_weights
from loadstone.builtin.torchfiles.tensors import Rebuilder, is_tensor


def read(file: File) -> dict[str, LazyTensor]:
    container = open_container(file)
    weights = find_weights(container.root, is_tensor, file.name)
    return {name: Rebuilder(container, name).rebuild(value) for name, value in weights.items()}
