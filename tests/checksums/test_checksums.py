"""A checksum that is at hand is checked, and a folder that was only edited still loads."""

import copy
import hashlib
import json
import pickle
import random
import shutil
import zipfile
import zlib

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import loadstone
from loadstone import CheckpointError, LocalFile
from loadstone.base.request import LoadRequest
from loadstone.checksums import manifest
from loadstone.checksums.known import KnownChecksums
from loadstone.checksums.stamp import BLANK_STAMP
from loadstone.execution import block_reader
from loadstone.sources import verification
from tests.models import assert_identical, edit_json, reference, saved

WEIGHTS = "model.safetensors"
DAMAGED = "(safetensors|bin|distcp).* is (cut off or )?damaged"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def spoil(path, tensor):
    """Change the lowest bit of a value in the middle of a tensor."""
    values = tensor.detach().numpy().tobytes()
    flip(path, path.read_bytes().index(values) + len(values) // 8 * 4)


def problems(source):
    request = LoadRequest(source, progress=False)
    return verification.verify(loadstone.open_checkpoint(source), request).problems


def with_sha256_alone(folder):
    """The folder with no stamp and no CRCs, and with its header padded as Loadstone pads it."""
    data = (folder / WEIGHTS).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end]) | {"__metadata__": {"format": "pt"}}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    (folder / WEIGHTS).write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    names = WEIGHTS, "config.json"
    hashes = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names}
    (folder / "loadstone.json").write_text(json.dumps({"format_version": 1, "sha256": hashes}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return reference(saved(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return reference(saved(tmp_path_factory.mktemp("other"), seed=1))


@pytest.fixture
def write(model, tmp_path, monkeypatch):
    """Writes the model with one kind of checksum, and returns the file of its weights."""
    monkeypatch.setattr(manifest, "_BLOCK_BYTES", 50_001)
    folder = tmp_path / "source"

    def write(kind):
        if kind in ("crc32", "sha256"):
            loadstone.save(model, folder)
            if kind == "sha256":
                with_sha256_alone(folder)
            return folder / WEIGHTS
        if kind == "list":
            model.save_pretrained(folder)
            digest = hashlib.md5((folder / WEIGHTS).read_bytes()).hexdigest()
            (folder / "checklist.chk").write_text(f"{digest}  {WEIGHTS}\n")
            return folder / WEIGHTS
        model.config.save_pretrained(folder)
        if kind == "distributed":
            dcp.save(model.state_dict(), checkpoint_id=folder, no_dist=True)
            return next(folder.glob("*.distcp"))
        path = folder / "pytorch_model.bin"
        torch.save(model.state_dict(), path)
        if kind == "zipped again":
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, data)
        return path

    return write


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["crc32", "sha256", "list", "zip", "zipped again", "distributed"])
def test_one_wrong_bit_is_refused_by_whatever_reads_it(write, model, tmp_path, kind):
    path = write(kind)
    folder = path.parent
    assert_identical(loadstone.load(folder), model)
    assert problems(folder) == []
    spoil(path, model.model.layers[1].mlp.up_proj.weight)
    for read in (
        lambda: loadstone.load(folder),
        lambda: loadstone.load(folder, quantize="int4", dtype="bfloat16"),
        lambda: loadstone.load_into(copy.deepcopy(model), folder),
        lambda: loadstone.open_checkpoint(folder).read(),
        lambda: loadstone.convert(folder, tmp_path / "copy"),
    ):
        with pytest.raises(CheckpointError, match=DAMAGED):
            read()
    assert not (tmp_path / "copy" / WEIGHTS).exists()
    assert [path.name in problem for problem in problems(folder)] == [True]


@pytest.mark.parametrize("at", [6000, 50_000, 50_001, -1])
def test_every_part_of_a_saved_file_is_covered(write, at):
    flip(path := write("crc32"), at)
    with pytest.raises(CheckpointError, match=DAMAGED):
        loadstone.load(path)


def test_a_header_that_is_damaged_and_still_valid_is_refused(write):
    path = write("crc32")
    data = bytearray(path.read_bytes())
    first, second = data.index(b"0.mlp.up_"), data.index(b"1.mlp.up_")
    data[first], data[second] = data[second], data[first]
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=DAMAGED):
        loadstone.load(path.parent)


@pytest.mark.parametrize("kind", ["crc32", "zip"])
def test_crcs_are_taken_in_the_pass_that_reads(write, reads, kind):
    path = write(kind)
    reads.clear()
    loadstone.load(path.parent)
    assert sum(size for name, _, size in reads if name == path.name) < 1.1 * path.stat().st_size


def test_blocks_that_are_converted_from_a_mapping_are_checked(write, model, monkeypatch):
    monkeypatch.setattr(block_reader, "_LARGE_BYTES", 0)
    spoil(path := write("zip"), model.lm_head.weight)
    with pytest.raises(CheckpointError, match=DAMAGED):
        loadstone.load(path.parent, mmap=True, dtype="float16")


@pytest.mark.parametrize("sound", [True, False])
def test_reads_in_any_order_with_gaps_and_overlaps_give_zlibs_crc(tmp_path, sound):
    chance = random.Random(0)
    (tmp_path / "file").write_bytes(data := chance.randbytes(5000))
    for _ in range(50):
        file = LocalFile(tmp_path / "file")
        file.expect_crc32(100, 4000, zlib.crc32(data[100:4100]) ^ (not sound), "wrong")
        file.crc_checker.strict = False
        for _ in range(chance.randrange(12)):
            starts = chance.sample(range(4000), chance.choice([1, 1, 3]))
            file.read_checked([(at, memoryview(bytearray(chance.randrange(999)))) for at in starts])
        [crc_range] = file.crc_checker.ranges
        crc_range.check(file.crc32)
        assert crc_range.matches is sound


def test_the_manifest_holds_ordinary_crcs_and_the_file_an_ordinary_header(write, model):
    path = write("crc32")
    data, record = path.read_bytes(), json.loads(path.with_name("loadstone.json").read_text())
    assert record["sha256"][WEIGHTS] == hashlib.sha256(data).hexdigest()
    crcs = [zlib.crc32(data[at : at + 50_001]) for at in range(0, len(data), 50_001)]
    listed = record["contents"][record["sha256"][WEIGHTS]]["crc32"].split()
    assert [int(each, 16) for each in listed] == crcs
    assert_identical(reference(path.parent), model)


@pytest.mark.parametrize("kind", ["crc32", "sha256"])
def test_weights_that_transformers_saved_over_are_not_damage(write, other, tmp_path, kind):
    folder = write(kind).parent
    other.save_pretrained(folder)
    assert (folder / "loadstone.json").exists()
    assert_identical(loadstone.load(folder), other)
    loadstone.convert(folder, tmp_path / "copy")
    assert_identical(reference(tmp_path / "copy"), other)


def test_weights_copied_from_another_saved_folder_are_not_damage(write, other, tmp_path):
    loadstone.save(other, tmp_path / "other")
    shutil.copyfile(tmp_path / "other" / WEIGHTS, path := write("crc32"))
    assert_identical(loadstone.load(path.parent), other)


@pytest.mark.parametrize("kind", ["crc32", "sha256"])
def test_an_edited_config_is_no_damage_and_hides_none(write, model, tmp_path, kind):
    folder = write(kind).parent
    edit_json(folder / "config.json", use_cache=False)
    loadstone.convert(folder, tmp_path / "copy")
    assert not loadstone.load(folder).config.use_cache
    spoil(folder / WEIGHTS, model.lm_head.weight)
    with pytest.raises(CheckpointError, match="delete loadstone.json"):
        loadstone.load(folder)
    (folder / "loadstone.json").unlink()
    assert not torch.equal(loadstone.load(folder).lm_head.weight, model.lm_head.weight)


def test_a_list_is_utf8_with_or_without_a_bom(write, model):
    path = write("list")
    listing = path.with_name("checklist.chk")
    text = listing.read_text()
    listing.write_text(text, "utf-16")
    with pytest.raises(CheckpointError, match="checklist.chk is not UTF-8"):
        loadstone.load(path.parent)
    listing.write_text(text, "utf-8-sig", newline="\r\n")
    assert_identical(loadstone.load(path.parent), model)
    assert not problems(path.parent)
    spoil(path, model.lm_head.weight)
    with pytest.raises(CheckpointError, match=DAMAGED):
        loadstone.load(path.parent)


def test_a_list_that_is_older_than_a_save_is_passed_over(write, other, tmp_path):
    folder = write("list").parent
    loadstone.save(other, folder)
    loadstone.convert(folder, tmp_path / "copy")
    assert_identical(loadstone.load(folder), other)


@pytest.mark.parametrize("kind", ["crc32", "sha256", "zip"])
@pytest.mark.parametrize("then", ["nothing", "deleted", "copied"])
def test_a_model_mapped_from_a_damaged_file_is_not_saved(write, model, tmp_path, kind, then):
    spoil(path := write(kind), model.lm_head.weight)
    mapped = loadstone.load(path.parent, mmap=True)
    if then == "deleted":
        path.unlink()
    with pytest.raises(CheckpointError, match=f"so it is not saved.*{DAMAGED}"):
        loadstone.save(copy.deepcopy(mapped) if then == "copied" else mapped, tmp_path / "copy")
    assert not (tmp_path / "copy" / WEIGHTS).exists()


def test_a_mapped_model_that_has_trained_is_saved_and_pickled(write, tmp_path):
    mapped = loadstone.load(write("crc32").parent, mmap=True)
    mapped.lm_head.weight.data += 1
    assert b"checksums" not in pickle.dumps(mapped)
    loadstone.save(mapped, tmp_path / "copy")
    assert_identical(reference(tmp_path / "copy"), mapped)


def test_a_model_that_no_longer_maps_its_file_is_saved_after_that_is_cut_off(write, tmp_path):
    path = write("crc32")
    moved = loadstone.load(path.parent, mmap=True).double()
    path.write_bytes(b"")
    loadstone.save(moved, tmp_path / "copy")
    written = safetensors.torch.load_file(tmp_path / "copy" / WEIGHTS)
    torch.testing.assert_close(written, moved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("merge", [True, False])
def test_an_adapter_is_checked_too(write, model, tmp_path, merge):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted, folder = peft.get_peft_model(copy.deepcopy(model), config), tmp_path / "adapter"
    adapted.save_pretrained(folder)
    path = folder / "adapter_model.safetensors"
    (folder / "SHA256SUMS").write_text(
        f"{hashlib.sha256(path.read_bytes()).hexdigest()} *{path.name}"
    )
    base = write("crc32").parent
    loadstone.load(base, lora=folder, merge_lora=merge)
    flip(path, -4)
    with pytest.raises(CheckpointError, match="adapter_model.safetensors is damaged"):
        loadstone.load(base, lora=folder, merge_lora=merge)


def test_verify_checks_the_training_state_that_a_load_skips(model, tmp_path):
    moment, path = torch.randn(999), tmp_path / "last.ckpt"
    torch.save({"state_dict": model.state_dict(), "optimizer": {"state": moment}}, path)
    spoil(path, moment)
    assert_identical(loadstone.load(path, config=model.config), model)
    assert ["checksum" in problem for problem in problems(path)] == [True]


def test_a_torch_file_without_crcs_loads(model, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(model.state_dict(), tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_identical(loadstone.load(tmp_path / "model.pt", config=model.config), model)


def test_a_file_to_be_copied_may_be_edited_but_not_damaged(llama):
    (llama / "head").mkdir()
    paths = {name: llama / name for name in ("notes.json", "spiece.model", f"head/{WEIGHTS}")}
    notes, pieces, head = paths.values()
    notes.write_text('{"a": 1}')
    pieces.write_bytes(b"pieces")
    safetensors.torch.save_file({"weight": torch.randn(9)}, head, BLANK_STAMP)
    (llama / "loadstone.json").write_text(json.dumps(manifest.manifest_of(paths)))

    def check():
        known = KnownChecksums(loadstone.open_checkpoint(llama).folder)
        for name in paths:
            known.check_file(name)

    for path, edited in [
        (notes, b'{"a": 2}'),
        (pieces, b"other pieces"),
        (head, safetensors.torch.save({"weight": torch.randn(9)})),
    ]:
        size = path.stat().st_size
        path.write_bytes(path.read_bytes()[: size // 2].ljust(size, b"\0"))
        with pytest.raises(CheckpointError, match=f"{path.name} is damaged"):
            check()
        path.write_bytes(edited)
        check()


def outcome(folder, strategy):
    try:
        loadstone.load(folder, strategy=strategy)
    except loadstone.LoadstoneError as error:
        return str(error)
    return "loaded"


@pytest.mark.parametrize(
    ("kind", "strategy"), [("crc32", "fsdp"), ("zip", "tp"), ("sha256", "fsdp"), ("crc32", "ddp")]
)
def test_ranks_check_a_file_between_them(write, model, ranks, kind, strategy):
    path = write(kind)
    assert ranks(2).run(outcome, path.parent, strategy) == ["loaded", "loaded"]
    spoil(path, model.model.layers[1].mlp.down_proj.weight)
    assert all("damaged" in said for said in ranks(2).run(outcome, path.parent, strategy))
