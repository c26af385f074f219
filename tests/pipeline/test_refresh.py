"""`load_into` for a live model, in one process."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_model

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, Lora, OptionError, Quantization
from tests.models import (
    TOKENS,
    assert_identical,
    edit_weights,
    outputs,
    randomised,
    reference,
    saved,
    tiny,
)
from tests.quantized.expected import CHECKPOINTS
from tests.rounding import dequantized, rounded

DOWN = "model.layers.1.mlp.down_proj"


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"], **options})


def trained(model, seed=3):
    generator = torch.Generator().manual_seed(seed)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += torch.randn(parameter.shape, generator=generator) * 0.05
    return model.eval()


def with_peft(folder, seed=3, **options):
    return trained(peft.get_peft_model(reference(folder), lora(**options)), seed)


def places(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: (id(each), each.data_ptr(), each.requires_grad) for name, each in named}


def values(model):
    return {name: each.clone() for name, each in model.named_parameters()}


def assert_unchanged(model, before):
    assert all(torch.equal(each, before[name]) for name, each in model.named_parameters())


def assert_close(model, expected):
    torch.testing.assert_close(outputs(model), outputs(expected))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("new"), seed=1)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("llama", "int8"),
        ("llama", "nf4"),
        ("llama", "nvfp4"),
        ("mixtral", "int4"),
        ("gpt2", Quantization("int4", embeddings=True)),
        ("mixtral", "bnb_nf4_double"),
        ("gpt2", "bnb_int8"),
        ("llama", Quantization("int4", schemes={"down_proj": "bnb_fp4_double"})),
    ],
)
def test_a_low_bit_model_gets_the_codes_of_a_fresh_load_from_any_source(tmp_path, family, quantize):
    old, new = saved(tmp_path / "old", family), saved(tmp_path / "new", family, seed=1)
    expected, model = (loadstone.load(each, quantize=quantize) for each in (new, old))
    loadstone.save(expected, tmp_path / "packed")
    before = places(model.train())
    for source in (new, reference(new), expected, tmp_path / "packed"):
        for parameter in model.parameters():
            parameter.data.zero_()
        assert loadstone.load_into(model, source) is model
        assert_identical(model, expected)
    assert places(model) == before
    assert all(module.training for module in model.modules())


def test_a_dense_model_takes_the_values_of_a_live_low_bit_one(new):
    source, model = loadstone.load(new, quantize="int4"), tiny(seed=2)
    loadstone.load_into(model, source)
    assert_identical(model, dequantized(reference(new), loadstone.report(source)))


def test_another_encoding_is_rounded_again_with_a_warning(old, new):
    model = loadstone.load(old, quantize="int4")
    with pytest.warns(LoadstoneWarning, match="from int8/row to int4/g32 rounds it a second"):
        loadstone.load_into(model, loadstone.load(new, quantize="int8"))
    twice = rounded(rounded(reference(new).get_submodule(DOWN).weight, 8, None), 4, 32)
    assert torch.equal(model.get_submodule(DOWN).weight, twice)


def test_an_encoding_that_cannot_be_rounded_to_is_copied_or_refused():
    folder = CHECKPOINTS / "gptq-4-act-order"
    model, expected = loadstone.load(folder), loadstone.load(folder)
    for source in (folder, expected):
        for parameter in model.parameters():
            parameter.data.zero_()
        assert_identical(loadstone.load_into(model, source), expected)
    with pytest.raises(OptionError, match="not rounded to"):
        loadstone.load_into(model, folder, dequantize=True)
    assert_identical(model, expected)


def test_a_calibrated_model_is_rounded_to_nearest_and_says_so(tmp_path, old, new):
    calibrated = Quantization("int4", calibration=TOKENS.repeat(1, 4), effort="quick")
    model = trained(loadstone.load(old, quantize=calibrated, lora=lora()))
    with pytest.warns(LoadstoneWarning, match="was calibrated"):
        loadstone.load_into(model, new)
    loadstone.save(model, tmp_path)
    assert torch.equal(outputs(loadstone.load(tmp_path)), outputs(model))


def test_a_mapped_model_leaves_its_files_alone(tmp_path, old, new):
    loadstone.convert(old, tmp_path, quantize="int8")
    data, model = (tmp_path / "model.safetensors").read_bytes(), loadstone.load(tmp_path, mmap=True)
    assert loadstone.report(model).mapped_bytes
    assert_identical(loadstone.load_into(model, new), loadstone.load(new, quantize="int8"))
    assert (tmp_path / "model.safetensors").read_bytes() == data


def test_a_compiled_model_sees_the_new_weights_without_compiling_again(old, new):
    graphs = []
    model = loadstone.load(old, quantize="int8")
    mlp = torch.compile(model.model.layers[0].mlp, backend=lambda g, _: graphs.append(g) or g)
    model.model.layers[0].mlp, inputs = mlp, torch.randn(2, 64)
    mlp(inputs)
    loadstone.load_into(model, new)
    expected = loadstone.load(new, quantize="int8").model.layers[0].mlp(inputs)
    torch.testing.assert_close(mlp(inputs), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3, 14], "rank_pattern": {"q_proj": 2}, "use_rslora": True},
    ],
)
def test_an_adapter_is_copied_or_merged_as_the_model_calls_for(tmp_path, old, new, options):
    source = with_peft(new, **options)
    source.save_pretrained(tmp_path)
    before = values(source)
    for given, more in ((source, {}), (new, {"lora": tmp_path})):
        model = loadstone.load(old, lora=lora(**options))
        where = places(model)
        assert_close(loadstone.load_into(model, given, **more), source)
        assert places(model) == where
    assert_close(loadstone.load_into(tiny(), source), source)
    merged = loadstone.load(tmp_path, quantize="int4", merge_lora=True)
    for given in (source, tmp_path):
        assert_identical(loadstone.load_into(loadstone.load(old, quantize="int4"), given), merged)
    trained(model)
    assert_unchanged(source, before)


def test_an_adapter_alone_leaves_the_base_and_a_base_alone_the_adapter(tmp_path, old, new):
    with_peft(new).save_pretrained(tmp_path)
    model = loadstone.load(old, quantize="int4", lora=lora())
    loadstone.load_into(model, tmp_path)
    assert_close(model, loadstone.load(old, quantize="int4", lora=tmp_path, merge_lora=False))
    loadstone.load_into(model, new)
    assert_close(model, loadstone.load(new, quantize="int4", lora=tmp_path, merge_lora=False))


def test_adapters_go_by_name(tmp_path, old):
    (source := with_peft(old)).save_pretrained(tmp_path)
    model = with_peft(old, seed=4)
    model.add_adapter("other", lora())
    first = outputs(model)
    loadstone.load_into(model, tmp_path, lora=Lora(tmp_path, name="other"))
    assert torch.equal(outputs(model), first)
    model.set_adapter("other")
    assert_close(model, source)
    with pytest.raises(OptionError, match="no adapter 'third'"):
        loadstone.load_into(model, old, lora=Lora(tmp_path, name="third"))


def test_an_adapter_that_transformers_added_is_refreshed_and_read(old, new):
    model, source = reference(old), with_peft(new)
    model.add_adapter(lora())
    assert_close(loadstone.load_into(model, source), source)
    assert_close(loadstone.load_into(tiny(), model), source)


def test_the_state_dict_of_a_whole_peft_model_fills_one(tmp_path, old, new):
    save_model(source := with_peft(new), tmp_path / "model.safetensors")
    assert_identical(loadstone.load_into(with_peft(old, seed=4), tmp_path), source)


def test_a_live_qlora_model_merges_into_the_weights_that_training_saw(old, new):
    source = trained(loadstone.load(new, quantize="int8", lora=lora()))
    expected = dequantized(reference(new), loadstone.report(source))
    expected = peft.get_peft_model(expected, lora())
    peft.set_peft_model_state_dict(expected, peft.get_peft_model_state_dict(source))
    assert_close(loadstone.load_into(tiny(), source), expected)
    with pytest.raises(OptionError, match="swallow the delta"):
        loadstone.load_into(loadstone.load(old, quantize="int8"), source)


def test_what_cannot_work_is_refused_before_any_weight_changes(tmp_path, old, new):
    model = loadstone.load(old, quantize="int4", lora=lora())
    before = values(model)
    merged = with_peft(new)
    merged.merge_adapter()
    for source, options, message in [
        (saved(tmp_path, intermediate_size=32), {}, "has shape"),
        (tiny(num_hidden_layers=1), {}, "Missing: model.layers.1"),
        (with_peft(new, lora_alpha=1), {}, "lora_alpha=1"),
        (with_peft(new, r=2), {}, "r=2"),
        (with_peft(new, target_modules=["q_proj"]), {}, "Missing: .*down_proj.lora_A"),
        (with_peft(new, target_modules="all-linear"), {}, "has no place"),
        (merged, {}, "unmerge_adapter"),
        (model, {}, "share the memory"),
        (tiny().to("meta"), {}, "meta device"),
        (tiny(), {"revision": "main"}, "revision= is for files"),
        (new, {"quantize": "int8"}, "quantize= does not apply"),
        (new, {"lora": lora()}, "cannot attach"),
    ]:
        with pytest.raises((CheckpointError, OptionError), match=message):
            loadstone.load_into(model, source, **options)
    assert_unchanged(model, before)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_source_that_would_break_a_tie_is_refused(tmp_path, new):
    tied = saved(tmp_path, tie_word_embeddings=True)
    model = loadstone.load(tied, quantize="int4")
    before = values(model)
    for source in (new, with_peft(tied, target_modules=["lm_head"])):
        with pytest.raises(CheckpointError, match="ties lm_head.weight to"):
            loadstone.load_into(model, source)
    assert_unchanged(model, before)
    assert model.config.tie_word_embeddings


def test_what_is_allowed_to_be_missing_keeps_its_values(old):
    model = loadstone.load(old, quantize="int4")
    source = randomised(tiny(num_hidden_layers=1), seed=5)
    loadstone.load_into(model, source, allow_missing="layers.1")
    kept = rounded(reference(old).get_submodule(DOWN).weight, 4, 32)
    assert torch.equal(model.get_submodule(DOWN).weight, kept)
    assert torch.equal(model.lm_head.weight, source.lm_head.weight)


def test_a_failure_part_way_says_that_the_model_is_mixed(tmp_path, old, new):
    broken = saved(tmp_path / "broken", seed=1)
    edit_weights(broken, lambda tensors: tensors[f"{DOWN}.weight"].fill_(torch.nan))
    model = loadstone.load(old, quantize="int4", lora=lora())
    with pytest.raises(CheckpointError, match="down_proj.*mix of old and new weights"):
        loadstone.load_into(model, broken)
    loadstone.save(model, tmp_path / "adapter")
    with pytest.raises(CheckpointError, match="names no base"):
        loadstone.load(tmp_path / "adapter")
    assert_close(loadstone.load_into(model, new), loadstone.load(new, quantize="int4"))


def test_a_backward_pass_notices_that_its_weights_were_replaced(old, new):
    model = loadstone.load(old, lora=lora())
    loss = model(TOKENS, labels=TOKENS).loss
    loadstone.load_into(model, new)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_refreshed_model_saves_its_new_weights_with_its_own_files(tmp_path, llama, new):
    (llama / "merges.txt").write_text("a b")
    model = loadstone.load(llama, quantize="int4")
    for source in (new, tiny(seed=2)):
        loadstone.save(loadstone.load_into(model, source), tmp_path / "out")
        assert_identical(loadstone.load(tmp_path / "out"), model)
        assert (tmp_path / "out" / "merges.txt").read_text() == "a b"


@pytest.mark.parametrize("kind", ["dense", "packed", "frozen"])
def test_a_saved_adapter_finds_the_new_base(tmp_path, old, new, kind):
    loadstone.convert(old, tmp_path / "old", quantize="int4")
    loadstone.convert(new, tmp_path / "new", quantize="int4")
    model = trained(loadstone.load(tmp_path / "old", lora=lora()))
    base = tmp_path / "new" if kind == "packed" else new
    frozen = kind == "frozen" and trained(loadstone.load(new, quantize="int4", lora=lora()))
    loadstone.load_into(model, frozen or base)
    model.save_pretrained(tmp_path / "out")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(base)
    assert torch.equal(outputs(loadstone.load(tmp_path / "out")), outputs(model))


def test_an_adapter_names_no_base_that_is_only_in_memory(tmp_path, old):
    model = loadstone.load_into(loadstone.load(old, lora=lora()), tiny(seed=2))
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="names no base"):
        loadstone.load(tmp_path)
