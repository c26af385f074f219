"""Sizes and dtypes as people read them."""

import re

from loadstone.base.errors import OptionError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(i?)B|B)?\s*", re.IGNORECASE)


def parse_bytes(option: str, value: object, minimum: int = 1) -> int:
    """A number of bytes, or a size such as ``"80GiB"`` (binary) or ``"80GB"`` (decimal)."""
    if isinstance(value, int | str) and (match := _SIZE.fullmatch(str(value))):
        power = "KMGT".index(match[2].upper()) + 1 if match[2] else 0
        if (count := int(float(match[1]) * (1024 if match[3] else 1000) ** power)) >= minimum:
            return count
    raise OptionError(f"{option} must be a number of bytes or a size such as 80GiB, not {value!r}.")


def format_bytes(count: float) -> str:
    """A byte count in binary units, such as ``1.5 GiB``."""
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        count /= 1024
        if count < 1024:
            break
    return f"{count:.1f} {unit}"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


#: The name in torch of each dtype that a safetensors header can give.
SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
