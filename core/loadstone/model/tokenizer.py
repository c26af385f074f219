"""The tokenizer that goes with a source, wherever its files are."""

import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from loadstone.base.errors import CheckpointError, without_secrets
from loadstone.base.request import LoadRequest
from loadstone.files.memory import read_bytes
from loadstone.plugins.manager import PluginManager
from loadstone.sources.companions import companions_at
from loadstone.sources.sidefiles import SideFiles
from loadstone.sources.tokenizers import is_preprocessor, is_tokenizer


def load_tokenizer(request: LoadRequest, plugins: PluginManager, model: Any) -> Any:
    found, source = companions_at(request, plugins), without_secrets(request.source)
    return tokenizer_from(found, source, model, request.trust_remote_code)


def tokenizer_from(found: SideFiles, source: str, model: Any, trust_remote_code: bool) -> Any:
    if reasons := [why for name, why in found.absent.items() if is_tokenizer(name)]:
        raise CheckpointError(reasons[0])
    if not any(map(is_tokenizer, found.files)):
        raise CheckpointError(f"{source} has no tokenizer files, which text needs.")
    with tempfile.TemporaryDirectory() as scratch:
        for name, file in found.files.items():
            if is_preprocessor(name) or name.endswith(".py"):
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(read_bytes(file))
        try:
            return AutoTokenizer.from_pretrained(
                scratch,
                config=getattr(model, "config", None),
                trust_remote_code=trust_remote_code,
            )
        except Exception as error:
            raise CheckpointError(f"Cannot read the tokenizer of {source}: {error}") from error
