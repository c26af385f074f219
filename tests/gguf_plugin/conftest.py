import pytest
from gguf import GGMLQuantizationType as Type

from tests.gguf_plugin.writing import by_transformers, original, write


@pytest.fixture(scope="session")
def tiny_llama():
    return original()


@pytest.fixture(scope="session")
def gguf_files(tmp_path_factory, tiny_llama):
    """By type, a file of the tiny Llama and the model that transformers reads from it."""
    root = tmp_path_factory.mktemp("gguf")
    paths = {k.name: write(root / f"{k.name}.gguf", tiny_llama, k) for k in (Type.Q4_0, Type.Q8_0)}
    return {name: (path, by_transformers(path)) for name, path in paths.items()}
