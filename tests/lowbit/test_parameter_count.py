import copy
import pickle

import peft
import pytest

import loadstone
from tests.models import reference, saved


@pytest.mark.parametrize("family", ["mixtral", "gpt2", "t5"])
@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_low_bit_model_has_the_dense_models_count(tmp_path, family, scheme):
    dense, model = reference(saved(tmp_path, family)), loadstone.load(tmp_path, quantize=scheme)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each.num_parameters() == dense.num_parameters()
        assert each.base_model.num_parameters() == dense.base_model.num_parameters()
        assert each.num_parameters(exclude_embeddings=True) == dense.num_parameters(False, True)


def test_the_count_follows_later_changes(llama):
    models = reference(llama), loadstone.load(llama, quantize="int4")
    counts = []
    for model in models:
        model.resize_token_embeddings(200)
        wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
        counts.append((wrapped.num_parameters(), wrapped.num_parameters(only_trainable=True)))
    assert counts[0] == counts[1]
