"""The imports that rank workers inherit."""

import cloudpickle  # noqa: F401
import peft  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
import transformers

import loadstone.api
import loadstone.saving.api  # noqa: F401
import tests.models  # noqa: F401

transformers.logging.disable_progress_bar()
