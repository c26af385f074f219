"""Write the act-order folders beside this script, from a seeded random model.

Current releases of compressed-tensors have dropped act-order, so run
`python tests/builtin/act_order/generate.py` with an older one. The committed folders are from
compressed-tensors 0.14.0.1, transformers 5.27.1 and torch 2.13.0. The `.pt` file beside each has
the weights as that release decompresses them.
"""

from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
GROUP = 16


def write(folder, symmetric):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    weights = {"num_bits": 4, "group_size": GROUP, "actorder": "group", "symmetric": symmetric}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    modules = {n: module for n, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        index = torch.randperm(module.in_features, dtype=torch.int32) // GROUP
        grouped = module.weight.data[:, index.argsort()].unflatten(1, (-1, GROUP))
        found = calculate_qparams(*grouped.aminmax(dim=2), module.quantization_scheme.weights)
        module.weight_scale.data, module.weight_zero_point.data = found
        module.weight_g_idx.data = index
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink()
    compressor.decompress_model(model)
    torch.save(
        {f"{n}.weight": m.weight.data for n, m in modules.items()}, folder.with_suffix(".pt")
    )


if __name__ == "__main__":
    write(Path(__file__).parent / "symmetric", True)
    write(Path(__file__).parent / "asymmetric", False)
