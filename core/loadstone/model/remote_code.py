"""Classes that a checkpoint ships as code. Nothing here runs without ``trust_remote_code=True``.

The modules are imported as Python would import them. transformers first scans them for imports
and demands every package named, even one such as ``flash_attn`` that is only used if present.
"""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils.hub import HF_MODULES_CACHE

from loadstone.base.errors import CheckpointError
from loadstone.base.forks import Lock
from loadstone.files.folder import Folder

PACKAGE_PREFIX = "loadstone_remote_"

_REFERENCE = re.compile(r"(?:(?P<repo>[\w./-]+)--)?(?P<module>\w[\w-]*(?:\.\w+)*)\.(?P<name>\w+)")
_LOCK = Lock()


class RemoteCode:
    """The classes in a config's ``auto_map``.

    Args:
        folder_of: a function that opens another repository, or the config's own if given None.
    """

    def __init__(self, auto_map: object, folder_of: Callable[[str | None], Folder]):
        entries = auto_map.items() if isinstance(auto_map, Mapping) else ()
        self._references: dict[str, re.Match[str]] = {}
        for auto, reference in entries:
            if auto == "AutoConfig" or auto.startswith("AutoModel"):
                match = _REFERENCE.fullmatch(reference) if isinstance(reference, str) else None
                if match is None:
                    raise CheckpointError(f"auto_map gives {reference!r}, which names no class.")
                self._references[auto] = match
        self._folder_of = folder_of

    def __contains__(self, auto: str) -> bool:
        return auto in self._references

    def tasks(self, architectures: Iterable[str] = ()) -> list[str]:
        """The Auto classes that have a model here: those of the named classes, or else all."""
        models = {a: match["name"] for a, match in self._references.items() if a != "AutoConfig"}
        return [a for a, name in models.items() if name in architectures] or list(models)

    def load(self, auto: str) -> type[Any]:
        reference = self._references[auto]
        folder = self._folder_of(reference["repo"])
        # A repository's classes share one package, so that the model knows its config's class.
        modules = [m["module"] for m in self._references.values() if m["repo"] == reference["repo"]]
        cls: type[Any] = _import_from(folder, modules, reference["module"], reference["name"])
        if hasattr(cls, "register_for_auto_class"):
            cls.register_for_auto_class(auto)  # save_pretrained then saves the code too.
        return cls if auto == "AutoConfig" else add_generation_mixin_to_remote_model(cls)


def custom_generate(folder: Folder) -> Callable[..., Any] | None:
    """The function that a checkpoint ships to replace ``generate``, if it has one."""
    module = "custom_generate.generate"
    if _read_file(folder, "custom_generate/generate.py") is None:
        return None
    function: Callable[..., Any] = _import_from(folder, [module], module, "generate")
    return function


def _import_from(folder: Folder, modules: Iterable[str], module: str, name: str) -> Any:
    """Install `modules` as one package, and import `name` from one of them."""
    with _LOCK:
        package = _install_package(_collect_sources(folder, modules))
        try:
            return getattr(importlib.import_module(f"{package}.{module}"), name)
        except ModuleNotFoundError as error:
            needed = (error.name or "").removeprefix(f"{package}.")
            raise CheckpointError(
                f"The code of {folder.name} needs the module {needed!r}, which is not there."
            ) from error
        except Exception as error:
            raise CheckpointError(
                f"The code of {folder.name} failed while {module}.{name} was imported: "
                f"{type(error).__name__}: {error}"
            ) from error


def _collect_sources(folder: Folder, modules: Iterable[str]) -> dict[str, bytes]:
    """The files of some modules, and of all that they import from the same folder."""
    sources: dict[str, bytes] = {}
    pending, seen = [tuple(module.split(".")) for module in modules], set()
    while pending:
        parts = pending.pop()
        if not parts or parts in seen:
            continue
        seen.add(parts)
        pending.append(parts[:-1])
        for name in ("/".join(parts) + ".py", "/".join(parts) + "/__init__.py"):
            if (source := _read_file(folder, name)) is not None:
                sources[name] = source
                pending += _relative_imports(source, PurePosixPath(name).parent.parts)
    return sources


def _read_file(folder: Folder, name: str) -> bytes | None:
    first, slash, _ = name.partition("/")
    if first + slash not in folder.names():
        return None
    try:
        file = folder.file(name)
        return file.read(0, file.size)
    except CheckpointError:
        if not slash:
            raise
        return None  # Subfolders are not listed, so the only way to know is to try.


def _relative_imports(source: bytes, package: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Importing it reports this.
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(package) + 1:
            base = package[: len(package) + 1 - node.level]
            base += tuple(node.module.split(".")) if node.module else ()
            yield base
            yield from ((*base, alias.name) for alias in node.names if alias.name != "*")


def _install_package(sources: Mapping[str, bytes]) -> str:
    """Put the files where tracebacks and ``save_pretrained`` find them, as a package."""
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()
    package = f"{PACKAGE_PREFIX}{digest[:20]}"
    if package not in sys.modules:
        directory = Path(HF_MODULES_CACHE, package)
        try:
            for name, source in sources.items():
                _write_atomically(directory / name, source)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write remote code to {directory}: {error.strerror}. Set HF_MODULES_CACHE."
            ) from error
        spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(directory)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return package


def _write_atomically(path: Path, source: bytes) -> None:
    """Replace the file in one step, since other ranks may be importing it."""
    if not (path.is_file() and path.read_bytes() == source):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            Path(scratch, "source").write_bytes(source)
            Path(scratch, "source").replace(path)
