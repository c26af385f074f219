"""Saving an adapter leaves the old one or the new, whenever it stops."""

import errno
import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch

import loadstone
from loadstone import CheckpointError, ResourceError
from tests.models import outputs, randomised, reference
from tests.saving.editions import contents, hidden_in, load
from tests.saving.steps import at_each_step


def trained(base, alpha, name="default"):
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj"])
    model = peft.get_peft_model(load(base), config, name).eval()
    randomised(model.base_model.model.model.layers[0].self_attn.q_proj.lora_B, seed=alpha)
    return model


def which(model, editions):
    found = outputs(model)
    (index,) = (i for i, each in enumerate(editions) if torch.allclose(found, each, atol=1e-6))
    return index


@pytest.mark.parametrize("name", ["default", "named"])
def test_the_folder_holds_the_old_or_the_new_at_every_step(llama, tmp_path, name):
    old, new, out = trained(llama, 8, name), trained(llama, 32, name), tmp_path / "out"
    editions, copies = [outputs(old), outputs(new)], []
    loadstone.save(old, out)

    def copy(kind):
        if kind in ("replace", "write"):  # What a kill at this moment would leave.
            copies.append(Path(shutil.copytree(out, tmp_path / str(len(copies)))))

    with at_each_step(copy):
        loadstone.save(new, out)
    found = []
    for each in copies:
        found.append(which(load(each), editions))
        with suppress(KeyError, TypeError, ValueError):  # peft may refuse, but not mix the two.
            home = each / name.removeprefix("default")
            which(peft.PeftModel.from_pretrained(reference(llama), home), editions)
        loadstone.save(new, each)
        assert not hidden_in(each) | hidden_in(each / name)
        assert which(load(each), editions) == 1
    assert [index for index, _ in itertools.groupby(found)] == [0, 1]


def test_a_full_disk_changes_no_adapter(llama, tmp_path):
    model, out = trained(llama, 8), tmp_path / "out"
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"]))
    loadstone.save(model, out)
    before, refusals = contents(out), 0
    randomised(model)
    for limit in itertools.count():
        steps = itertools.count()

        def fill(kind, steps=steps, limit=limit):
            if kind == "write" and next(steps) >= limit:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with at_each_step(fill):
                loadstone.save(model, out)
            break
        except ResourceError:
            refusals += 1
            assert contents(out) == before
    assert refusals > 2


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on file size")
def test_a_disk_that_fills_under_peft_is_a_resource_error(llama, tmp_path):
    import resource

    model, out = trained(llama, 8), tmp_path / "out"
    loadstone.save(model, out)
    (out / "README.md").unlink()
    model.add_adapter("large", peft.LoraConfig(r=64, target_modules="all-linear"))
    before, limits = contents(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(ResourceError, match="File too large. What it held is unchanged"):
            loadstone.save(model, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(out) == before


def test_damage_is_refused_and_pefts_own_save_over_it_is_not(llama, tmp_path):
    old, new, out = trained(llama, 8), trained(llama, 32), tmp_path / "out"
    loadstone.save(new, out)
    torch.save({"lm_head.weight": torch.zeros(128, 64)}, out / "non_lora_trainables.bin")
    loadstone.save(old, out)
    assert which(load(out), [outputs(old)]) == 0
    file = out / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    with pytest.raises(CheckpointError, match="adapter_model.safetensors is damaged"):
        load(out)
    new.save_pretrained(out)
    assert which(load(out), [outputs(old), outputs(new)]) == 1
