"""Folders pass between Loadstone and the compressed-tensors library, in both directions."""

import json

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import loadstone
from loadstone import CheckpointError, LazyTensor, Quantization, SymmetricInt
from loadstone.lazy.encoded import as_encoded
from loadstone.lazy.tensor import lazy, node_of
from tests.folders import assert_same_state, encodings, forbid_rounding, reloaded, tiny_moe
from tests.models import edit_json, edit_weights, outputs, reference, tiny
from tests.rounding import assert_close, dequantized
from tests.sweep.shrink import tiny_model

UP = "model.layers.1.mlp.up_proj.weight"
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}


def expanded(folder):
    return reference(
        folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
    )


def converted(tmp_path, dense, quantize):
    """Our folder, and the dense model with the same weights."""
    dense.save_pretrained(tmp_path / "source")
    plan = loadstone.convert(tmp_path / "source", tmp_path / "out", quantize=quantize)
    return tmp_path / "out", dequantized(dense, plan)


@pytest.mark.parametrize("scheme", ["int4", "int8"])
@pytest.mark.parametrize("family", ["llama", "bert", "bart", "whisper"])
def test_transformers_reads_our_folders_exactly(tmp_path, family, scheme):
    folder, expected = converted(tmp_path, tiny(family), scheme)
    assert torch.equal(outputs(reference(folder)), outputs(expected))


@pytest.mark.parametrize("quantize", ["int4", "int8", Quantization(skip="self_attn")], ids=str)
def test_transformers_reads_our_experts(tmp_path, quantize):
    folder, expected = converted(tmp_path, tiny("mixtral", num_experts_per_tok=4), quantize)
    assert_close(outputs(reference(folder)), outputs(expected))


def test_transformers_reads_two_schemes_in_one_folder(tmp_path):
    dense = tiny(intermediate_size=512)
    folder, expected = converted(tmp_path, dense, Quantization(group_size=512))
    assert len(set(encodings(loadstone.load(folder)).values())) == 2
    assert torch.equal(outputs(reference(folder)), outputs(expected))


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("family", ["t5", "falcon"])
def test_classes_whose_initialiser_needs_dense_weights_open_when_expanded(tmp_path, family):
    folder, expected = converted(tmp_path, tiny(family), "int4")
    assert_close(outputs(expanded(folder)), outputs(expected))


@pytest.mark.parametrize(
    ("make", "quantize"),
    [
        pytest.param(lambda: tiny("gpt2"), "int8", id="Conv1D"),
        pytest.param(lambda: tiny(intermediate_size=48), "int4", id="a short group"),
        pytest.param(
            lambda: tiny("mixtral", intermediate_size=512),
            Quantization(group_size=512),
            id="experts in two schemes",
        ),
        pytest.param(lambda: tiny("mixtral"), Quantization(skip="layers.0"), id="dense experts"),
        pytest.param(lambda: tiny_model(transformers.NomicBertForMaskedLM), "int8", id="fused qkv"),
        *(
            pytest.param(lambda kind=kind: tiny_moe(kind), "int8", id=kind)
            for kind in ("GptOss", "Llama4", "GraniteMoe", "JetMoe")
        ),
    ],
)
def test_transformers_refuses_what_it_would_misread(tmp_path, make, quantize):
    folder, _ = converted(tmp_path, make(), quantize)
    with pytest.raises(ValueError, match="only_loadstone_reads_this"):
        reference(folder)


def library_folder(folder, model, groups, ignore=("lm_head",)):
    """Have the library quantize and save `model`. Returns the values of each weight."""
    schemes = {
        f"group_{index}": {"targets": [target], "weights": {"symmetric": True, **weights}}
        for index, (target, weights) in enumerate(groups.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=schemes, ignore=list(ignore)))
    values = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            grouped = module.weight.detach().view(*module.weight_scale.shape, -1)
            limit = 2 ** (module.quantization_scheme.weights.num_bits - 1)
            module.weight_scale.data = grouped.abs().amax(-1) / (limit - 0.5)
            scale = module.weight_scale.data.unsqueeze(-1)
            codes = (grouped / scale).round().clamp(-limit, limit - 1)
            values[name] = (codes.float() * scale.float()).flatten(1)
    compressor = ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "groups",
    [{"Linear": INT4}, {"Linear": INT8}, {"re:.*mlp.*proj": INT4, "re:.*attn.*proj": INT8}],
    ids=["int4", "int8", "both"],
)
def test_we_read_the_librarys_folders(tmp_path, monkeypatch, groups, dtype):
    source = tmp_path / "source"
    expected = library_folder(source, tiny().to(dtype), groups)
    assert load_file(source / "model.safetensors")[f"{UP}_scale"].dtype == dtype
    forbid_rounding(monkeypatch)
    model = loadstone.load(source, dtype="fp32", device="cpu")
    assert encodings(model).keys() == {f"{name}.weight" for name in expected}
    for name, values in expected.items():
        assert torch.equal(model.get_submodule(name).weight, values), name
    theirs = outputs(reference(source, dtype=torch.float32))
    assert_close(outputs(model), theirs)
    assert_same_state(reloaded(model, tmp_path / "out"), model)
    assert torch.equal(outputs(reference(tmp_path / "out")), theirs)


