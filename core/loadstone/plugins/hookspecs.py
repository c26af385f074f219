"""The hooks: six that shape a load, and one for writing its result.

No hook moves weights: each describes something, and the core gathers the answers into a plan.
Every implementation is called, with the same arguments, and may leave out those that it does not
need. It returns None to pass, one answer, or several as a list or by ``yield``.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import pluggy

if TYPE_CHECKING:
    from typing import TypeAlias

    import torch

    from loadstone.base.request import LoadRequest
    from loadstone.checkpoint import Checkpoint, FileFormat
    from loadstone.devices.backend import Backend, DeviceKind
    from loadstone.files.folder import Folder
    from loadstone.lowbit.encoding import Encoding
    from loadstone.plugins.layout import Layout, Step
    from loadstone.plugins.output import OutputFormat
    from loadstone.plugins.param import Param
    from loadstone.plugins.quantizer import Quantizer
    from loadstone.plugins.strategy import ModelChange, Shard

T = TypeVar("T")
Answers: TypeAlias = T | Iterable[T] | None

PROJECT = "loadstone"

hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def select_device(device: str, request: LoadRequest) -> Answers[DeviceKind | Backend]:
    """Offer devices. Called first, and again when a low-bit model is moved.

    `device` is ``"auto"``, a name such as ``"cuda"``, a name with an index, or a bare index,
    after ``LOADSTONE_DEVICE`` has been applied.

    Answer your `DeviceKind` whatever was asked for: the core matches its name, picks the index,
    and lists it in ``loadstone plugins``. Or answer a finished `Backend`, only if `device` means
    yours and it is present; if it was named and is absent, raise `OptionError` and say why.

    Of those that can serve the request, the highest priority wins. A tie between two plugins is an
    error that names both.
    """


@hookspec
def resolve_checkpoint(
    source: str, request: LoadRequest
) -> Answers[Checkpoint | Folder | FileFormat]:
    """Say where `source` is, or how files are read. Only headers may be read.

    Answer a `Folder` if `source` names a place with files in it, or a whole `Checkpoint` if its
    tensors do not come from files. Answer a `FileFormat`, whatever the source, to make that
    format readable from every place.

    Of the folders and checkpoints the highest priority wins (a checkpoint has 0), and a tie is an
    error. The core picks one set of weight files in that folder and reads it with its format.
    """


@hookspec
def adapt_state_dict(checkpoint: Checkpoint, request: LoadRequest) -> Answers[Layout | Step]:
    """Offer layouts, and steps that extend them. Called before the model is built.

    Answer your layouts whatever the checkpoint, so that ``layout=`` can force one and errors can
    list them. The core uses the layout of highest priority that detects the checkpoint, then the
    layouts that it chains to. A step answered alone joins the layout that it names, or all.
    Two layouts of one name are an error, and so are two steps of one name that would both run.
    """


@hookspec
def quantize(request: LoadRequest) -> Answers[Quantizer]:
    """Offer quantizers. Called when ``quantize=`` is given, before the source is opened.

    Answer yours whatever was asked for, so that an unknown name can list the valid ones. The core
    picks the one that the request names, and asks it for each linear weight's encoding.
    """


@hookspec
def shard_param(
    param: Param,
    encoding: Encoding | None,
    model: torch.nn.Module,
    request: LoadRequest,
    state: dict[str, Any],
) -> Answers[Shard]:
    """Say which part of `param` the rank ``request.rank`` of ``request.world_size`` holds.

    Called once for each parameter and saved buffer, with the model on the meta device. A cut
    across the inputs of an encoded weight must fall on a multiple of ``encoding.column_unit``.
    With no answer the rank holds the whole. `state` is what your `wrap_model` left in it.

    Two answers are an error, unless just one of them is `Shard.gathered`. The other then comes
    first, and the hook is called again, with the shape that is left, for the gathered one.
    """


@hookspec
def wrap_model(
    model: torch.nn.Module,
    params: Sequence[Param],
    backend: Backend,
    request: LoadRequest,
    state: dict[str, Any],
) -> Answers[ModelChange]:
    """Describe changes to the module tree. `model` is on the meta device: do not change it here.

    It is called before `shard_param`, and `params` are all those that will be asked about. Under a
    strategy, attached adapters are in the model already, and it is a ``PeftModel``.

    `state` is an empty dict of your plugin's own. What you put in it, such as which layers to
    split, your `shard_param` receives for the same plan.

    All the changes are applied, after low-bit modules are in place, in the order of their stages
    and within a stage in the order of the plugins' names. `loadstone.plan` lists them and applies
    none. A strategy that was asked for and that no change delivers is an error.
    """


@hookspec
def export_model(target: str) -> Answers[OutputFormat]:
    """Offer kinds of files to write. Called by `convert` and `save`, before any weight is read.

    Answer yours whatever the `target`. The core picks the one whose suffix the target has, and a
    tie in priority is an error. A target with no such suffix is a Hugging Face folder.
    """
