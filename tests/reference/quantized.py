"""Writes a tiny checkpoint in each quantised format of safetensors, packed and then decoded by its makers' package.

Beside each goes `expected.json`: a digest of each decoded tensor, and transformers' logits on those tensors.

usage: quantized.py [NAME...]   (pip install torch transformers compressed-tensors nvidia-modelopt autoawq auto-round)
"""

import hashlib
import importlib
import importlib.util
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file
from tiny import TINY, Settings, expected, random_model, rope
from torch import Tensor

QUANTIZED = TINY.with_name("formats") / "quantized"
# The hidden size is a slab and a half, and the queries fill a panel.
DENSE = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
DENSE |= {"head_dim": 16, "num_hidden_layers": 1, "max_position_embeddings": 512, "tie_word_embeddings": True}
MIXTURE = DENSE | {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
MIXTURE |= {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Only its shape tells that a tensor of experts is transposed.
OBLONG = {"hidden_size": 96, "num_local_experts": 2}
GPT_OSS = MIXTURE | {"intermediate_size": 32, "num_hidden_layers": 2, "sliding_window": 20}
GPT_OSS |= rope("yarn", 400.0, factor=8.0, truncate=False, original_max_position_embeddings=64)
LOGIT_POSITIONS = (0, 36, 299)

# From a layer's weights to its stored arrays, by what replaces `weight` in their names, and their decoded values.
Packed = tuple[dict[str, Tensor], Tensor]


@dataclass
class Format:
    config: Settings
    pack: Callable[[Tensor], Packed]
    kind: str = "llama"
    settings: Settings | None = None
    # The layers that are quantised have one of these in their names.
    targets: tuple[str, ...] = ("_proj",)
    config_file: str | None = None


def without_init(package: str, module: str) -> ModuleType:
    """Imports a module without its package's `__init__`, which may need an older transformers."""
    if spec := importlib.util.find_spec(package):
        sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{package}.{module}")


def fp8(weight: Tensor, block: list[int] | None, scale_fmt: str = "float", scalar: bool = False) -> Packed:
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = Fp8Quantize(quantizer).convert({"weight": weight}).values()
    if scalar:
        scales = scales.to(torch.bfloat16).reshape(())
    decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, decoded


def fp8_transposed(weight: Tensor) -> Packed:
    """Qwen3-VL has its experts with the input features first."""
    arrays, decoded = fp8(weight, [32, 32])
    return {name: array.mT for name, array in arrays.items()}, decoded


def mxfp4_blocks(weight: Tensor) -> Packed:
    """gpt-oss's experts. Its packer needs a GPU, so the codes and scales are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, in_features, out_features = weight.shape
    blocks = torch.randint(256, (experts, out_features, in_features // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"weight_blocks": blocks, "weight_scales": scales}, decoded


def compressed(name: str, scale_type: torch.dtype = torch.bfloat16, **options: Any) -> Format:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**options.pop("weights"))
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=name)
    compressor = BaseCompressor.get_value_from_registry(name)

    def pack(weight: Tensor) -> Packed:
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        state = {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min()[None], weight.max()[None])
        extremes = tiles.amin((1, 3)), tiles.amax((1, 3))
        scale, zero = calculate_qparams(*extremes, args, state.get("weight_global_scale"))
        stored = compressor.compress(state | {"weight_scale": scale.to(scale_type), "weight_zero_point": zero}, scheme)
        # It decodes in the type of its scales, or else in bf16.
        is_wide = stored["weight_scale"].element_size() > 1
        wide = {"weight_scale": stored["weight_scale"].float()} if is_wide else {}
        return stored, compressor.decompress(stored | wide, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=name, quantization_status="compressed")
    return Format(json.loads(config.model_dump_json()), pack, **options)


def modelopt_nvfp4(weight: Tensor) -> Packed:
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales, tensor_scale = NVFP4QTensor.quantize(weight, 16)
    decoded = codes.dequantize(torch.float32, scale=scales, double_scale=tensor_scale, block_sizes={-1: 16})
    arrays = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": tensor_scale}
    return arrays | {"input_scale": torch.tensor(0.5)}, decoded


def modelopt_fp8(weight: Tensor) -> Packed:
    from modelopt.torch.quantization.qtensor import FP8QTensor

    codes, scale = FP8QTensor.quantize(weight)
    return {"weight": codes._quantized_data, "weight_scale": scale}, codes.dequantize(torch.float32, scale=scale)


def affine(weight: Tensor, bits: int, group: int) -> tuple[torch.nn.Linear, Tensor, Tensor]:
    """A layer whose weights fit the codes, with the scales and zero points of its groups."""
    groups = weight.split(group, dim=1)
    low, high = (torch.stack([extreme(part, 1) for part in groups], 1) for extreme in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    each_scale, each_zero = (part.repeat_interleave(group, 1)[:, : weight.shape[1]] for part in (scales, zeros))
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False)
    layer.weight.copy_(weight.clamp(-each_zero * each_scale, (2**bits - 1 - each_zero) * each_scale))
    return layer, scales, zeros


def awq(weight: Tensor) -> Packed:
    layer, scales, zeros = affine(weight, 4, 32)
    gemm = without_init("awq", "modules.linear.gemm")
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    return packed.state_dict(), gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T


def gptq(weight: Tensor, bits: int, group: int, version: int = 1, act_order: bool = False) -> Packed:
    """AutoRound has a layer for each version of the format. It decodes by multiplying the identity."""
    module = importlib.import_module(f"auto_round_extension.torch.qlinear_torch{'_zp' if version == 1 else ''}")
    in_features = weight.shape[1]
    groups = torch.arange(in_features, dtype=torch.int32) // group
    # Layers that read the same input have the same order.
    order = torch.randperm(in_features, generator=torch.Generator().manual_seed(in_features))

    def pack(rows: Tensor) -> torch.nn.Module:
        packed = module.QuantLinear(bits, group, in_features, len(rows), False)
        packed.device = "cpu"
        packed.pack(*affine(rows, bits, group), device="cpu")
        packed.register_buffer("g_idx", groups[order] if act_order else groups)
        return packed

    # With a `g_idx`, its product fails for more outputs than inputs.
    decoded = torch.cat([pack(rows).float()(torch.eye(in_features)).T for rows in weight.split(32)])
    return {name: array.clone() for name, array in pack(weight).state_dict().items()}, decoded


def gptq_format(bits: int, group: int, version: int = 1, act_order: bool = False) -> Format:
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": act_order, "sym": False}
    config["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return Format(config, partial(gptq, bits=bits, group=group, version=version, act_order=act_order))


def formats() -> dict[str, Format]:
    blocks = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    exponents = partial(fp8, block=[32, 32], scale_fmt="ue8m0")
    tensors = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    nvfp4 = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    fp4 = {"num_bits": 4, "type": "float"}
    rows = {"strategy": "channel"}
    return {
        "fp8-blocks": Format(blocks, partial(fp8, block=[32, 32]), targets=("q_proj", "o_proj", "mlp")),
        "fp8-tensors": Format(tensors, partial(fp8, block=None, scalar=True), targets=("_proj", "embed_tokens")),
        "fp8-experts": Format(blocks | {"scale_fmt": "ue8m0"}, exponents, "qwen3_moe", MIXTURE, ("experts",)),
        "fp8-experts-transposed": Format(blocks, fp8_transposed, "qwen3_moe", MIXTURE | OBLONG, ("experts",)),
        "mxfp4-experts": Format({"quant_method": "mxfp4"}, mxfp4_blocks, "gpt_oss", GPT_OSS, ("experts",)),
        "modelopt-fp8": Format({"quant_method": "modelopt", "quant_algo": "FP8"}, modelopt_fp8),
        "modelopt-nvfp4": Format(nvfp4, modelopt_nvfp4, config_file="hf_quant_config.json"),
        "compressed-fp8-rows": compressed("float-quantized", weights={"type": "float"} | rows),
        "compressed-fp8-blocks": compressed(
            "float-quantized", weights={"type": "float", "strategy": "block", "block_structure": [48, 64]}
        ),
        "compressed-nvfp4": compressed(
            "nvfp4-pack-quantized",
            weights=fp4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
        ),
        "compressed-mxfp4": compressed(
            "mxfp4-pack-quantized", weights=fp4 | {"group_size": 32, "scale_dtype": torch.uint8}
        ),
        "compressed-int8": compressed("int-quantized", weights={"symmetric": False} | rows),
        "compressed-int4": compressed("pack-quantized", weights={"num_bits": 4, "group_size": 32}),
        "compressed-int5-zeros": compressed(
            "pack-quantized", torch.float16, weights={"num_bits": 5, "group_size": 16, "symmetric": False}
        ),
        "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, awq),
        "gptq-2": gptq_format(2, 32, version=2),
        "gptq-3": gptq_format(3, 32),
        "gptq-4-act-order": gptq_format(4, 32, act_order=True),
        "gptq-8": gptq_format(8, 64),
    }


def digest(values: Tensor) -> Settings:
    """The type that the values have, and the start of their SHA-256 as f32. Adding zero makes -0 into 0."""
    data = (values.float() + 0.0).contiguous().numpy().tobytes()
    return {"shape": values.shape, "dtype": str(values.dtype), "sha256": hashlib.sha256(data).hexdigest()[:16]}


def write(name: str, quantized: Format) -> None:
    model = random_model(quantized.kind, quantized.settings or DENSE).to(torch.bfloat16).float().eval()
    stored, digests = {}, {}
    for key, parameter in model.named_parameters():
        if parameter.dim() == 1 or key.endswith("bias") or not any(target in key for target in quantized.targets):
            stored[key] = parameter.to(torch.bfloat16)
            continue
        arrays, decoded = quantized.pack(parameter.data.clone())
        parameter.copy_(decoded)
        digests[key] = digest(decoded.mT if quantized.kind == "gpt_oss" else decoded)
        for part, array in arrays.items():
            is_fused = not key.endswith(".weight")
            stored[key + part.removeprefix("weight") if is_fused else key.removesuffix("weight") + part] = array

    folder = QUANTIZED / name
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: array.contiguous() for key, array in stored.items()}, folder / "model.safetensors")
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    if quantized.config_file:
        (folder / quantized.config_file).write_text(json.dumps(quantized.config, indent=2) + "\n")
    else:
        config["quantization_config"] = quantized.config
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    answers = expected(model)
    answers["logits"] = {position: answers["logits"][position] for position in LOGIT_POSITIONS}
    (folder / "expected.json").write_text(json.dumps(answers | {"decoded": digests}) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    # ModelOpt still decorates functions with this, which PyTorch has dropped.
    torch.jit.script = lambda function: function
    for format_name, each in formats().items():
        if format_name in sys.argv[1:] or not sys.argv[1:]:
            write(format_name, each)
