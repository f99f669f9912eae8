"""A Llama checkpoint in each format. A writer returns the model as the format's own tools read it back."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from . import gguf_files
from .common import edit_config, import_alone

Writer = Callable[[Path, Path], Any]


def load(source: Path, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, attn_implementation="eager", **options).eval()


def linears(model: Any) -> Iterator[tuple[str, Any]]:
    return ((n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and n != "lm_head")


def state_of(model: Any, dtype: torch.dtype = torch.bfloat16) -> dict[str, torch.Tensor]:
    return {name: weight.detach().to(dtype) for name, weight in model.named_parameters()}


def save(source: Path, folder: Path, state: dict[str, torch.Tensor], **config: Any) -> None:
    shutil.copy(source / "config.json", folder)
    edit_config(folder, **config)
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, folder / "model.safetensors")


def pickled(source: Path, folder: Path, zipped: bool = True, views: bool = False) -> Any:
    model = load(source)
    state: dict[str, Any] = load(source, torch.bfloat16).state_dict()
    if views:
        # Transposed, every other value, and a slice of a larger storage, inside a trainer's dict.
        for index, (name, tensor) in enumerate(state.items()):
            spread = torch.stack([tensor, -tensor], -1)[..., 0]
            inside = torch.cat([tensor.flatten()[:7], tensor.flatten()])[7:].view(tensor.shape)
            state[name] = torch.nn.Parameter([inside, tensor.t().contiguous().t(), spread][index % 3])
        state = {"epoch": 3, "state_dict": {f"module.{name}": tensor for name, tensor in state.items()}}
    shutil.copy(source / "config.json", folder)
    torch.save(
        state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped, pickle_protocol=2 + 2 * views
    )
    return model


def fp8(source: Path, folder: Path, kind: torch.dtype, block: int | None) -> Any:
    """Plain casts, or blocks with `weight_scale_inv` as in DeepSeek-V3 and Qwen3, whose writer needs a GPU."""
    model = load(source)
    state = state_of(model)
    for name, linear in linears(model):
        weight, scale = linear.weight, torch.ones(1)
        if block:
            largest = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
            state[f"{name}.weight_scale_inv"] = largest / 448
            scale = torch.kron(largest / 448, torch.ones(block, block))[: len(weight), : weight.shape[1]]
        state[f"{name}.weight"] = (weight / scale).to(kind)
        weight.copy_(state[f"{name}.weight"].float() * scale)
    config = {"quant_method": "fp8", "weight_block_size": [block, block]} if block else None
    save(source, folder, state, quantization_config=config)
    return model


def gptq(source: Path, folder: Path, bits: int, group: int, form: str) -> Any:
    """AutoGPTQ's quantiser and packer, with the groups shuffled as `desc_act` leaves them."""
    quantizers = import_alone("auto_gptq.quantization.quantizer")
    packers = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    model = load(source)
    state = state_of(model)
    for name, linear in linears(model):
        (outputs, inputs), quantizer = linear.weight.shape, quantizers.Quantizer()
        order = torch.randperm(inputs)
        quantizer.configure(bits, perchannel=True, sym=False)
        quantizer.find_params(linear.weight[:, order].reshape(-1, group), weight=True)
        # The first format cannot hold a zero point of 0.
        quantizer.scale, quantizer.zero = quantizer.scale.half().float(), quantizer.zero.clamp(min=1)
        linear.weight[:, order] = quantizer.quantize(linear.weight[:, order].reshape(-1, group)).view(outputs, -1)
        packer = packers.QuantLinear(bits, group, inputs, outputs, bias=False, weight_dtype=torch.float32)
        scales, zeros = quantizer.scale.view(outputs, -1), quantizer.zero.view(outputs, -1)
        packer.pack(linear, scales, zeros.clone(), (order.argsort() // group).int())
        if form == "gptq_v2":
            packer.qzeros += 0x11111111
        del state[f"{name}.weight"]
        state |= {f"{name}.{part}": t.half() if part == "scales" else t for part, t in packer.state_dict().items()}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": True, "checkpoint_format": form}
    save(source, folder, state, quantization_config=config)
    return model


def awq(source: Path, folder: Path, group: int) -> Any:
    """AutoAWQ's packer and decoder, over plain rounding."""
    gemm, model = import_alone("awq.modules.linear.gemm"), load(source)
    state = state_of(model)
    for name, linear in linears(model):
        groups = linear.weight.view(len(linear.weight), -1, group)
        scales = ((groups.amax(2) - groups.amin(2)) / 15).half().float()
        zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        groups.copy_((codes - zeros[..., None]) * scales[..., None])
        packed = gemm.WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.t(), zeros=zeros.t())
        linear.weight.copy_(gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).t())
        del state[f"{name}.weight"]
        state |= {f"{name}.{part}": tensor for part, tensor in packed.state_dict().items()}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    save(source, folder, state, quantization_config=config)
    return model


def compressed(source: Path, folder: Path, **weights: Any) -> Any:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, plain = load(source), load(source)
    scheme = {"targets": ["Linear"], "weights": weights}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for _, linear in linears(model):
        cells = linear.weight.view(*(linear.weight_scale.shape if linear.weight_scale.dim() == 2 else [1]), -1)
        scale, zero = calculate_qparams(cells.amin(-1), cells.amax(-1), linear.quantization_scheme.weights)
        linear.weight_scale.copy_(scale)
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    rest = {name: t for name, t in state_of(plain).items() if "_proj" not in name}
    save(source, folder, rest | {name: t for name, t in model.state_dict().items() if "_proj" in name})
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    plain.load_state_dict(model.state_dict(), strict=False)
    return plain


