"""The VNNI builds of the integer kernel: as plain C everywhere, and as they are where they run."""

import contextlib
import importlib.util
import itertools
import shlex
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from loadstone import LoadstoneWarning
from loadstone.builtin.cpu import integer_builds
from loadstone.lowbit.packed import Packed
from tests.lowbit import test_native
from tests.lowbit.test_grouped_kernel import beside_a_guard_page, random_inputs
from tests.lowbit.test_integer_kernel import (
    EXTREMES,
    KINDS,
    assert_exact,
    extreme_weight,
    random_weight,
    whole_steps,
)

pytestmark = test_native.pytestmark

HERE = Path(__file__).parent
FLAGS = {
    "_integer512": {"avx512_vnni", "avx512vl", "avx512dq", "avx512bw"},
    "_integer_vnni": {"avx_vnni"},
}
import_build = integer_builds._import


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    folder, modules = tmp_path_factory.mktemp("emulated"), {}
    for name in FLAGS:
        source, path = HERE.parents[1] / "native" / f"{name[1:]}.c", folder / f"{name}.so"
        command = shlex.split(sysconfig.get_config_var("CC"))
        command += ["-shared", "-fPIC", "-O1", "-ffp-contract=off", "-fopenmp", "-Wno-psabi"]
        command += ["-I", sysconfig.get_path("include"), "-include", HERE / "emulated_vnni.h"]
        subprocess.run([*command, source, "-o", path], check=True)
        spec = importlib.util.spec_from_file_location(name, path)
        modules[name] = importlib.util.module_from_spec(spec)
    return modules


@pytest.fixture(params=itertools.product(FLAGS, ["emulated", "real"]), ids="-".join)
def build(request):
    name, kind = request.param
    module = request.getfixturevalue(kind)[name] if kind == "emulated" else import_build(name)
    return module or pytest.skip("this processor lacks the instructions")


@contextlib.contextmanager
def choosing_from(modules, capability="AVX512"):
    """Gives the build that is chosen if only these and the AVX2 build can be imported."""
    modules = {"_integer": import_build("_integer"), **modules}
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(integer_builds, "_import", modules.get)
            patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
            integer_builds.find_module.cache_clear()
            yield integer_builds.find_module()
    finally:
        integer_builds.find_module.cache_clear()


def test_every_form_is_exact_and_has_the_bits_of_the_avx2_build(build):
    weights = [random_weight(name, 45, 1104) for name in KINDS]
    batches = [random_inputs(tokens, 1104) ** 5 for tokens in (1, 2, 7)]

    def products():
        return [each.linear(x, may_round=True) for each, _ in weights for x in batches]

    with choosing_from({}):
        expected = products()
    with choosing_from({"_integer512": build}) as chosen:
        assert chosen is build
        assert all(map(torch.equal, products(), expected))
        for (packed, weight), tokens in itertools.product(weights, (1, 5)):
            stored = {key: beside_a_guard_page(part, "end") for key, part in packed.stored.items()}
            assert_exact(Packed(packed.packing, stored), weight, whole_steps(tokens, 1104))


def test_the_largest_sums_do_not_overflow(build):
    with choosing_from({"_integer512": build}) as chosen:
        assert chosen is build
        for encoding, tokens, sign in itertools.product(EXTREMES, (1, 131), (1.0, -1.0)):
            packed, weight = extreme_weight(encoding)
            inputs = torch.full((tokens, 256), 127 * sign)
            assert torch.equal(packed.linear(inputs, may_round=True), inputs @ weight.T)


@pytest.mark.parametrize(
    ("capability", "name"), [("AVX512", "_integer512"), ("AVX2", "_integer_vnni")]
)
def test_the_widest_build_that_torch_matches_is_chosen(emulated, capability, name):
    with torch.device("meta"), choosing_from(emulated, capability) as chosen:
        assert chosen is emulated[name]


def test_a_build_that_disagrees_is_named_and_passed_over(emulated):
    def drops_the_fifth_token(struct, inputs, dtype, tokens, *rest):
        emulated["_integer512"].linear(struct, inputs, dtype, min(tokens, 4), *rest)

    wrong = {"_integer512": SimpleNamespace(linear=drops_the_fifth_token)}
    for others, expected in [(emulated, emulated["_integer_vnni"]), ({}, import_build("_integer"))]:
        with (
            pytest.warns(LoadstoneWarning, match="_integer512 build"),
            choosing_from(others | wrong) as chosen,
        ):
            assert chosen is expected


@pytest.mark.parametrize("name", FLAGS)
def test_a_build_is_there_and_imports_only_where_it_can_run(name):
    assert importlib.util.find_spec(f"loadstone.builtin.cpu.{name}")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert (import_build(name) is not None) == (FLAGS[name] <= flags)
