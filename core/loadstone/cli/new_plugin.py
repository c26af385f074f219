"""``loadstone new-plugin``"""

import enum
import importlib.util
import keyword
import re
import shutil
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

import loadstone
from loadstone.base.errors import OptionError
from loadstone.plugins.installed import installed_plugins

_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_MAX_LENGTH = 40
# Loadstone's own plugins, installed or not, and what they and torch answer to.
_RESERVED = {
    "one of Loadstone's plugins": "cuda fsdp gguf npu tp xpu",
    "a device": "ascend auto hpu mps mtia xla",
    "a quantizer": "int4 int8 sym_int4 sym_int8",
    "a strategy": "ddp hsdp",
}


class Kind(enum.StrEnum):
    layout = enum.auto()
    source = enum.auto()
    backend = enum.auto()
    strategy = enum.auto()
    quantizer = enum.auto()


def new_plugin(
    name: Annotated[str, typer.Argument(help="Such as acme.", show_default=False)],
    kind: Annotated[Kind, typer.Option(help="What the plugin adds.")] = Kind.layout,
) -> None:
    """Write ./loadstone-NAME: a working plugin with its tests, for you to change."""
    _check_form(name)
    package = f"loadstone-{name.replace('_', '-')}"
    if Path(package).exists() or Path(package).is_symlink():
        raise OptionError(f"./{package} exists already. Remove it, or choose another name.")
    if owner := _owner(name, package, kind):
        raise OptionError(f"The name {name!r} belongs to {owner}. Choose another.")
    _write(Path(package), _files(name, package, kind))
    print(
        f"Wrote ./{package}. Its {kind} is in loadstone_{name}/. In this environment, run:\n\n"
        f'  cd {package}\n  pip install -e ".[test]"\n  pytest'
    )


def _check_form(name: str) -> None:
    if keyword.iskeyword(name):
        raise OptionError(f"The name {name!r} is a Python keyword. Choose another.")
    if len(name) > _MAX_LENGTH:
        raise OptionError(f"The name has {len(name)} characters, and the limit is {_MAX_LENGTH}.")
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    short = re.sub(r"^(loadstone(_|$))+", "", plain)
    hint = f" Did you mean {short!r}?" if _NAME.fullmatch(short) and name.isascii() else ""
    if short != plain:
        raise OptionError(f"Leave 'loadstone' out of the name: the package gets that prefix.{hint}")
    if not _NAME.fullmatch(name):
        raise OptionError(
            f"The name {name!r} cannot name a package. Use lower-case ASCII letters, digits and "
            f"single underscores, starting with a letter.{hint}"
        )


def _owner(name: str, package: str, kind: Kind) -> str | None:
    """What has this name already, and would clash with the new plugin."""
    for found in installed_plugins():
        if found.entry.name == name:
            return f"an installed plugin, from {found.package}"
    for owner, names in _RESERVED.items():
        if name in names.split():
            return owner
    if any(metadata.distributions(name=package)):
        return f"the installed package {package}"
    if importlib.util.find_spec(f"loadstone_{name}"):
        return f"the importable module loadstone_{name}"
    if kind is Kind.source:
        import fsspec

        if name in fsspec.available_protocols():
            return f"the URLs {name}://, which Loadstone opens through fsspec"
    return None


def _files(name: str, package: str, kind: Kind) -> dict[str, str]:
    major, minor = map(int, loadstone.__version__.split(".")[:2])
    values = {
        "name": name,
        "Name": name.title().replace("_", ""),
        "package": package,
        "kind": kind.value,
        "core": f"loadstone>={major}.{minor},<{f'{major + 1}' if major else f'0.{minor + 1}'}",
    }
    homes = {
        "README.md": "README.md",
        "pyproject.toml": "pyproject.toml",
        "gitignore": ".gitignore",
        "test.py": f"tests/test_{name}.py",
    }
    files = {f"loadstone_{name}/py.typed": ""}
    for group in ("shared", kind.value):
        for template in (resources.files("loadstone.cli") / "templates" / group).iterdir():
            stem = template.name.removesuffix(".template")
            if stem != template.name:
                text = Template(template.read_text("utf-8")).substitute(values)
                path = homes.get(stem, f"loadstone_{name}/{stem}")
                files[path] = files.get(path, "") + text  # A kind adds to the shared README.
    return files


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir()
    except OSError as error:
        raise OptionError(f"Cannot make ./{folder}: {error.strerror}.") from error
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise OptionError(f"Cannot write ./{folder}: {error.strerror}.") from error
