"""Growing the vocabulary while loading, beside transformers' resize_token_embeddings."""

import peft
import pytest
import torch
import transformers

import loadstone
from loadstone import OptionError
from loadstone.testing import tiny_checkpoint

OLD, NEW = 131, 140
SMALL = {"vocab_size": OLD, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = SMALL | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2}
PAIR = SMALL | {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
PAIR |= {"decoder_start_token_id": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
MODELS = {
    "tied": ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "untied": ("LlamaForCausalLM", TEXT),
    "biased head": ("PhiForCausalLM", TEXT),
    "no head": ("BertModel", TEXT),
    "bart": ("BartForConditionalGeneration", PAIR),
    "marian": ("MarianMTModel", PAIR),
}
WITH_NEW = torch.tensor([[5, NEW - 1, 17, OLD]])


def saved(folder, name):
    kind = getattr(transformers, MODELS[name][0])
    torch.manual_seed(0)
    model = kind(kind.config_class(**MODELS[name][1])).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(0.05, 0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_those_that_transformers_resizes_to(tmp_path, name):
    reference = saved(tmp_path / "base", name)
    reference.resize_token_embeddings(NEW)
    loadstone.convert(tmp_path / "base", tmp_path / "converted", vocab_size=NEW)
    model = loadstone.load(tmp_path / "base", vocab_size=NEW)
    loadstone.save(model, tmp_path / "saved")
    reopened = [type(model).from_pretrained(tmp_path / each) for each in ("converted", "saved")]
    for each in (model, *reopened):
        # transformers adds noise of 1e-9 times the old rows' covariance.
        torch.testing.assert_close(each.state_dict(), reference.state_dict(), atol=3e-5, rtol=0)
        assert each.num_parameters() == reference.num_parameters()


def test_a_model_with_spare_rows_is_not_shrunk(tmp_path):
    reference = saved(tmp_path, "untied")
    model = loadstone.load(tmp_path, vocab_size=OLD - 3)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("stored", [False, True])
def test_a_low_bit_embedding_keeps_its_old_rows(tmp_path, stored):
    saved(tmp_path / "base", "tied")
    options = loadstone.Quantization("int8", embeddings=True)
    loadstone.save(before := loadstone.load(tmp_path / "base", quantize=options), tmp_path / "low")
    if stored:
        model = loadstone.load(tmp_path / "low", vocab_size=NEW)
    else:
        model = loadstone.load(tmp_path / "base", vocab_size=NEW, quantize=options)
    old, rows = before.lm_head.weight.clone(), model.lm_head.weight.clone()
    assert torch.equal(rows[:OLD], old)
    torch.testing.assert_close(rows[OLD:], old.mean(0).expand(NEW - OLD, -1), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["tied", "untied"])
@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    "trains",
    [{}, {"trainable_token_indices": [OLD, NEW - 1]}, {"modules_to_save": ["embed_tokens"]}],
)
def test_an_adapter_carries_the_new_tokens(tmp_path, name, quantize, trains):
    saved(base := tmp_path / "base", name)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", **trains)
    model = loadstone.load(base, vocab_size=NEW, quantize=quantize, lora=config)
    model(WITH_NEW, labels=WITH_NEW).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    loadstone.save(model, adapter := tmp_path / "adapter")
    expected = model(WITH_NEW).logits
    torch.testing.assert_close(loadstone.load(adapter)(WITH_NEW).logits, expected)
    again = loadstone.load(base, lora=adapter, vocab_size=NEW, quantize=quantize, merge_lora=False)
    torch.testing.assert_close(again(WITH_NEW).logits, expected)
    if quantize is None:
        plain = transformers.LlamaForCausalLM.from_pretrained(base)
        plain.resize_token_embeddings(NEW, mean_resizing=False)
        by_peft = peft.PeftModel.from_pretrained(plain, adapter)
        torch.testing.assert_close(by_peft(WITH_NEW).logits, expected)
    with pytest.raises(OptionError, match="has its own embedding, of 140 tokens"):
        loadstone.load(adapter, vocab_size=NEW + 1)


def test_what_cannot_grow_is_refused(tmp_path):
    model = loadstone.load(folder := tiny_checkpoint(tmp_path / "text"))
    with pytest.raises(OptionError, match="vocab_size= is for building"):
        loadstone.load_into(model, folder, vocab_size=NEW)
    with pytest.raises(OptionError, match="vocab_size"):
        loadstone.load(folder, vocab_size="many")
    config = transformers.ViTConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vision")
    with pytest.raises(OptionError, match="whose config has a vocab_size"):
        loadstone.load(tmp_path / "vision", vocab_size=NEW)
