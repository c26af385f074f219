"""``key_mapping=``, which renames a checkpoint's tensors before its layout is detected."""

from __future__ import annotations

import re
from collections.abc import Mapping

from loadstone.base.errors import OptionError
from loadstone.layouts.steps import Tensors


def rename_keys(tensors: Tensors, mapping: Mapping[str, str]) -> Tensors:
    """As in transformers, each pattern in turn replaces its first match in a name."""
    old_names: dict[str, str] = {}
    for old in tensors:
        new = old
        for pattern, replacement in mapping.items():
            try:
                new = re.sub(pattern, replacement, new, count=1)
            except (re.error, TypeError) as error:
                raise OptionError(f"key_mapping cannot apply {pattern!r}: {error}.") from error
        if old_names.setdefault(new, old) != old:
            raise OptionError(f"key_mapping renames both {old_names[new]} and {old} to {new}.")
    return {new: tensors[old] for new, old in old_names.items()}
