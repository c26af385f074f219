"""Split models against transformers in one process, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from loadstone_tp import TensorParallel

import loadstone
from tests.models import TOKENS, assert_identical, inputs_for, reference, saved
from tests.tp.checks import assert_same_pass, cut_names, generated

# Fewer key heads than ranks; heads, tokens and an MLP that the ranks do not divide; fused
# projections; biases on rows; experts; a tied head.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": 127},
    "mistral": {"hidden_size": 80, "num_attention_heads": 10, "num_key_value_heads": 5},
    "qwen2": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 16, "intermediate_size": 97},
    "phi3": {},
    "mixtral": {},
    "gpt2": {"vocab_size": 101},
    "opt": {},
    "bert": {},
    "t5": {"num_layers": 2},
    "bart": {},
    "whisper": {"begin_suppress_tokens": None},
}
# The first and the last matrix of each kind of block.
IN_BLOCKS = ("q_proj", "qkv_proj", "c_attn", "query", "q", "o_proj", "out_proj", "c_proj", "o")
IN_BLOCKS += ("up_proj", "gate_up_proj", "c_fc", "fc1", "wi", "down_proj", "fc2", "wo", "dense")


def count_all_reduces(model):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        calls, all_reduce = [], dist.all_reduce
        patch.setattr(dist, "all_reduce", lambda *a, **k: calls.append(all_reduce(*a, **k)))
        model(**inputs_for(model))
    return len(calls)


def check_family(folder, saved_folder, split_head=False):
    model = loadstone.load(folder, strategy=TensorParallel(split_head=split_head))
    whole = reference(folder)
    for name, parameter in model.named_parameters():  # transformers thaws Whisper's positions.
        whole.get_parameter(name).requires_grad_(parameter.requires_grad)
    assert_same_pass(model, whole)
    if model.can_generate():
        assert torch.equal(generated(model), generated(whole))

    names = [name for name, p in whole.named_parameters() if p.ndim > 1 and "cls." not in name]
    in_blocks = [n for n in names if n.removesuffix(".weight").split(".")[-1] in IN_BLOCKS]
    assert len(in_blocks) >= 4
    assert set(in_blocks) <= cut_names(model)
    plan = loadstone.report(model)
    rows = sum(plan[name].shard == "row" for name in names)
    look_ups = 2 if whole.config.is_encoder_decoder and whole.main_input_name == "input_ids" else 1
    tied = whole.get_output_embeddings().weight is whole.get_input_embeddings().weight
    if not split_head and (tied or whole.main_input_name != "input_ids"):
        look_ups = 0
    assert count_all_reduces(model) == rows + look_ups
    assert (len(model.get_output_embeddings().weight) < whole.config.vocab_size) == split_head
    assert not any("on its own" in note for note in plan.notes)
    loadstone.save(model, saved_folder)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_text_and_saved_weights_equal_one_process(ranks, tmp_path, family, size):
    folder = saved(tmp_path / "source", family, **FAMILIES[family])
    ranks(size).run(check_family, folder, tmp_path / "saved", split_head=size == 3)
    assert_identical(reference(tmp_path / "saved"), reference(folder))


def test_ranks_that_outnumber_the_heads_add_nothing(ranks, tmp_path):
    folder = saved(tmp_path / "source", num_attention_heads=2, attention_bias=True)
    ranks(3).run(check_family, folder, tmp_path / "saved")
    assert_identical(reference(tmp_path / "saved"), reference(folder))


def test_routed_and_shared_experts_take_one_all_reduce_and_keep_the_routers_loss(ranks, tmp_path):
    saved(tmp_path, "qwen2_moe", output_router_logits=True, router_aux_loss_coef=1.0)

    def check():
        model = loadstone.load(tmp_path, strategy="tp")
        assert_same_pass(model, reference(tmp_path))
        return count_all_reduces(model)

    assert ranks(2).run(check) == [2 * 2 + 1] * 2


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_generate_the_same_text(ranks, name):
    def text(**options):
        model = loadstone.load(name, dtype="float32", **options)
        return model.generate(TOKENS, max_new_tokens=6, do_sample=False, pad_token_id=0).tolist()

    expected = text()
    for size in (2, 3, 4):
        assert ranks(size).run(text, strategy="tp") == [expected] * size