def test_we_read_the_librarys_head_and_embedding(tmp_path):
    expected = library_folder(tmp_path, tiny(), {"Linear": INT4, "Embedding": INT8}, ignore=())
    model = loadstone.load(tmp_path, device="cpu")
    for name in ("lm_head", "model.embed_tokens"):
        assert torch.equal(model.get_submodule(name).weight, expected[name])


def test_we_read_the_librarys_t5(tmp_path):
    expected = library_folder(tmp_path, tiny("t5"), {"Linear": INT4})
    model = loadstone.load(tmp_path, device="cpu")
    assert all(torch.equal(model.get_submodule(n).weight, v) for n, v in expected.items())


def test_we_stack_the_librarys_experts(tmp_path, monkeypatch):
    # The library quantizes only modules, so its users give each expert Linear layers first.
    dense = tiny_moe("Qwen3Moe")
    for layer in dense.model.layers:
        stack, layer.mlp.experts = layer.mlp.experts, nn.ModuleList()
        for fused, down in zip(stack.gate_up_proj, stack.down_proj, strict=True):
            layer.mlp.experts.append(expert := nn.ModuleDict())
            for name, weight in zip(("gate", "up", "down"), (*fused.chunk(2), down), strict=True):
                expert[f"{name}_proj"] = nn.Linear(*weight.T.shape, bias=False)
                expert[f"{name}_proj"].weight.data = weight.detach().clone()
    expected = library_folder(tmp_path, dense, {"Linear": INT4 | {"group_size": 16}})
    forbid_rounding(monkeypatch)
    model = loadstone.load(tmp_path, device="cpu")
    path = "model.layers.1.mlp.experts"
    assert encodings(model)[f"{path}.gate_up_proj"] == "int4/g16"
    for index in range(12):
        gate, up, down = (expected[f"{path}.{index}.{n}_proj"] for n in ("gate", "up", "down"))
        assert torch.equal(model.get_submodule(path).gate_up_proj[index], torch.cat([gate, up]))
        assert torch.equal(model.get_submodule(path).down_proj[index], down)


@pytest.fixture(scope="module")
def int4_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("int4")
    library_folder(folder, tiny(), {"Linear": INT4})
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def int4(int4_files, tmp_path):
    for name, data in int4_files.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


@pytest.mark.parametrize(
    ("level", "change", "message"),
    [
        ("weights", {"symmetric": False}, "lacks .*proj.weight_zero_point"),
        ("weights", {"symmetric": "no"}, "symmetric is 'no'"),
        ("weights", {"num_bits": 1}, "int1"),
        ("weights", {"num_bits": "4"}, "int4 weights in the format"),
        ("weights", {"num_bits": 3}, "fits no scheme"),
        ("weights", {"num_bits": 8}, "fits no scheme"),
        ("weights", {"type": "float"}, "float4"),
        ("weights", {"type": "codebook"}, "codebook4"),
        ("weights", {"strategy": "block"}, "block_structure None"),
        ("weights", {"strategy": "tensor_group"}, "tensor_group"),
        ("weights", {"strategy": ["group"]}, "scales by"),
        ("weights", {"actorder": "group"}, "lacks .*proj.weight_g_idx"),
        ("weights", {"actorder": "random"}, "actorder 'random'"),
        ("weights", {"group_size": 16}, "fits no scheme"),
        ("weights", {"group_size": "32"}, "group_size '32'"),
        ("group", {"weights": None}, "no scheme for its weights"),
        ("group", {"format": "float-quantized"}, "float-quantized"),
        ("group", {"format": "int-quantized"}, "lacks .*proj.weight"),
        ("group", {"format": "marlin-24"}, "marlin-24"),
        ("group", {"format": "dense"}, "the format 'dense'"),
        ("group", {"format": "loadstone"}, "the format 'loadstone'"),
        ("group", {"targets": "Linear"}, "the targets 'Linear'"),
        ("group", {"targets": ["re:("]}, "invalid regex in targets"),
        ("config", {"ignore": ["re:.*up_proj"]}, "up_proj.weight is quantized, but .* ignore"),
        ("config", {"ignore": [3]}, "the ignore"),
        ("config", {"transform_config": {"config_groups": {}}}, "rotations .*transform_config"),
        ("config", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("config", {"config_groups": []}, "config_groups"),
    ],
)
def test_other_schemes_are_refused_by_name(int4, level, change, message):
    config = json.loads((int4 / "config.json").read_text())["quantization_config"]
    group = config["config_groups"]["group_0"]
    {"config": config, "group": group, "weights": group["weights"]}[level].update(change)
    edit_json(int4 / "config.json", quantization_config=config)
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(int4)


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("", torch.zeros(96, 64), "has both"),
        ("_zero_point", torch.zeros(12, 2, dtype=torch.int32), "_zero_point"),
        ("_g_idx", torch.zeros(64, dtype=torch.int32), "_g_idx"),
        ("_shape", torch.tensor([96.0, 64.0]), "not the shape"),
        ("_shape", torch.tensor([96, 0]), "fits no scheme"),
        ("_shape", torch.tensor([96, 63]), "63"),
        ("_packed", torch.zeros(96, 8), "fits no scheme"),
        ("_scale", torch.ones(96, 1), "fits no scheme"),
    ],
)
def test_parts_that_disagree_are_named(int4, part, tensor, message):
    edit_weights(int4, lambda tensors: tensors | {UP + part: tensor})
    with pytest.raises(CheckpointError, match=message) as caught:
        loadstone.plan(int4)
    assert UP in str(caught.value)


