"""Further imports for rank workers to inherit, which would take each of them seconds."""

import loadstone_fsdp.strategy
import loadstone_fsdp.trainer  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers

import tests.fsdp.trl_runs  # noqa: F401
from tests.models import FAMILIES

for name, _ in FAMILIES.values():
    getattr(transformers, name)
