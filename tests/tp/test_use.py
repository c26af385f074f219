"""A split model in ordinary use: sampling, training, low-bit weights, adapters, other layouts."""

import json
import subprocess
import sys

import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from loadstone_tp import TensorParallel
from torch.distributed.device_mesh import init_device_mesh

import loadstone
from loadstone import Quantization
from loadstone.cli import app
from tests.models import TOKENS, assert_identical, outputs, randomised, reference, saved
from tests.rounding import dequantized
from tests.tp.checks import assert_same_pass, batch_for, close, cut_names, generated, own_part


def split(source, **options):
    return loadstone.load(source, **{"strategy": "tp"} | options)


def test_sampling_stays_in_step_whatever_each_ranks_seed(ranks, llama):
    def sample(load):
        model = load(llama)
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
        first = generated(model, do_sample=True, num_return_sequences=3).tolist()
        return first, generated(model, num_beams=2).tolist()

    assert ranks(3).run(sample, split) == [sample(reference)] * 3


def test_a_static_cache_and_eager_attention_see_this_ranks_heads(ranks, llama):
    def text(load):
        model = load(llama, attn_implementation="eager")
        return generated(model, cache_implementation="static").tolist()

    assert ranks(4).run(text, split) == [text(reference)] * 4


@pytest.mark.parametrize("checkpointing", [False, True])
def test_clipped_steps_with_accumulation_equal_one_process(ranks, tmp_path, checkpointing):
    saved(tmp_path, "qwen3", head_dim=16, attention_bias=True)

    def train():
        models = split(tmp_path).train(), reference(tmp_path).train()
        for model in models:
            if checkpointing:
                model.gradient_checkpointing_enable()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, weight_decay=0.1)
            for _ in range(3):
                model(**batch_for(model)).loss.backward()
                model(TOKENS, labels=TOKENS, num_items_in_batch=5).loss.backward()
                assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
                optimizer.step()
                optimizer.zero_grad()
        for name, expected in models[1].named_parameters():
            close(models[0].get_parameter(name), own_part(models[0], name, expected), name)

    ranks(3).run(train)


