"""The layers that serving engines fuse into one matrix, which has room for only one scheme."""

#: The engines' name for a fused layer, and the names of its parts.
_FUSED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("fused_qkv_a_proj_with_mqa", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
)
_FIRST = {name: names[0] for _, names in _FUSED for name in names}
_WHOLE = {name: whole for whole, names in _FUSED for name in names}


def fused_name(name: str) -> str:
    """A name that is the same for the weights that are fused, and for no others."""
    return ".".join(_FIRST.get(part, part) for part in name.split("."))


def fused_module(module: str) -> str:
    """The module that holds this one's weight in an engine, which may be itself."""
    parent, dot, last = module.rpartition(".")
    return parent + dot + _WHOLE.get(last, last)
