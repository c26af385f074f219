import gc
import json
import threading

import numpy as np
import peft
import pytest
import torch
import transformers

import loadstone
from loadstone import OptionError, Quantization
from tests.calibration.models import (
    assert_same_weights,
    calibrated,
    divergence,
    ids,
    save_structured,
    structured,
)

TEXT = "Zoë counts the stones on the beach, one by one, and loses her place.\n" * 12
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return structured(tmp_path_factory.mktemp("llama"))


def errors(folder, options, batch=None, **more):
    dense, plain = loadstone.load(folder, **more), Quantization(options.scheme)
    models = (loadstone.load(folder, quantize=each, **more) for each in (options, plain))
    return [divergence(model, dense, batch) for model in models]


@pytest.mark.parametrize("scheme", ["int4", "int3", "asym_int4", "nf4", "mxfp4", "nvfp4", "fp8"])
def test_each_scheme_loses_less_than_by_rounding(llama, scheme):
    found, plain = errors(llama, calibrated(scheme))
    assert found < 0.7 * plain


@pytest.mark.parametrize("model_type", ["gpt2", "bert", "t5", "mixtral"])
def test_each_kind_of_model_loses_less(tmp_path, model_type):
    batch = {"input_ids": ids(1)} | ({"decoder_input_ids": ids(2)} if model_type == "t5" else {})
    found, plain = errors(structured(tmp_path, model_type), calibrated(), batch)
    assert found < 0.8 * plain


def test_whisper_needs_only_sound(tmp_path):
    sizes = {"d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "vocab_size": 128}
    config = transformers.WhisperConfig(
        **sizes,
        **{
            f"{side}_{what}": 2
            for side in ("encoder", "decoder")
            for what in ("layers", "attention_heads")
        },
        **{f"{token}_token_id": 1 for token in ("pad", "bos", "eos", "decoder_start")},
        max_source_positions=50,
        num_mel_bins=8,
        begin_suppress_tokens=None,
    )
    torch.manual_seed(0)
    save_structured(transformers.WhisperForConditionalGeneration(config), tmp_path)
    seen, unseen = torch.randn(2, 8, 8, 100)
    batch = {"input_features": unseen, "decoder_input_ids": ids(1, length=8)}
    found, plain = errors(tmp_path, calibrated(calibration=[{"input_features": seen}]), batch)
    assert found < plain
    with pytest.raises(OptionError, match="takes input_features, not text"):
        loadstone.load(tmp_path, quantize=calibrated())


def test_the_quick_effort_is_between_the_two(llama):
    (quick, plain), (full, _) = (errors(llama, calibrated(effort=e)) for e in ("quick", "full"))
    assert full < quick < plain


def test_self_is_seeded_and_leaves_no_trace(llama):
    def load(**options):
        return loadstone.load(
            llama, quantize=calibrated(calibration="self", calibration_tokens=256, **options)
        )

    state, threads = torch.get_rng_state(), threading.active_count()
    first = load()
    assert torch.equal(torch.get_rng_state(), state) and threading.active_count() <= threads
    torch.rand(3)
    assert_same_weights(first, load())
    assert not torch.equal(
        first.state_dict()[f"{DOWN}_packed"], load(seed=1).state_dict()[f"{DOWN}_packed"]
    )
    report, plain = loadstone.report(first), loadstone.plan(llama, quantize="int4")
    assert report[DOWN].steps == ("calibrated",) and report[DOWN].sources == (DOWN,)
    assert report.weight_bytes == plain.weight_bytes and report[DOWN].kernel == plain[DOWN].kernel
    assert report.timings["calibrate"] > 0 and report.calibration_bytes > 0


def test_convert_and_load_into_give_what_load_does(llama, tmp_path):
    model = loadstone.load(llama, quantize=calibrated())
    loadstone.convert(llama, tmp_path, quantize=calibrated())
    assert_same_weights(loadstone.load(tmp_path), model)
    built = transformers.AutoModelForCausalLM.from_pretrained(llama)
    assert_same_weights(loadstone.load_into(built, llama, quantize=calibrated()), model)


def test_every_form_of_the_same_text_gives_the_same_weights(llama, tmp_path):
    tokens = transformers.AutoTokenizer.from_pretrained(llama)(TEXT)["input_ids"]
    (tmp_path / "a.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    (tmp_path / "a.JSONL").write_text(f"\n{json.dumps({'id': 1, 'text': TEXT})}\n\n", "utf-8-sig")
    forms = [
        [TEXT],
        iter([{"text": TEXT}]),
        tokens,
        [tokens[:9], tokens[9:]],
        torch.tensor(tokens),
        [{"input_ids": tokens}],
        [{"input_ids": [*tokens, 0, 0], "attention_mask": [1] * len(tokens) + [0, 0]}],
        torch.utils.data.DataLoader([{"text": TEXT}]),
        {"text": [TEXT, None]},
        list(np.array(tokens)),
        np.array([TEXT]),
        tmp_path / "a.txt",
        str(tmp_path / "a.JSONL"),
    ]
    first, *others = (loadstone.load(llama, quantize=calibrated(calibration=f)) for f in forms)
    for model in others:
        assert_same_weights(model, first)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("The sky is blue.", "taken for the path of a file"),
        ([], "empty"),
        (["", " "], "empty"),
        ([[1, 2, 9999]], "outside the model's vocabulary of 259"),
        (["Hi"], "too little to calibrate on"),
        ([{"id": "7", "turns": [{"said": "Hi"}]}], "must be texts"),
        ([1.5], "must be texts"),
        (7, "calibration must be"),
        ([{"input_ids": ids(0), "position_ids": ids(0, 3, 5)}], "does not run on the data"),
    ],
)
def test_wrong_data_is_named(llama, data, message):
    with pytest.raises(OptionError, match=message):
        loadstone.load(llama, quantize=calibrated(calibration=data))


