"""The flags that several commands share, declared once."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from loadstone.base.errors import OptionError
from loadstone.base.quantization import Quantization

Source = Annotated[
    str, typer.Argument(help="A Hub id, folder, file, glob or URL.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Tp = Annotated[int | None, typer.Option(min=1, help="Split the model over this many ranks.")]
Options = dict[str, Any]

Flags = dict[str, tuple[Any, str]]

SOURCE_FLAGS: Flags = {
    "revision": (str, "A branch, tag or commit of a Hub repository."),
    "subfolder": (str, "The folder within the source."),
    "variant": (str, "Read such files as model.fp16.safetensors."),
    "cache_dir": (str, "The Hub cache to use."),
    "token": (str, "A Hub token; by default HF_TOKEN or the saved login."),
    "local_files_only": (bool, "Use only what is in the cache."),
    "checkpoint_sharding": (str, "layer, tp or fsdp, if the files are ambiguous."),
}
PRECISION_FLAGS: Flags = {
    "quantize": (str, "A scheme, such as int4, int8, nf4, fp8, mxfp4 or nvfp4."),
    "dequantize": (bool, "Make a quantized checkpoint, or a QLoRA adapter's base, dense."),
    "group_size": (int, "The inputs that share one scale."),
    "skip": (list[str], "A glob of modules to leave dense. Repeatable."),
    "towers": (bool, "Quantize vision and audio towers and their projectors too."),
    "scheme": (list[str], "GLOB=SCHEME: another scheme for some modules. Repeatable."),
    "embeddings": (bool, "Quantize the embedding and the head too."),
    "calibrate": (str, "self, or a .txt or .jsonl file to calibrate on."),
    "effort": (str, "full for GPTQ, or quick for a search of scales alone."),
    "calibration_tokens": (int, "By default 8192, or 2048 for the quick effort."),
    "max_bytes": (int, "The model's size, within which each module's width is chosen."),
    "lora": (list[str], "A peft adapter's id or path. Repeatable."),
    "dtype": (str, "float32, bfloat16 or float16; by default the checkpoint's."),
}
MODEL_FLAGS: Flags = {
    "layout": (str, "The checkpoint's layout; detected by default."),
    "model_class": (str, "A transformers model class or Auto class."),
    "config": (str, "A config's id or path, or overrides as a JSON object."),
    "vocab_size": (int, "Grow the vocabulary to at least this many tokens."),
    "allow_missing": (list[str], "A glob of parameters that may be initialised. Repeatable."),
    "trust_remote_code": (bool, "Let Python files that come with the checkpoint run."),
}
DEVICE_FLAGS: Flags = {
    "device": (str, "Where to load the model; by default the best device present."),
    "attn_implementation": (str, "Such as sdpa or eager."),
    "round_activations": (bool, "Let kernels round inputs to int8; by default with 16-bit dtypes."),
}
PLACEMENT_FLAGS: Flags = {
    "device_map": (str, "auto, balanced, balanced_low_0, sequential, or a JSON object."),
    "max_memory": (list[str], "PLACE=SIZE, such as 0=20GiB or cpu=8GiB. Repeatable."),
    "offload_folder": (str, "Where to keep converted weights that go to the disk."),
}
_SPELLINGS = {
    "layout": ["--layout", "--from-layout"],
    "round_activations": ["--round-activations/--no-round-activations"],
}
# The flags that set a field of `Quantization`.
_DETAILS = {
    **{name: name for name in ("group_size", "skip", "towers", "embeddings")},
    **{name: name for name in ("effort", "calibration_tokens", "max_bytes")},
    "scheme": "schemes",
    "calibrate": "calibration",
}


def with_options(*groups: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace a command's ``options`` argument with flags, and gather those into it."""
    flags = {name: flag for group in groups for name, flag in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def front(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            command(options=_as_options(given), **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]
        parameters = [*own, *(_parameter(name, *flag) for name, flag in flags.items())]
        front.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        front.__annotations__ = {each.name: each.annotation for each in parameters}
        return front

    return decorate


def _parameter(name: str, kind: Any, text: str) -> inspect.Parameter:
    flags = _SPELLINGS.get(name, ["--" + name.replace("_", "-")])
    option = typer.Option(*flags, help=text, show_default=False)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def _as_options(given: Options) -> Options:
    options = {name: value for name, value in given.items() if value is not None}
    details = {field: options.pop(flag) for flag, field in _DETAILS.items() if flag in options}
    if details:
        if "quantize" not in options:
            flags = [
                f"--{flag.replace('_', '-')}" for flag in _DETAILS if given.get(flag) is not None
            ]
            raise OptionError(f"Without --quantize, there is no use for {' or '.join(flags)}.")
        details["schemes"] = [each.rpartition("=")[::2] for each in details.get("schemes", ())]
        if not all(map(all, details["schemes"])):
            raise OptionError("--scheme must be GLOB=SCHEME, such as down_proj=int8.")
        options["quantize"] = Quantization(options["quantize"], **details)
    for name in ("config", "device_map"):
        if options.get(name, "").lstrip().startswith("{"):
            try:
                options[name] = json.loads(options[name])
            except ValueError as error:
                raise OptionError(
                    f"--{name.replace('_', '-')} is not valid JSON: {error}."
                ) from error
    if "max_memory" in options:
        options["max_memory"] = dict(each.rpartition("=")[::2] for each in options["max_memory"])
        if "" in options["max_memory"]:
            raise OptionError("--max-memory must be PLACE=SIZE, such as cpu=8GiB.")
    return options
