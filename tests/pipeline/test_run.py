"""The pipeline with a destination other than the public functions give it."""

import itertools

import pytest
import torch

import loadstone
from loadstone.pipeline.from_checkpoint import from_checkpoint
from loadstone.pipeline.run import run
from loadstone.pipeline.to_model import ToModel
from tests.models import assert_identical


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"quantize": "int4"}], ids=str)
def test_a_model_is_filled_a_block_at_a_time_and_each_block_runs_at_once(llama, options):
    inputs, outputs = torch.randn(1, 3, 64), {}

    class InBlocks(ToModel):
        def fill(self, jobs, downloads):
            model = self._inputs.model
            for path, block in itertools.groupby(jobs, lambda job: job.param.name.split(".")[:3]):
                module = model.get_submodule(".".join(path)) if "layers" in path else None
                assert module is None or all(p.is_meta for p in module.parameters())
                super().fill(list(block), downloads)
                if module is not None:
                    outputs[int(path[2])] = module.mlp(inputs)

    model = run(loadstone.LoadRequest(llama, **options), from_checkpoint, InBlocks).model
    at_once = loadstone.load(llama, **options)
    assert_identical(model, at_once)
    assert sorted(outputs) == [0, 1]
    with torch.no_grad():
        for index, output in outputs.items():
            assert torch.equal(output, at_once.model.layers[index].mlp(inputs))
