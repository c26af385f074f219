"""``merge_and_unload`` on a low-bit base, which gives a dense model.

Pickled models name `LowBitLoraModel`, which must keep its name and stay in this module.
"""

from __future__ import annotations

from typing import Any

from peft import LoraModel

from loadstone.lora.save.hooks import record_dequantized
from loadstone.lowbit.head import take_kernels_away
from loadstone.lowbit.module import LowBit, make_dense
from loadstone.model import bridge


class LowBitLoraModel(LoraModel):
    def merge_and_unload(self, *args: Any, **options: Any) -> Any:
        """Dequantize the base in place, and merge into those weights, which training saw."""
        base = self.model
        packed = [
            f"{path.replace('.base_layer', '')}.{name}"
            for path, module in base.named_modules()
            if isinstance(module, LowBit)
            for name in module._held
        ]
        make_dense(base, with_values=True)
        take_kernels_away(base)
        merged = super().merge_and_unload(*args, **options)
        bridge.unmark_quantized(merged)
        record_dequantized(merged, packed)
        return merged