def test_chats_in_each_spelling_give_the_same_weights(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(structured(tmp_path))
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    turns = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "Again?"}]
    shared = [{"from": "human", "value": TEXT}, {"from": "gpt", "value": "Again?"}]
    rows = [
        tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"],
        {"messages": turns},
        {"id": "one", "conversations": shared},
        {"prompt": turns[:1], "completion": turns[1:]},
    ]
    first, *others = (loadstone.load(tmp_path, quantize=calibrated(calibration=[r])) for r in rows)
    for model in others:
        assert_same_weights(model, first)


def test_a_plain_module_is_calibrated_on_a_data_loader(tmp_path):
    torch.manual_seed(0)
    dense, inputs = torch.nn.Linear(64, 8), torch.randn(512, 4) @ torch.randn(4, 64)
    torch.save(dense.state_dict(), path := tmp_path / "model.pt")
    data = torch.utils.data.TensorDataset(inputs, torch.zeros(512))
    found, plain = (
        (loadstone.load_into(torch.nn.Linear(64, 8), path, quantize=each)(inputs) - dense(inputs))
        for each in (calibrated(calibration=torch.utils.data.DataLoader(data, 4)), "int4")
    )
    assert found.norm() < 0.5 * plain.norm()


def test_one_large_batch_is_cut_and_the_callers_modes_change_nothing(llama):
    options = calibrated(calibration_tokens=96, embeddings=True)
    model = loadstone.load(llama, quantize=options)
    assert "calibrated on 96 tokens" in loadstone.report(model).notes[-1]
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            assert_same_weights(loadstone.load(llama, quantize=options), model)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_damaged_file_is_named(llama, tmp_path):
    (tmp_path / "a.jsonl").write_text('"fine"\n{"text": \n')
    (tmp_path / "a.txt").write_bytes(b"caf\xe9")
    for name, message in (("a.jsonl", "Line 2 of .*a.jsonl"), ("a.txt", "a.txt is not UTF-8")):
        with pytest.raises(OptionError, match=message):
            loadstone.load(llama, quantize=calibrated(calibration=tmp_path / name))


