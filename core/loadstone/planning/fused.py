"""The layers that serving engines fuse into one matrix, which has room for only one scheme."""

_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_FIRST = {name: names[0] for names in _FUSED for name in names}


def fused_name(name: str) -> str:
    """A name that is the same for the weights that are fused, and for no others."""
    return ".".join(_FIRST.get(part, part) for part in name.split("."))
