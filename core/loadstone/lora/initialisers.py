"""What an adapter's ``init_lora_weights`` does to the weights of its base."""

from typing import Any

_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
# These initialisers read the base's weights, and leave them as they are.
_READING_INITS = ("mica", "nora")
# These find the initial delta from the weights alone. The others need data, or round the base.
FROM_WEIGHTS = ("pissa", "olora")


def needs_dense_base(config: Any) -> bool:
    """Whether the adapter's initialiser reads or writes the base's weights."""
    return getattr(config, "init_lora_weights", True) not in _PLAIN_INITS


def rewrites_base(config: Any) -> bool:
    """Whether the initialiser writes to the base's weights."""
    return needs_dense_base(config) and str(config.init_lora_weights).lower() not in _READING_INITS


def is_repeatable(config: Any) -> bool:
    """Whether the weights alone give the initial delta exactly. A fast SVD draws random numbers."""
    return str(config.init_lora_weights).lower() in FROM_WEIGHTS