def test_what_cannot_work_is_refused_by_the_plan(llama, tmp_path):
    with pytest.raises(OptionError, match="BertFor.* cannot make its own data"):
        loadstone.plan(structured(tmp_path / "b", "bert"), quantize=calibrated(calibration="self"))
    loadstone.convert(llama, tmp_path / "int4", quantize="int4")
    with pytest.raises(OptionError, match="nothing to calibrate"):
        loadstone.plan(tmp_path / "int4", quantize=calibrated())
    with pytest.raises(OptionError, match="need calibration"):
        Quantization("int4", effort="quick")


def test_experts_that_see_too_few_tokens_are_rounded_and_reported(tmp_path):
    folder = structured(tmp_path, "mixtral")
    model = loadstone.load(folder, quantize=calibrated(calibration=ids(0, 1, 32)))
    report, plain = loadstone.report(model), loadstone.load(folder, quantize="int4").state_dict()
    name = "model.layers.0.mlp.experts.down_proj"
    found = model.state_dict()[f"{name}_packed"]
    rounded = sum(map(torch.equal, found, plain[f"{name}_packed"]))
    assert rounded >= 2  # Each token goes to two of the four.
    partly = f"calibrated ({4 - rounded} of 4)"
    assert report[name].steps[-1] == ("rounded (too few tokens)" if rounded == 4 else partly)
    assert report["model.layers.0.self_attn.q_proj.weight"].steps[-1] == "calibrated"
    assert any("fewer than 32 tokens" in note for note in report.notes)


def test_a_lora_is_merged_first(llama, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(loadstone.load(llama), config).save_pretrained(tmp_path / "adapter")
    loadstone.convert(llama, tmp_path / "merged", lora=tmp_path / "adapter")
    assert_same_weights(
        loadstone.load(llama, lora=tmp_path / "adapter", quantize=calibrated()),
        loadstone.load(tmp_path / "merged", quantize=calibrated()),
    )


def test_an_adapter_gets_its_calibrated_base_back_or_says_what_is_missing(llama, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    options = calibrated(calibration="self", calibration_tokens=64, schemes={"o_proj": "int8"})
    (model := loadstone.load(llama, quantize=options, lora=config)).save_pretrained(tmp_path / "a")
    assert_same_weights(loadstone.load(tmp_path / "a"), model)
    loadstone.load(llama, quantize=calibrated(), lora=config).save_pretrained(tmp_path / "b")
    with pytest.raises(OptionError, match="Pass the same quantize= again"):
        loadstone.load(tmp_path / "b")
    assert isinstance(loadstone.load(tmp_path / "b", quantize=calibrated()), peft.PeftModel)


def _on_ranks(folder, strategy, output, options):
    loadstone.save(loadstone.load(folder, quantize=options, strategy=strategy), output)


def _alone(folder, options):
    return loadstone.load(folder, quantize=options).state_dict()


@pytest.mark.parametrize("strategy", ["tp", "fsdp", "ddp"])
def test_ranks_end_with_the_values_of_one_process(ranks, llama, tmp_path, strategy):
    budget = loadstone.plan(llama, quantize="int4").weight_bytes if strategy == "tp" else None
    options = calibrated(calibration="self", calibration_tokens=128, max_bytes=budget)
    ranks(2).run(_on_ranks, llama, strategy, tmp_path, options)
    alone = ranks(2).run(_alone, llama, options)[0]
    torch.testing.assert_close(loadstone.load(tmp_path).state_dict(), alone, rtol=0, atol=0)


def test_no_matrix_waits_for_the_garbage_collector(tmp_path):
    """The collector counts objects and not bytes, so a cycle would keep gigabytes."""
    folder = structured(tmp_path)
    gc.collect()
    gc.disable()
    before = {id(each) for each in gc.get_objects()}
    try:
        loadstone.convert(folder, tmp_path / "int4", quantize=calibrated())
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        held = {id(each) for each in tensors if each.shape == (96, 96)}  # The Hessian of down_proj.
        assert held <= before
    finally:
        gc.enable()
