"""Shards beside an index that was written for others."""

import json
import shutil

import pytest

import loadstone
from tests.models import assert_identical, reference, saved

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "now", shard_size="200KB")


def test_an_index_of_other_files_is_passed_over(folder, tmp_path):
    expected = reference(folder)
    before = saved(tmp_path / "before", shard_size="100KB", seed=1)
    shutil.copy(before / INDEX, folder)
    assert_identical(loadstone.load(folder), expected)

    shutil.copy(min(before.glob("*.safetensors")), folder)
    with pytest.raises(loadstone.CheckpointError, match="lacks .* a whole set from another save"):
        loadstone.load(folder)


def test_an_index_of_another_sharding_into_as_many_files_is_passed_over(folder):
    expected, index = reference(folder), json.loads((folder / INDEX).read_text())
    places = index["weight_map"]
    index["weight_map"] = dict(zip(places, reversed(places.values()), strict=True))
    assert index["weight_map"] != places
    (folder / INDEX).write_text(json.dumps(index))
    assert_identical(loadstone.load(folder), expected)
