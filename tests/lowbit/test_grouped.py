import itertools
import pickle

import numpy as np
import pytest
import torch

import loadstone
from loadstone import GroupedEncoding, Quantization, Scales
from loadstone.lowbit.packed import Packed
from loadstone.testing import tiny_checkpoint
from tests.lowbit.encodings import ENCODINGS, random_fields, reference_values


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [0, 1, 7, 8, 33, 100])
def test_bits_are_one_stream_with_the_lowest_first(bits, count):
    codes = torch.randint(1 << bits, (2, 3, count + 1), dtype=torch.uint8)[..., 1:]
    stream = np.unpackbits(codes.numpy()[..., None], axis=-1, count=bits, bitorder="little")
    expected = np.packbits(stream.reshape(2, 3, count * bits), axis=-1, bitorder="little")
    before = codes.clone()
    assert np.array_equal(loadstone.pack_bits(codes, bits).numpy(), expected)
    assert torch.equal(codes, before)
    assert torch.equal(loadstone.unpack_bits(torch.from_numpy(expected), bits)[..., :count], codes)


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("columns", [512, 301])
def test_values_follow_the_formula_whole_cut_and_packed(name, columns):
    encoding = ENCODINGS[name](columns)
    fields = random_fields(encoding, 5, columns)
    expected = reference_values(encoding, fields)
    assert 0.01 < expected.abs().max() < 1
    for start, stop in [(0, columns), *itertools.pairwise([0, 32, 96, 288, columns])]:
        part, kept = encoding.starting_at(start), encoding.cut(fields, start, stop)
        assert part.starting_at(0) == encoding == pickle.loads(pickle.dumps(encoding))
        assert torch.equal(part.decode(kept), expected[:, start:stop])
        packed = Packed.empty(part.canonical(5, stop - start), "cpu")
        packed.packing.write(packed.stored, 0, kept)
        assert torch.equal(packed.dequantize(torch.float32), expected[:, start:stop])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 9}, "from 2 to 8"),
        ({"group_size": 0}, "0 columns"),
        ({"outer_size": 48}, "multiple"),
        ({"codebook": (0.0, 1.0)}, "16 finite values"),
        ({"codebook": torch.float8_e4m3fn}, "4-bit codes cannot"),
        ({"zero_point": 16}, "zero point"),
        ({"group_index": np.int32([0, 1]).tobytes()}, "has no scale"),
    ],
)
def test_a_description_that_makes_no_sense_is_refused(options, message):
    fields = {"scheme": "x", "bits": 4, "group_size": 32, "scales": Scales(), **options}
    with pytest.raises(ValueError, match=message):
        GroupedEncoding(**fields)


@pytest.mark.parametrize("name", ["nf4", "fp8_row", "mxfp4", "nvfp4", "asym_int4", "int3"])
def test_rounding_picks_the_nearest_value_and_keeps_zeros(name):
    encoding = ENCODINGS[name](256)
    weight = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[1], weight[2, :128] = 0, 0
    fields = encoding.encode(weight)
    error = (encoding.decode(fields) - weight).abs()
    assert not error[1].any() and not error[2, :128].any()
    for code in range(1 << encoding.bits):
        other = encoding.decode({**fields, "codes": torch.full_like(fields["codes"], code)})
        assert not ((other - weight).abs() < error - 1e-6).any()


def test_nvfp4_has_one_outer_scale_for_layers_that_engines_fuse(tmp_path):
    folder = tiny_checkpoint(tmp_path, intermediate_size=4096)
    dense = loadstone.load(folder).state_dict()
    small = loadstone.load(folder, quantize="nvfp4", staging_bytes=1 << 20).state_dict()
    for fused in (["mlp.gate", "mlp.up"], ["mlp.down"], [f"self_attn.{x}" for x in "qkv"]):
        names = [f"model.layers.0.{each}_proj.weight" for each in fused]
        peak = max(dense[name].abs().max() for name in names)
        outer = torch.cat([small[f"{name}_outer_scale"] for name in names])
        assert outer.unique().tolist() == [(torch.tensor(448.0 * 6) / peak).item()]


def test_mxfp4_keeps_the_largest_values_finite():
    encoding = GroupedEncoding.mxfp4()
    assert encoding.decode(encoding.encode(torch.full((1, 32), 3.3e38))).isfinite().all()


@pytest.mark.parametrize(
    "schemes", [("fp8", "int8"), ("int8", "fp8"), ("nf4", Quantization("int4", group_size=64))]
)
def test_a_state_dict_of_another_encoding_is_refused(tmp_path, schemes):
    model, other = (loadstone.load(tiny_checkpoint(tmp_path), quantize=each) for each in schemes)
    model.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="q_proj.weight is .*saved in another way"):
        model.load_state_dict(other.state_dict())


def test_dequantize_and_quantize_together(tmp_path):
    loadstone.convert(tiny_checkpoint(tmp_path / "dense"), tmp_path / "fp8", quantize="fp8")
    plan = loadstone.plan(tmp_path / "fp8", quantize="fp8", dequantize="down_proj")
    assert plan["model.layers.0.mlp.down_proj.weight"].dense_reason == "dequantized"
    assert not plan.warnings
    plan = loadstone.plan(tmp_path / "fp8", quantize="nf4", dequantize=True)
    assert ["fp8/row to nf4/g64 rounds it a second" in each for each in plan.warnings] == [True]
    model = loadstone.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", load_in_low_bit="fp32")
    assert all(each.dtype == torch.float32 for each in model.parameters())


def test_a_format_with_fixed_groups_takes_no_other(tmp_path):
    with pytest.raises(loadstone.OptionError, match="mxfp4 always has groups of 32"):
        loadstone.plan(tiny_checkpoint(tmp_path), quantize=Quantization("mxfp4", group_size=64))
