"""The native code. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

# The quantizer must round exactly as torch does, whatever CFLAGS asks for.
FLAGS = ["-O3", "-fno-fast-math", "-ffp-contract=off"]


def extension(name: str, source: str, *flags: str) -> Extension:
    return Extension(
        name,
        [f"native/{source}"],
        depends=sorted(path.as_posix() for path in Path("native").glob("*.[ch]")),
        extra_compile_args=[*FLAGS, *flags],
        extra_link_args=[*flags],
        py_limited_api=True,
        optional=True,  # Where it does not compile, torch does its work.
    )


setup(
    ext_modules=[
        extension("loadstone.lowbit._symmetric", "symmetric.c"),
        extension("loadstone.builtin.cpu._dense", "dense.c", "-fopenmp"),
        extension("loadstone.builtin.cpu._matmul", "matmul.c", "-fopenmp"),
        extension("loadstone.builtin.cpu._matmul512", "matmul512.c", "-fopenmp"),
        extension("loadstone.builtin.cpu._integer", "integer.c", "-fopenmp"),
        extension("loadstone.builtin.cpu._integer_vnni", "integer_vnni.c", "-fopenmp"),
        extension("loadstone.builtin.cpu._integer512", "integer512.c", "-fopenmp"),
        extension("loadstone.builtin.cpu._grouped", "grouped.c", "-fopenmp"),
        extension("loadstone.builtin.cpu._grouped512", "grouped512.c", "-fopenmp"),
    ]
)
