"""Sizes and dtypes as people read them."""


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