def test_dropout_leaves_the_whole_parameters_equal_on_all_ranks(ranks, tmp_path):
    saved(tmp_path, "gpt2")

    def gradients():
        model = split(tmp_path).train()
        torch.manual_seed(dist.get_rank())
        model(**batch_for(model)).loss.backward()
        return model.transformer.wpe.weight.grad

    first, *others = ranks(3).run(gradients)
    assert first.any()
    assert all(torch.equal(first, other) for other in others)


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, llama):
    def scale_after_a_step():
        model, scaler = split(llama), torch.amp.GradScaler("cpu", init_scale=4.0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler.scale(model(**batch_for(model)).loss).backward()
        if dist.get_rank() == 1:
            model.model.layers[0].mlp.up_proj.weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    assert ranks(2).run(scale_after_a_step) == [2.0, 2.0]


def test_it_compiles_to_one_graph_and_trains_compiled(ranks, llama):
    def check():
        model, whole = split(llama), reference(llama)
        with torch.no_grad():
            compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
            close(compiled(TOKENS).logits, outputs(whole), "logits")
        model.compile(backend="aot_eager")
        assert_same_pass(model.train(), whole)
        torch.compiler.reset()

    ranks(2).run(check)


def test_mistakes_that_would_be_silent_are_refused(ranks, llama):
    def check():
        model = split(llama)
        with pytest.raises(loadstone.RankError, match="different inputs"):
            model(TOKENS + dist.get_rank())
        with pytest.raises(IndexError):
            model(TOKENS + 100)
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            split(llama, strategy=TensorParallel(split_head=True))(TOKENS, labels=TOKENS + 100)
        differing = torch.no_grad() if dist.get_rank() else torch.enable_grad()
        with differing, pytest.raises(loadstone.RankError, match="no_grad"):
            model(TOKENS)
        with pytest.raises(loadstone.OptionError, match="max_time"):
            generated(model, max_time=1.0)
        with pytest.raises(loadstone.LoadstoneError, match="loadstone.save"):
            model.save_pretrained(llama / "part")
        with pytest.raises(loadstone.LoadstoneError, match="_proj was replaced.*lora="):
            peft.get_peft_model(model, peft.IA3Config(task_type="CAUSAL_LM")).train()(TOKENS)

    ranks(2).run(check)


@pytest.mark.parametrize(("family", "size"), [("llama", 4), ("gpt2", 2), ("mixtral", 3)])
@pytest.mark.parametrize("quantize", ["int4", "int8"])
def test_low_bit_parts_are_those_of_one_process(ranks, tmp_path, family, size, quantize):
    source, whole, parts = saved(tmp_path / "source", family), tmp_path / "one", tmp_path / "many"
    loadstone.convert(source, whole, quantize=quantize)

    def check(folder, **options):
        model = split(folder, **options)
        loadstone.save(model, parts)
        return outputs(model), cut_names(model)

    # From the dense source, and from the saved folder, whose groups the ranks do not divide.
    for folder, options in ((source, {"quantize": quantize}), (whole, {})):
        logits, cut = ranks(size).run(check, folder, **options)[-1]
        assert any("down_proj" in name or "mlp.c_proj" in name for name in cut)
        assert any("o_proj" in name or "attn.c_proj" in name for name in cut)
        close(logits, outputs(loadstone.load(whole)), "logits", tolerance=0.02)  # In bfloat16.
        assert (parts / "model.safetensors").read_bytes() == (
            whole / "model.safetensors"
        ).read_bytes()


def adapter_for(base, folder, **settings):
    settings = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(reference(base), peft.LoraConfig(**settings))
    randomised(model).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(reference(base), folder, is_trainable=True).eval()


def test_a_merged_dora_equals_peft(ranks, llama, tmp_path):
    expected = outputs(adapter_for(llama, tmp_path / "adapter", use_dora=True))
    for logits in ranks(3).run(lambda: outputs(split(llama, lora=tmp_path / "adapter"))):
        close(logits, expected, "logits")


@pytest.mark.parametrize("quantize", [None, Quantization("int4", group_size=16)])
def test_an_attached_adapter_trains_and_saves_as_in_peft(ranks, llama, tmp_path, quantize):
    adapter_for(llama, tmp_path / "adapter", modules_to_save=["norm", "lm_head"])

    def check():
        lora = loadstone.Lora(tmp_path / "adapter", trainable=True)
        model, base = split(llama, lora=lora, quantize=quantize), reference(llama)
        if quantize:  # No kernel takes these groups, so the model computes in float32.
            dequantized(base, loadstone.report(model))
        whole = peft.PeftModel.from_pretrained(base, lora.source, is_trainable=True).eval()
        assert_same_pass(model, whole)
        assert "model.layers.0.self_attn.o_proj.weight" in cut_names(model)
        with model.disable_adapter(), whole.disable_adapter():
            close(outputs(model), outputs(whole), "logits")
        with pytest.raises(loadstone.LoadstoneError, match="convert --lora"):
            model.merge_and_unload()
        loadstone.save(model, tmp_path / "saved")

    ranks(3).run(check)
    first, second = (
        peft.PeftModel.from_pretrained(reference(llama), tmp_path / name)
        for name in ("adapter", "saved")
    )
    assert_identical(second, first)


def test_a_new_adapter_and_fresh_weights_are_the_same_at_any_size(ranks, llama):
    def logits(load):
        config = peft.LoraConfig(init_lora_weights=False, modules_to_save=["lm_head"])
        return outputs(load(llama, lora=config, weights=False, seed=3))

    for each in ranks(2).run(logits, split):
        close(each, logits(loadstone.load), "logits")


def test_a_callers_own_mesh_gives_two_models_of_two_ranks(ranks, tmp_path):
    folders = [saved(tmp_path / str(seed), seed=seed) for seed in range(2)]

    def logits():
        loadstone.init_distributed()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "models"))
        model = split(folders[dist.get_rank() % 2], strategy=TensorParallel(mesh=mesh["tp"]))
        return len(model.model.embed_tokens.weight), outputs(model)

    for rank, (rows, each) in enumerate(ranks(4).run(logits)):
        assert rows == 64
        close(each, outputs(reference(folders[rank % 2])), "logits")


def test_the_commands_launch_ranks_and_plan_for_them(llama, capsys):
    words = {f"w{index}": index for index in range(128)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(llama)
    answer = reference(llama).generate(torch.tensor([[7, 8, 9]]), max_new_tokens=4)[0, 3:]

    line = [sys.executable, "-m", "loadstone", "run", llama, "--tp", "2", "--prompt", "w7 w8 w9"]
    result = subprocess.run([*line, "--max-new-tokens", "4"], capture_output=True, text=True)
    assert result.stdout.split() == [f"w{token}" for token in answer], result.stderr
    assert "on the first of 2 ranks" in result.stderr

    app(["plan", str(llama), "--tp", "3", "--json"], standalone_mode=False)
    heads = [
        e
        for plan in json.loads(capsys.readouterr().out)
        for e in plan["entries"]
        if "embed_tokens" in e["name"]
    ]
    assert [(e["name"], e["held_shape"][0]) for e in heads] == [
        ("model.embed_tokens.weight", rows) for rows in (43, 43, 42)
    ]
