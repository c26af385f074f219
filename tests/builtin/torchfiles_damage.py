"""Damage for the parsers of torch files, and the one rule that they must keep under it."""

import contextlib
import zipfile
from random import Random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import loadstone
from loadstone import CheckpointError, PluginManager

seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
PLUGINS = PluginManager()


def opened(source):
    return loadstone.open_checkpoint(source, plugins=PLUGINS)


def damage(data, random):
    """`data` after a few flips, cuts and splices."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, other = (random.randrange(len(data) + 1) for _ in range(2))
        length = random.randrange(1, 24)
        match random.choice(["flip", "flip", "flip", "byte", "full", "cut", "drop", "splice"]):
            case "flip":
                data[at : at + 1] = [b ^ 1 << random.randrange(8) for b in data[at : at + 1]]
            case "byte":
                data[at : at + 1] = random.randbytes(1)
            case "full":
                data[at : at + 4] = b"\xff" * 4
            case "cut":
                del data[at:]
            case "drop":
                del data[at : at + length]
            case "splice":
                data[at : at + random.choice([0, length])] = data[other : other + length]
    return bytes(data)


randoms = st.integers(0, 2**32).map(Random)


def assert_loads_or_is_refused(source):
    with contextlib.suppress(CheckpointError):
        for tensor in opened(source).values():
            # A stride of zero is legal, and can describe more than memory holds.
            if tensor.nbytes < 1 << 20:
                assert tensor.read().shape == tensor.shape


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(path, contents, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in contents.items():
            archive.writestr(f"archive/{name}", data)
    return path
