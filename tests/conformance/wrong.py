"""Plugins with one fault each. test_wrong_plugins.py runs the test that each class names."""

import dataclasses
from pathlib import Path

import pytest
import torch

import loadstone
from loadstone import (
    Backend,
    DeviceKind,
    FileFormat,
    Folder,
    Layout,
    LocalFile,
    ModelChange,
    Packing,
    Quantizer,
    Region,
    Shard,
    Step,
    SymmetricInt,
    hookimpl,
)
from loadstone.testing import BackendSuite, LayoutSuite, QuantizerSuite, SourceSuite, StrategySuite
from tests.llamas import write

CPU = torch.device("cpu")


def plugin(**hooks):
    return type("Wrong", (), {name: staticmethod(hookimpl(f)) for name, f in hooks.items()})()


def layout(change=lambda name, tensor: tensor, keep=lambda name: True, detect=None):
    def apply(tensors, context):
        return {n.removeprefix("x."): change(n, t) for n, t in tensors.items() if keep(n)}

    detect = detect or (lambda tensors: "x.lm_head.weight" in tensors)
    answer = Layout("x", detect=detect, steps=[Step("x", apply)])
    return plugin(adapt_state_dict=lambda: answer)


class Prefixed(LayoutSuite):
    layout = "x"

    @pytest.fixture
    def source(self, model, tmp_path):
        write(tmp_path / "model.safetensors", model.state_dict(prefix="x."))
        model.config.save_pretrained(tmp_path)
        return tmp_path


class LayoutTransposes(Prefixed):
    plugin = layout(lambda name, tensor: tensor.T if "o_proj" in name else tensor)
    fails = "test_the_loaded_model_is_the_one_written", "o_proj.weight has other values"


class LayoutReads(Prefixed):
    plugin = layout(lambda name, tensor: tensor.read())
    fails = "test_steps_read_no_weights", "Planning read x.lm_head.weight"


class LayoutDrops(Prefixed):
    plugin = layout(keep=lambda name: name.startswith("x."))
    fails = "test_an_unknown_tensor_is_not_dropped_silently", "vanished"


class LayoutClaimsAll(Prefixed):
    plugin = layout(detect=lambda tensors: True)
    fails = "test_other_loads_are_left_alone", "'safetensors', 'x'"


class LayoutInvents(Prefixed):
    plugin = plugin(
        adapt_state_dict=lambda: [
            layout().adapt_state_dict(),
            Step("fill", lambda tensors, context: zeros_for(context.model) | tensors, layout="x"),
        ]
    )
    fails = "test_a_missing_tensor_is_an_error", "is accepted without"


def zeros_for(model):
    return {name: torch.zeros(tensor.shape) for name, tensor in model.state_dict().items()}


class Place(Folder):
    def __init__(self, source, kind):
        self.name, self.kind, self.files = source, kind, {}

    def names(self):
        return [path.name for path in Path(self.name.removeprefix("xx://")).iterdir()]

    def file(self, name):
        return self.files.setdefault(name, self.kind(Path(self.name.removeprefix("xx://"), name)))


def place(kind):
    return plugin(
        resolve_checkpoint=lambda source: Place(source, kind) if "xx:" in source else None
    )


class ShortReads(LocalFile):
    def read_into(self, ranges):
        super().read_into([(at, buffer[: self.size - at]) for at, buffer in ranges])


class FirstRangeOnly(LocalFile):
    def read_into(self, ranges):
        super().read_into(ranges[:1])


class Placed(SourceSuite):
    @pytest.fixture
    def source(self, model, tmp_path):
        model.save_pretrained(tmp_path)
        return f"xx://{tmp_path}"


class SourceReadsShort(Placed):
    plugin = place(ShortReads)
    fails = "test_files_are_read_by_range", "must raise CheckpointError"


class SourceSkipsRanges(Placed):
    plugin = place(FirstRangeOnly)
    fails = "test_files_are_read_by_range", "other bytes"


class SourceLeaksOsErrors(Placed):
    plugin = place(LocalFile)
    fails = "test_an_absent_source_is_a_checkpoint_error", "FileNotFoundError"


def read_whole(folder, name):
    from safetensors.torch import load

    return load(folder.file(name).read(0, folder.file(name).size))


class FormatReadsAll(SourceSuite):
    plugin = plugin(resolve_checkpoint=lambda: FileFormat("x", suffixes=[".x"], read=read_whole))
    fails = "test_a_plan_reads_headers_and_a_load_needs_no_local_file", "Planning read"

    @pytest.fixture
    def source(self, model, tmp_path):
        model.save_pretrained(tmp_path)
        (tmp_path / "model.safetensors").rename(tmp_path / "model.x")
        return tmp_path


