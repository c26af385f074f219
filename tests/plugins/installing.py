"""Installing a package for one test, by its build backend, without changing the environment."""

import importlib
import subprocess
import sys
import zipfile

_BUILD = """
import os, sys
from setuptools import build_meta

wheels, *folders = sys.argv[1:]
for folder in folders:
    os.chdir(folder)
    build_meta.build_wheel(wheels)
"""


def install(folders, site, monkeypatch):
    """Build a wheel of each folder, and unpack it in `site`, which goes on the import path."""
    command = [sys.executable, "-c", _BUILD, site / "wheels", *(f.absolute() for f in folders)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    for wheel in site.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    monkeypatch.syspath_prepend(site)
    importlib.invalidate_caches()


def forget(site):
    """Drop the modules that were imported from `site`."""
    for package in site.glob("*/__init__.py"):
        for name in [n for n in sys.modules if n.partition(".")[0] == package.parent.name]:
            del sys.modules[name]
