"""The keywords of transformers and ipex-llm that choose a dtype or a quantization."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from loadstone.base.errors import OptionError
from loadstone.base.quantization import Quantization
from loadstone.base.request import parse_dtype

_DTYPES = ("fp16", "bf16", "fp32")
_SCHEMES = {"sym_int4": "int4", "sym_int8": "int8"}
#: The nearest scheme to a method whose own rounding needs its library.
_ALTERNATIVES = {"fp8": "'fp8'", "fbgemm_fp8": "'fp8'", "mxfp4": "'mxfp4'", "eetq": "'int8'"}
_CALIBRATED = "Quantization('int4', calibration='self')"

KEYWORDS = (
    "dtype",
    "torch_dtype",
    "quantization_config",
    "quantize",
    "dequantize",
    "load_in_4bit",
    "load_in_8bit",
    "load_in_low_bit",
    "modules_to_not_convert",
)


def one_of(asked: Mapping[str, Any]) -> Any:
    """The value of an option that has several spellings."""
    given = {name: value for name, value in asked.items() if value not in (None, "auto")}
    values = list(given.values())
    if any(value != values[0] for value in values):
        raise OptionError(f"{' and '.join(given)} contradict each other. Give only one.")
    return values[0] if values else None


def precision_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """`load`'s options for some of the `KEYWORDS`."""
    low_bit = given.get("load_in_low_bit")
    is_dense = low_bit in _DTYPES
    dtypes = {name: given.get(name) for name in ("dtype", "torch_dtype")}
    dtypes["load_in_low_bit"] = low_bit if is_dense else None
    dtype = one_of({name: parse_dtype(each) for name, each in dtypes.items()})
    configured, dequantize = _from_config(given.get("quantization_config"))
    scheme = one_of(
        {
            "quantize": given.get("quantize"),
            "quantization_config": configured,
            "load_in_4bit": "int4" if given.get("load_in_4bit") else None,
            "load_in_8bit": "int8" if given.get("load_in_8bit") else None,
            "load_in_low_bit": None if is_dense else _SCHEMES.get(str(low_bit), low_bit),
        }
    )
    if scheme is not None and is_dense:
        raise OptionError(
            f"load_in_low_bit={low_bit!r} asks for dense weights, and another option for low-bit "
            "ones. Give only one, and use torch_dtype= for the dtype of a low-bit model."
        )
    skip = _without_head(given.get("modules_to_not_convert"))
    if scheme is not None:
        scheme = scheme if isinstance(scheme, Quantization) else Quantization(scheme)
        scheme = dataclasses.replace(scheme, skip=[*scheme.skip, *skip])
    dequantize = is_dense or dequantize or given.get("dequantize", False)
    return {"dtype": dtype or "auto", "quantize": scheme, "dequantize": dequantize}


def _without_head(modules: Any) -> list[str]:
    """Scripts name lm_head whatever the model, and a head stays dense anyway."""
    return [name for name in Quantization(skip=modules or ()).skip if name != "lm_head"]


def _from_config(config: Any) -> tuple[Quantization | None, bool]:
    """What a ``quantization_config`` asks for, as ``quantize=`` and ``dequantize=``."""
    if config is None:
        return None, False
    # A config's own `to_dict` leaves out what only guides a load, such as `dequantize`.
    fields = config if isinstance(config, Mapping) else getattr(config, "__dict__", {})
    fields = {str(key).lstrip("_"): value for key, value in fields.items()}
    if fields.get("dequantize") or fields.get("run_compressed") is False:
        return None, True
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return _from_bitsandbytes(fields), False
    method = getattr(fields.get("quant_method"), "value", fields.get("quant_method"))
    if method == "bitsandbytes":
        raise OptionError("quantization_config sets neither load_in_4bit nor load_in_8bit.")
    raise OptionError(
        f"quantization_config asks for {method or 'an unnamed method'}, whose rounding Loadstone "
        "does not have. A checkpoint that is quantized already needs no such keyword. For a dense "
        f"one, pass quantize={_ALTERNATIVES.get(str(method), _CALIBRATED)} instead."
    )


def _from_bitsandbytes(fields: Mapping[str, Any]) -> Quantization:
    if fields.get("load_in_8bit") and fields.get("llm_int8_has_fp16_weight"):
        raise OptionError(
            "llm_int8_has_fp16_weight keeps the weights dense. Leave quantization_config out."
        )
    scheme = "bnb_int8"
    if fields.get("load_in_4bit"):
        double = "_double" if fields.get("bnb_4bit_use_double_quant") else ""
        scheme = f"bnb_{fields.get('bnb_4bit_quant_type', 'fp4')}{double}"
    skip = _without_head(fields.get("llm_int8_skip_modules"))
    return Quantization(scheme, skip=skip, towers=True)