def test_packed_weights_without_their_config_are_refused(int4):
    edit_json(int4 / "config.json", remove=["quantization_config"])
    with pytest.raises(CheckpointError, match="proj.weight"):
        loadstone.plan(int4)


@st.composite
def views(draw, shape):
    """One of the views that a tensor of this shape has."""
    dim = draw(st.integers(0, len(shape) - 1))
    start = draw(st.integers(0, shape[dim] - 1))
    length = draw(st.integers(1, shape[dim] - start))
    order = draw(st.permutations(range(len(shape))))
    index = torch.tensor(draw(st.lists(st.integers(0, shape[dim] - 1), min_size=1, max_size=4)))
    return draw(
        st.sampled_from(
            [
                lambda t: t.permute(order),
                lambda t: t.narrow(dim, start, length),
                lambda t: t.index_select(dim, index),
                lambda t: t.flip(dim),
                lambda t: t.unsqueeze(dim),
                lambda t: t.select(dim, start) if t.ndim > 1 else t,
                lambda t: t.flatten(max(dim - 1, 0), dim),
                lambda t: t.unflatten(dim, (-1, 2 - shape[dim] % 2)),
                lambda t: torch.cat([t, t.flip(0)], dim),
                lambda t: torch.stack([t, t], dim),
                lambda t: t.bfloat16().float(),
            ]
        )
    )


def encoded_pair(shape, size):
    """A lazy low-bit tensor, and its values."""
    generator, encoding = torch.Generator().manual_seed(0), SymmetricInt(4, size, torch.float32)
    codes = torch.randint(-8, 8, shape, generator=generator, dtype=torch.int8)
    scales = torch.randn(*shape[:-1], -(-shape[-1] // (size or shape[-1])), generator=generator)
    values = codes * scales.repeat_interleave(size or shape[-1], -1)[..., : shape[-1]]
    fields = {"codes": codes, "scales": scales}
    return LazyTensor.from_encoded(encoding, fields, shape, torch.float32), values


@settings(derandomize=True, deadline=None, max_examples=250, database=None)
@given(
    st.data(), st.lists(st.integers(1, 6), min_size=2, max_size=3), st.sampled_from([None, 2, 4])
)
def test_views_of_a_low_bit_tensor_equal_eager_torch(data, shape, size):
    tensor, expected = encoded_pair(shape, size)
    for _ in range(data.draw(st.integers(1, 4))):
        view = data.draw(views(expected.shape))
        tensor, expected = view(tensor), view(expected)
    assert torch.equal(tensor.read(), expected)
    if found := as_encoded(node_of(tensor)):
        assert torch.equal(lazy(found[0]).read(), expected.movedim(found[1], -1))


def test_moving_rows_keeps_a_tensor_low_bit_and_cutting_them_does_not():
    tensor, _ = encoded_pair([8, 6], 2)
    heads = tensor.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6)
    assert as_encoded(node_of(torch.stack([torch.cat([heads, tensor[2:]])] * 2).mT))[1] == 1
    other, _ = encoded_pair([8, 6], 4)
    for broken in (tensor[:, 1:], tensor.flip(1), tensor * 2, torch.cat([tensor, other])):
        assert as_encoded(node_of(broken)) is None
