"""The names that a pickle may use, and the inert records that stand in for them.

Nothing named here is ever imported or called. The lists decide only which files are refused as
needing code, rather than read with a part left out.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeGuard

import torch

from loadstone import CheckpointError

MAX_DIMS = 32
MAX_TENSORS = 1_000_000
_MAX_KEY = 4096


@dataclass(frozen=True, slots=True, repr=False)
class Global:
    """A class, function or constant that a pickle names."""

    name: str


# There is no generated comparison or repr, since the contents may be cyclic or exponentially large.
@dataclass(slots=True, eq=False, repr=False)
class Call:
    """An object that the pickle would have built by calling `name`."""

    name: str
    args: tuple[object, ...]
    state: object = None

    @property
    def kind(self) -> str:
        """The name without its module, since torch moves classes between modules."""
        return self.name.rpartition(".")[2]

    @property
    def fields(self) -> dict[object, object]:
        """The attributes, whether the class keeps them in a dict or in slots."""
        match self.state:
            case (dict(fields)) | (_, dict(fields)) | (dict(fields), None):
                return fields
        return {}


def _qualify(module: str, names: str) -> set[str]:
    return {f"{module}.{name}" for name in names.split()}


STORAGE_DTYPES = {
    "torch.storage.UntypedStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ShortStorage": torch.int16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.QInt8Storage": torch.qint8,
    "torch.QInt32Storage": torch.qint32,
    "torch.QUInt8Storage": torch.quint8,
    "torch.QUInt4x2Storage": torch.quint4x2,
    "torch.QUInt2x4Storage": torch.quint2x4,
}
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}

MAPPINGS = (
    _qualify("collections", "OrderedDict defaultdict")
    | _qualify("builtins", "dict")
    | _qualify("easydict", "EasyDict")
    | _qualify("lightning.fabric.utilities.data", "AttributeDict")
    | _qualify("lightning_fabric.utilities.data", "AttributeDict")
    | _qualify("lightning.pytorch.utilities.parsing", "AttributeDict")
    | _qualify("pytorch_lightning.utilities.parsing", "AttributeDict")
)
TENSORS = _qualify("torch._tensor", "_rebuild_from_type _rebuild_from_type_v2") | _qualify(
    "torch._utils",
    """_rebuild_tensor _rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter
    _rebuild_parameter_with_state _rebuild_wrapper_subclass _rebuild_qtensor
    _rebuild_sparse_tensor _rebuild_sparse_csr_tensor _rebuild_nested_tensor
    _rebuild_meta_tensor_no_storage _rebuild_device_tensor_from_cpu_tensor
    _rebuild_device_tensor_from_numpy _rebuild_xla_tensor""",
)
_DATA = (
    _qualify("torch", "Size Tensor device per_tensor_affine per_channel_affine")
    | _qualify("torch", "per_channel_affine_float_qparams")
    | _qualify("torch.nn.parameter", "Parameter Buffer")
    | _qualify("torch.serialization", "_get_layout")
    | _qualify("torch.torch_version", "TorchVersion")
    | _qualify("builtins", "bool bytearray bytes complex float frozenset getattr int list long")
    | _qualify("builtins", "object range set slice str tuple unicode xrange")
    | _qualify("collections", "Counter deque")
    | _qualify("datetime", "date datetime time timedelta timezone")
    | _qualify("numpy", "dtype ndarray")
    | _qualify("numpy.core.multiarray", "_reconstruct scalar")
    | _qualify("numpy._core.multiarray", "_reconstruct scalar")
    | _qualify("numpy.core.numeric", "_frombuffer")
    | _qualify("numpy._core.numeric", "_frombuffer")
    | _qualify("deepspeed.runtime.fp16.loss_scaler", "LossScaler DynamicLossScaler")
    | _qualify("deepspeed.runtime.zero.config", "ZeroStageEnum")
    | {"_codecs.encode", "_io.BytesIO", "argparse.Namespace", "decimal.Decimal"}
    | {"fractions.Fraction", "types.SimpleNamespace", "typing.Any", "uuid.UUID"}
)
# Families of plain records, whose members differ from one version to the next.
_DATA_PREFIXES = (
    "omegaconf.",
    "pathlib.",
    "torch.distributed._mesh_layout.",
    "torch.distributed._shard.",
    "torch.distributed._tensor.",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed.checkpoint.metadata.",
    "torch.distributed.device_mesh.",
    "torch.distributed.remote_device.",
    "torch.distributed.tensor.",
)
_KNOWN = {*STORAGE_DTYPES, *DTYPES, *MAPPINGS, *TENSORS, *_DATA}


def find_global(module: str, name: str, where: str) -> Global:
    """The record for a name in a pickle, unless only running code could give it a meaning."""
    # Python 2 had another name for builtins, and early torch a storage class for each device.
    module = {"__builtin__": "builtins", "torch.cuda": "torch"}.get(module, module)
    full = f"{module[:200]}.{name[:200]}"
    if full in _KNOWN or full.startswith(_DATA_PREFIXES):
        return Global(full)
    raise needs_code_error(full, where)


def needs_code_error(name: str, where: str) -> CheckpointError:
    return CheckpointError(
        f"{where} is a pickle that needs the code {name!r}, and no code from a weight file is run. "
        "If you trust the file, open it with torch.load(weights_only=False) and save the model's "
        "state_dict() alone."
    )


def damaged(where: str, cause: str) -> CheckpointError:
    return CheckpointError(f"{where} is cut off or damaged: {cause}. Download or copy it again.")


def check_limit(where: str, used: int, limit: int, what: str) -> None:
    if used > limit:
        raise CheckpointError(f"{where} is past the limit of {limit:,} {what}.")


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 62


def is_key(value: object) -> TypeGuard[str]:
    """Whether this is a string short enough to compare as often as a pickle may repeat it."""
    return isinstance(value, str) and len(value) <= _MAX_KEY


def parse_dims(value: object) -> tuple[int, ...] | None:
    """A shape, strides or offsets; None if `value` cannot be one."""
    if isinstance(value, tuple | list) and len(value) <= MAX_DIMS and all(map(is_count, value)):
        return tuple(value)
    return None