@dataclasses.dataclass(frozen=True)
class Unscaled(Packing):
    """Its kernel forgets the scales."""

    kernel = "unscaled"

    def specs(self):
        return self.plain.specs()

    @property
    def plain(self):
        return self.encoding.canonical(self.rows, self.columns)

    def write(self, stored, start, fields):
        self.plain.write(stored, start, fields)

    def read(self, stored, start, stop):
        return self.plain.read(stored, start, stop)

    def linear(self, stored, inputs):
        return inputs.float() @ self.read(stored, 0, self.rows)["codes"].float().T


class OnX(BackendSuite):
    device = "x"


def backend(find=lambda: ["one"], **fields):
    kind = DeviceKind("x", find, lambda index: Backend("x", CPU, **fields), priority=-1)
    return plugin(select_device=lambda: kind)


class BackendKernelIsWrong(OnX):
    plugin = backend(pack=Unscaled)
    fails = "test_packings_hold_their_fields_and_multiply[int8]", "The kernel of Unscaled.*off by"


class BackendFallsBack(BackendKernelIsWrong):
    fails = "test_low_bit_weights_are_those_of_the_cpu[int4]", "unscaled failed its check"


class BackendUploadsInHalf(OnX):
    plugin = backend(upload=lambda block: block.half().to(block.dtype))
    fails = "test_dense_weights_arrive_and_compute[bfloat16]", "has other values"


class BackendHidesItsAbsence(OnX):
    plugin = backend(find=list)
    fails = "test_the_device_is_found_or_its_absence_explained", "find must list the devices"


class BackendClaimsAll(OnX):
    plugin = plugin(select_device=lambda: Backend("x", CPU, priority=-1))
    fails = "test_other_names_are_not_claimed", "only if `device` means yours"


class BackendIsMisnamed(OnX):
    plugin, device = backend(), "y"
    fails = "test_memory_is_allocated_as_asked", "offers no device named 'y'"


class WholeTensorScale(SymmetricInt):
    def encode(self, rows):
        scale = (rows.float().abs().max() / 127).bfloat16()
        return {"codes": (rows / scale).round().char(), "scales": scale.expand(len(rows), 1)}


class CutsRowsApart(SymmetricInt):
    def columns_to_read(self, start, stop, columns):
        return start, stop


class HidesNan(SymmetricInt):
    def encode(self, rows):
        return super().encode(rows.nan_to_num(0, 0, 0))


class AsX(QuantizerSuite):
    quantize, max_error = "x", 0.02


def quantizer(encoding):
    return plugin(quantize=lambda: Quantizer("x", lambda *_: encoding))


class QuantizerIsCoarse(AsX):
    plugin = quantizer(SymmetricInt(4, 32))
    fails = "test_values_survive_encoding", "at most 2.00% is allowed"


class QuantizerMixesRows(AsX):
    plugin = quantizer(WholeTensorScale(8))
    fails = "test_rows_are_encoded_independently", "has other values"


class QuantizerDependsOnTheCut(AsX):
    plugin = quantizer(CutsRowsApart(8))
    fails = "test_columns_are_cut_without_changing_values", "other values than one process"


class QuantizerHidesNan(AsX):
    plugin = quantizer(HidesNan(8))
    fails = "test_nan_and_infinity_are_refused", "DID NOT RAISE"


def strategy(shard=lambda param, request: None):
    def wrap_model(backend, request):
        def apply(model):
            loadstone.device_mesh(backend, {"x": request.world_size})

        if "x" in request.strategies:
            return ModelChange("x", apply, stage="tensor_parallel", strategy="x")
        return None

    return plugin(wrap_model=wrap_model, shard_param=shard)


def half_of_an_mlp(param, request):
    if "x" not in request.strategies or ".mlp." not in param.name:
        return None
    start = 48 * request.rank
    return Shard(Region.whole(param.shape).along(param.shape.index(96), start, start + 48))


class StrategyNeverSums(StrategySuite):
    plugin, strategy = strategy(half_of_an_mlp), "x"
    fails = "test_ranks_follow_their_plans_and_compute_the_whole_model", "logits on rank 0: off by"


class StrategyNeverAverages(StrategySuite):
    plugin, strategy, data_parallel = strategy(), "x", True
    fails = "test_a_training_step_is_that_of_one_process", "The gradient of .* is wrong"


class NotInstalled(AsX):
    plugin = "absent"
    fails = "test_values_survive_encoding", "No installed plugin is named 'absent'"
