"""Write the folders beside this script with NVIDIA's Model Optimizer, from seeded random models.

Run `python tests/builtin/modelopt/generate.py` where nvidia-modelopt is installed; it needs no GPU.
The committed folders are from nvidia-modelopt 0.49.0, transformers 5.27.1 and torch 2.13.0.
The `.pt` file beside each has the weights as ModelOpt's own tensor classes decode them.
"""

import copy
import shutil
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
import transformers
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 48}
BLOCK = 16


def changed(config, *entries):
    config = copy.deepcopy(config)
    config["quant_cfg"] += entries
    return config


def weights(pattern, **settings):
    return {"quantizer_name": f"{pattern}weight_quantizer", "cfg": settings}


BLOCKS = weights("*proj.", num_bits=(4, 3), block_sizes={-1: BLOCK, -2: BLOCK})
FP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
NO_INPUTS = {"quantizer_name": "*mlp*input_quantizer", "enable": False}
CASES = {
    "fp8": ("Llama", {}, changed(mtq.FP8_DEFAULT_CFG, *mtq.FP8_KV_CFG["quant_cfg"])),
    "fp8-channel": ("Llama", {}, mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    "fp8-block": ("Llama", {}, changed(mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, BLOCKS)),
    "mxfp8": ("Llama", {}, mtq.MXFP8_DEFAULT_CFG),
    "nvfp4": ("Llama", {}, mtq.NVFP4_DEFAULT_CFG),
    "mixed": ("Llama", {}, changed(mtq.FP8_DEFAULT_CFG, weights("*mlp*", **FP4), NO_INPUTS)),
    "nvfp4-experts": ("Mixtral", EXPERTS, mtq.NVFP4_DEFAULT_CFG),
    "nvfp4-stacks": ("GptOss", EXPERTS, mtq.NVFP4_DEFAULT_CFG),
    "fp8-stacks": ("GptOss", EXPERTS, mtq.FP8_DEFAULT_CFG),
}


def decode(codes, scale, second_scale):
    if second_scale is not None:
        shape = torch.Size((*codes.shape[:-1], 2 * codes.shape[-1]))
        packed = NVFP4QTensor(shape, torch.float32, codes.contiguous())
        return packed.dequantize(scale=scale, double_scale=second_scale, block_sizes={-1: 16})
    if scale.dtype == torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    packed = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.ndim == 4:
        return packed.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: BLOCK, -2: BLOCK})
    return packed.dequantize(scale=scale[:, None] if scale.ndim == 1 else scale)


def write(folder, family, settings, config):
    kind = getattr(transformers, f"{family}ForCausalLM")
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES | settings, architectures=[kind.__name__])).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    original = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    shutil.rmtree(folder)
    tokens = torch.randint(SIZES["vocab_size"], (2, 16))
    mtq.quantize(model, copy.deepcopy(config), lambda model: model(tokens))
    export_hf_checkpoint(model, torch.float32, export_dir=folder)
    (folder / "generation_config.json").unlink(missing_ok=True)

    stored, decoded = load_file(folder / "model.safetensors"), {}
    for name, values in original.items():
        if stored[name].itemsize > 1:
            continue
        if values.ndim == 3:
            scale = stored[f"{name}_weight_scale"]
            second = stored.get(f"{name}_weight_scale_2")
            found = decode(stored[name].mT, scale.mT if scale.ndim == 3 else scale, second).mT
        else:
            found = decode(stored[name], stored[f"{name}_scale"], stored.get(f"{name}_scale_2"))
        # This shows that the tensors were given to the decoder the right way round.
        assert (found - values).norm() < 0.12 * values.norm(), name
        decoded[name] = found.contiguous()
    torch.save(decoded, folder.with_suffix(".pt"))


if __name__ == "__main__":
    for name, case in CASES.items():
        write(Path(__file__).parent / name, *case)
