"""Each tool quantizes the folder `source` into `target`, and returns what it decodes from that.

The result has the names and shapes of a dense checkpoint. Scales are widened before a tool's
decoder gets them, so that it computes in float32 and rounds nothing.
"""

import json

import torch
import transformers
from safetensors.torch import load_file


def _calibration():
    return torch.randint(3, 32, (16, 16), generator=torch.Generator().manual_seed(0))


def _stored(target):
    (path,) = target.rglob("model*.safetensors")
    return load_file(path), json.loads(path.with_name("config.json").read_text())


def _with_weights(target, weights):
    """The stored tensors, with `weights` as ``[outputs, inputs]`` in place of their parts."""
    tensors, config = _stored(target)
    for module, weight in weights.items():
        for name in [name for name in tensors if name.startswith(f"{module}.")]:
            if not name.endswith(".bias"):
                del tensors[name]
        tensors[f"{module}.weight"] = weight.T if config["model_type"] == "gpt2" else weight
    return tensors


def _layers(tensors):
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        yield module, *(tensors[f"{module}.{part}"] for part in ("qweight", "qzeros", "scales"))


def gptqmodel(source, target, **options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    settings = {"bits": 4, "group_size": 32, "desc_act": False, "act_group_aware": False}
    config = QuantizeConfig(**settings | options, offload_to_disk=False, device="cpu")
    model = GPTQModel.load(str(source), config, dtype=torch.float16)
    rows = [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in _calibration()]
    model.quantize(rows, batch_size=4, backend=BACKEND.TORCH)
    model.save(str(target))
    loaded = GPTQModel.load(str(target), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    weights = {}
    for name, module in loaded.model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[name] = module.dequantize_weight().T
    return _with_weights(target, weights)


def auto_round(source, target, format="auto_round", **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    settings = {"bits": 4, "group_size": 32, "sym": True} | options
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **settings)
    rounder.quantize_and_save(str(target), format=format)

    (tensors, config), weights = _stored(target), {}
    config = config["quantization_config"]
    packing = config.get("packing_format", config["quant_method"])
    for module, qweight, qzeros, scales in _layers(tensors):
        groups, outputs = scales.shape
        if "awq" in packing:
            size = len(qweight) // groups
            weights[module] = dequantize_gemm(qweight, qzeros, scales.float(), 4, size).T
            continue
        bits = qzeros.shape[1] * 32 // outputs
        inputs = len(qweight) * 32 // bits
        kernel = qlinear_torch_zp if packing in ("gptq", "auto_round:auto_gptq") else qlinear_torch
        layer = kernel.QuantLinear(bits, inputs // groups, inputs, outputs, False)
        layer.qweight, layer.qzeros, layer.scales = qweight, qzeros, scales.float()
        weights[module] = layer(torch.eye(inputs)).T
    return _with_weights(target, weights)


def autoawq(source, target, version):
    """AutoAWQ's search does not run under transformers 5. Its rounding and its packers do."""
    from awq.models._config import AwqConfig
    from awq.modules.linear import WQLinear_GEMM, WQLinear_GEMV
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    config = AwqConfig.from_dict({"q_group_size": 32, "version": version})
    rounder = AwqQuantizer.__new__(AwqQuantizer)
    rounder.w_bit, rounder.group_size, rounder.zero_point = 4, 32, True
    model, weights = transformers.AutoModelForCausalLM.from_pretrained(source), {}
    for name, linear in list(model.model.named_modules(prefix="model")):
        if isinstance(linear, torch.nn.Linear):
            linear.weight.data, scales, zeros = rounder.pseudo_quantize_tensor(linear.weight.data)
            gemm = WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, zeros.T)
            gemv = WQLinear_GEMV.from_linear(linear, 4, 32, False, scales, zeros)
            model.set_submodule(name, gemm if version == "GEMM" else gemv)
            # Only a GPU decodes GEMV, so its values are those of the same layer packed as GEMM.
            weights[name] = dequantize_gemm(gemm.qweight, gemm.qzeros, gemm.scales.float(), 4, 32).T
    model.config.quantization_config = config.to_transformers_dict()
    model.save_pretrained(target)
    return _with_weights(target, weights)


def bitsandbytes(source, target, **options):
    from bitsandbytes import functional, nn

    load = transformers.AutoModelForCausalLM.from_pretrained
    config = transformers.BitsAndBytesConfig(**options)
    load(source, quantization_config=config, device_map="cpu").save_pretrained(target)
    weights = {}
    for name, module in load(target, device_map="cpu").named_modules():
        if isinstance(module, nn.Linear4bit):
            module.weight.quant_state.dtype = torch.float32
            weights[name] = functional.dequantize_4bit(
                module.weight.data, module.weight.quant_state
            )
        elif isinstance(module, nn.Linear8bitLt):
            weights[name] = functional.int8_vectorwise_dequant(
                module.weight.data, module.weight.SCB
            )
    return _with_weights(target, weights)


def mlx(source, target, mode="affine", widths=(), modes=()):
    """`widths` and `modes` give some layers settings of their own. A width of None is dense."""
    import mlx.core as mx
    import mlx_lm
    import numpy as np
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    def predicate(path, module):
        layer = path.rpartition(".")[2]
        if layer in modes:
            return {"mode": modes[layer]}
        if layer in widths:
            return widths[layer] is not None and {"bits": widths[layer], "group_size": 32}
        return True

    if json.loads((source / "config.json").read_text())["model_type"] == "gpt2":
        _as_first_published(source)
    mlx_lm.convert(str(source), str(target), quantize=True, q_mode=mode, quant_predicate=predicate)
    model, config = utils.load_model(target)
    model.set_dtype(mx.float32)
    tensors = {}
    for name, array in tree_flatten(utils.dequantize_model(model).parameters()):
        tensor = torch.from_numpy(np.array(array.astype(mx.float32)))
        if ".switch_mlp." in name:
            block, _, kind = name.removesuffix(".weight").partition(".switch_mlp.")
            tensors |= {f"{block}.experts.{at}.{kind}.weight": x for at, x in enumerate(tensor)}
        elif config["model_type"] == "gpt2":
            is_conv1d = ".c_" in name and tensor.ndim == 2
            tensors[name.removeprefix("model.")] = tensor.T if is_conv1d else tensor
        else:
            tensors[name] = tensor
    return tensors


def _as_first_published(source):
    """mlx-lm reads GPT-2 only without the prefix in its names, and with ``n_ctx``."""
    config = json.loads((source / "config.json").read_text())
    transformers.GPT2Model.from_pretrained(source).save_pretrained(source)
    (source / "config.json").write_text(json.dumps(config | {"n_ctx": config["n_positions"]}))
