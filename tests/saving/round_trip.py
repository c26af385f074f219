"""One tiny model of any class through `convert`, dense and int4, and back into transformers."""

import json
import warnings
from dataclasses import dataclass
from enum import Enum

import torch
from safetensors.torch import load_file

import loadstone
from tests.models import TOKENS, edit_json, edit_weights
from tests.rounding import rounded
from tests.sweep.shrink import tiny_model

SIDE_FILES = {
    "LICENSE": b"Use it freely.",
    "README.md": b"# A model",
    "preprocessor_config.json": b"{}",
    "1_Pooling/config.json": b'{"pooling_mode": "cls"}',
}
IGNORED = "draft_head.weight"


class Dense(Enum):
    KEPT = "keeps every file, tensor and config field"
    FAILED = "FAILED"


class Int4(Enum):
    SAME = "opens in transformers with the same weights and outputs"
    SAME_WEIGHTS = "opens with the same weights; the tiny model takes none of our inputs"
    ANNOUNCED = "announced as only for Loadstone, and refused by transformers"
    NO_LINEAR = "has no layer to quantize"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Outcome:
    verdict: Enum
    detail: str = ""


def modality(kind):
    declared = kind.input_modalities
    takes = {declared} if isinstance(declared, str) else set(declared)
    if "text" in takes and len(takes) > 1 and kind.config_class.sub_configs:
        return "multimodal"
    if "audio" in takes or kind.main_input_name in ("input_values", "input_features"):
        return "audio"
    return "vision" if takes & {"image", "video"} or "pixel" in kind.main_input_name else "text"


def publish(kind, folder):
    """A source as a repository has it. Raises if transformers itself cannot save and reopen it."""
    tiny_model(kind, unit=32).save_pretrained(folder)
    if kind.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]:
        raise ValueError("transformers finds tensors missing in what it saved")
    edit_weights(folder, lambda tensors: tensors | {IGNORED: torch.arange(6.0).view(2, 3)})
    edit_json(folder / "config.json", trained_by="acme", transformers_version="4.57.0")
    for name, data in SIDE_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def dense_round_trip(source, out):
    try:
        _convert(source, out)
        _check_files(source, out)
        ours, theirs = (load_file(each / "model.safetensors") for each in (out, source))
        assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())[:4]
        for name, tensor in theirs.items():
            assert ours[name].dtype == tensor.dtype and _equal(ours[name], tensor), name
    except Exception as error:
        return Outcome(Dense.FAILED, f"{type(error).__name__}: {error}")
    return Outcome(Dense.KEPT)


def int4_round_trip(kind, source, out):
    try:
        return _int4(kind, source, out)
    except Exception as error:
        if isinstance(error, loadstone.OptionError) and "would change nothing" in str(error):
            return Outcome(Int4.NO_LINEAR)
        return Outcome(Int4.FAILED, f"{type(error).__name__}: {error}")


def _int4(kind, source, out):
    report = _convert(source, out, quantize="int4")
    _check_files(source, out)
    announced = [text for text in report.warnings if "transformers cannot open" in text]
    with warnings.catch_warnings(action="ignore"):
        again = loadstone.load(out, device="cpu", progress=False)
    encodings = [{e.name: e.encoding for e in r.entries} for r in (report, loadstone.report(again))]
    assert encodings[0] == encodings[1], "Loadstone reopens it with other encodings"
    if announced:
        try:
            kind.from_pretrained(out)
        except ValueError as error:
            assert "only_loadstone_reads_this" in str(error), error
            return Outcome(Int4.ANNOUNCED, announced[0].partition("can: ")[2])
        raise AssertionError("it was announced, and transformers opens it")

    stems = [_stems(load_file(each / "model.safetensors")) for each in (out, source)]
    assert stems[0] == stems[1], sorted(stems[0] ^ stems[1])[:4]
    expected = kind.from_pretrained(source)
    for entry in (entry for entry in report.entries if entry.encoding):
        weight = expected.get_parameter(entry.name).data
        weight.copy_(rounded(weight, 4, 32))
    model, info = kind.from_pretrained(out, output_loading_info=True)
    assert not info["missing_keys"], sorted(info["missing_keys"])[:4]
    inputs, wanted = _first_that_runs(expected)
    if inputs is None:
        _unpack(model)
    else:
        torch.testing.assert_close(_outputs(model, inputs), wanted, equal_nan=True)
    ours = model.state_dict()
    for name, tensor in expected.state_dict().items():
        assert _equal(ours[name], tensor), f"{name} has other values"
    return Outcome(Int4.SAME_WEIGHTS if inputs is None else Int4.SAME)


def _convert(source, out, **options):
    with warnings.catch_warnings(action="ignore"):
        return loadstone.convert(source, out, progress=False, **options)


def _equal(a, b):
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _stems(tensors):
    parts = [name for name in tensors if name.endswith("_packed")]
    beside = {name.removesuffix("packed") + end for name in parts for end in ("scale", "shape")}
    return {name.removesuffix("_packed") for name in tensors.keys() - beside}


def _check_files(source, out):
    for path in (path for path in source.rglob("*") if path.is_file()):
        copy = out / path.relative_to(source)
        if path.parent == source and path.name in ("config.json", "generation_config.json"):
            ours, theirs = (json.loads(each.read_text()) for each in (copy, path))
            ours.pop("quantization_config", None)
            changed = {
                key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)
            }
            assert not changed and ours.keys() == theirs.keys(), f"{path.name}: {sorted(changed)}"
        elif path.name != "model.safetensors":
            assert copy.read_bytes() == path.read_bytes(), path.name


def _unpack(model):
    """What the first call of the model would do."""
    if hasattr(model, "ct_decompress_hook"):
        model.hf_quantizer.compressor.decompress_model(model)


def _candidates(config):
    def noise(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def field(*names, default):
        parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
        found = (getattr(part, name, None) for part in parts for name in names)
        return next((value for value in found if value), default)

    size = field("image_size", default=64)
    height, width = size[-2:] if isinstance(size, list | tuple) else (size, size)
    channels, bins = field("num_channels", default=3), field("num_mel_bins", default=80)
    text, frames = {"input_ids": TOKENS % 32}, field("max_source_positions", default=32)
    if type(height) is int and height <= 1024:
        image = {"pixel_values": noise(1, channels, height, width)}
        yield from (image | text, image, image | {"decoder_input_ids": TOKENS % 32})
    for sound in (
        {"input_values": noise(1, 4000)},
        {"input_features": noise(1, bins, 2 * min(frames, 1500))},
        {"input_features": noise(1, 64, bins)},
    ):
        yield from (sound | {"decoder_input_ids": TOKENS % 32}, sound)
    yield from (text | {"decoder_input_ids": TOKENS % 32}, text)


def _outputs(model, inputs):
    torch.manual_seed(0)  # Some models draw masks or noise even in eval mode.
    with torch.no_grad():
        return model(**inputs)[0]


def _first_that_runs(model):
    for inputs in _candidates(model.config):
        try:
            if isinstance(result := _outputs(model, inputs), torch.Tensor):
                return inputs, result
        except Exception:
            continue
    return None, None
