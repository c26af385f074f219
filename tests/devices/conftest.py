import os

import pytest

from loadstone import LoadRequest, PluginManager


@pytest.fixture(scope="module")
def device():
    """The accelerator that the tests for real hardware run on."""
    asked = os.environ.get("LOADSTONE_TEST_DEVICE", "auto")
    if asked == "auto" and PluginManager().select_device(LoadRequest("-")).name == "cpu":
        pytest.skip("no accelerator: `loadstone plugins` says why")
    return asked


@pytest.fixture(scope="module")
def backend(device):
    return PluginManager().select_device(LoadRequest("-", device=device))