def mlx(source: Path, folder: Path, group: int, bits: int) -> Any:
    """The last matrix of each MLP gets settings of its own."""
    import mlx.core as mx
    import mlx_lm.utils as tools

    own, config = tools.load_model(source)
    own, config = tools.quantize_model(
        own, config, group, bits, quant_predicate=lambda p, _: {"bits": 6, "group_size": 64} if "down" in p else True
    )
    tools.save_model(folder, own)
    tools.save_config(config, folder / "config.json")
    model, modules = load(source), dict(own.named_modules())
    for name, weight in model.named_parameters():
        if hasattr(module := modules[name.removesuffix(".weight")], "scales"):
            shifts = (module.scales.astype(mx.float32), module.biases.astype(mx.float32))
            decoded = mx.dequantize(module.weight, *shifts, group_size=module.group_size, bits=module.bits)
            weight.copy_(torch.from_dlpack(decoded))
    return model


def bitsandbytes(source: Path, folder: Path, **settings: Any) -> Any:
    import bitsandbytes.functional as decoders

    load(source, torch.bfloat16, quantization_config=BitsAndBytesConfig(**settings)).save_pretrained(folder)
    model, modules = load(source), dict(load(folder).named_modules())
    for name, linear in linears(model):
        packed = modules[name].weight
        if hasattr(packed, "quant_state"):
            packed.quant_state.dtype = torch.float32
            linear.weight.copy_(decoders.dequantize_4bit(packed.data, packed.quant_state))
        else:
            linear.weight.copy_(decoders.int8_vectorwise_dequant(packed.data, packed.SCB))
    return model


def lora(source: Path, folder: Path, grow: int = 0, **settings: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    base = load(source)
    if grow:
        base.resize_token_embeddings(base.config.vocab_size + grow, mean_resizing=False)
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=6, **settings))
    spread = base.model.layers[0].mlp.up_proj.weight.std() / base.config.hidden_size**0.25
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(spread * torch.randn_like(weight))
    model.save_pretrained(str(folder), save_embedding_layers=bool(grow))
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = f"../{source.name}" if source.parent == folder.parent else str(source)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=1))
    return model.eval()


def ggml(source: Path, folder: Path, kind: str) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch) / "plain.gguf"
        gguf_files.convert(source, plain)
        if kind == "split":
            gguf_files.split(plain, folder / "model")
            return load(source)
        gguf_files.quantize(plain, kind, folder / "model.gguf")
    return gguf_files.load_into(load(source), folder / "model.gguf")


EVERY_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
OWN_RANKS: dict[str, Any] = {
    "rank_pattern": {"down_proj": 2},
    "alpha_pattern": {"down_proj": 9, "^model.layers.1.mlp.up_proj": 1},
}
GROUPED: dict[str, Any] = {"strategy": "group", "group_size": 32}

FORMATS: dict[str, Writer] = {
    "bin": pickled,
    "bin_before_zip": partial(pickled, zipped=False),
    "bin_views": partial(pickled, views=True),
    "fp8_cast": partial(fp8, kind=torch.float8_e5m2, block=None),
    "fp8_blocks": partial(fp8, kind=torch.float8_e4m3fn, block=24),
    "gptq": partial(gptq, bits=4, group=16, form="gptq"),
    "gptq_v2": partial(gptq, bits=4, group=32, form="gptq_v2"),
    "gptq_3_bits": partial(gptq, bits=3, group=32, form="gptq"),
    "awq": partial(awq, group=16),
    "compressed_int4": partial(compressed, num_bits=4, **GROUPED),
    "compressed_int4_zeros": partial(compressed, num_bits=4, symmetric=False, **GROUPED),
    "compressed_int8": partial(compressed, num_bits=8, strategy="channel"),
    "compressed_fp8": partial(compressed, num_bits=8, type="float", strategy="tensor"),
    "mlx": partial(mlx, group=32, bits=4),
    "bitsandbytes_nf4": partial(
        bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "bitsandbytes_fp4": partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="fp4"),
    "bitsandbytes_int8": partial(bitsandbytes, load_in_8bit=True),
    "lora": partial(lora, target_modules=["q_proj", "v_proj"]),
    "lora_ranks": partial(lora, target_modules=[*EVERY_LINEAR, "embed_tokens"], use_rslora=True, **OWN_RANKS),
    "lora_dora": partial(lora, target_modules=EVERY_LINEAR, use_dora=True),
    "lora_embeddings": partial(lora, grow=8, target_modules=["up_proj"], modules_to_save=["embed_tokens", "lm_head"]),
    "gguf_split": partial(ggml, kind="split"),
    **{f"gguf_{kind.lower()}": partial(ggml, kind=kind) for kind in ("Q8_0", "Q4_K_M", "Q3_K_S", "IQ4_XS")},
}


def write(name: str, source: Path, folder: Path) -> Any:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model = FORMATS[name](source, folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    if not name.startswith(("gguf", "lora")):
        for file in source.glob("tokenizer*"):
            shutil.copy(file, folder)
    return model
