import re

import pytest

from tests.conformance import wrong
from tests.conformance.nested import run_pytest

FAULTS = {name: suite.fails for name, suite in vars(wrong).items() if hasattr(suite, "fails")}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    tests = [f"{wrong.__file__}::{name}::{test}" for name, (test, _) in FAULTS.items()]
    collected = ["--noconftest", "-o", f"python_classes={' '.join(FAULTS)}"]
    return run_pytest(tmp_path_factory.mktemp("wrong"), *collected, *tests)


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_plugin_fails_its_suite_for_its_own_fault(outcomes, name):
    test, message = FAULTS[name]
    assert f"{name}::{test}" in outcomes.failed
    assert re.search(f"(?m)^E .*{message}", outcomes.failed[f"{name}::{test}"])
