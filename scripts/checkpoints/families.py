"""A tiny random checkpoint of each family that transformers has, with its answers under several configs."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from .common import FIXTURES, VOCABULARY, answers, randomise, write_json

Fields = dict[str, Any]

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
WIDE_HEADS = {"head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FINE_EXPERTS = {**EXPERTS, "moe_intermediate_size": 32, "num_hidden_layers": 3}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
CAPS = {"query_pre_attn_scalar": 3, "sliding_window": 6}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 3.0, 9.0]}


def scaled(**scaling: Any) -> Fields:
    """The older spelling of rotary settings."""
    return {"rope_scaling": scaling, "rope_theta": 300.0}


# For each fixture: its family, the fields that shape its tensors, those that it is saved with, and other sets of
# fields to run the same weights under. It is also run with the first alone, so that the rest take their defaults.
FAMILIES: dict[str, tuple[str, Fields, Fields, list[Fields]]] = {
    "llama3": (
        "llama",
        WIDE_HEADS,
        {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}},
        [
            scaled(**LLAMA3),
            scaled(type="linear", factor=3.0),
            scaled(type="dynamic", factor=3.0),
            scaled(**YARN),
            scaled(**YARN, beta_fast=8, beta_slow=2, mscale=1.5, mscale_all_dim=0.5, truncate=False),
            {"rope_parameters": {**YARN, "rope_theta": 50.0, "attention_factor": 1.3}},
            {"hidden_act": "relu", "rms_norm_eps": 0.01, "eos_token_id": [2, 3]},
        ],
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": 0}, {}, [{"no_rope_layers": [0, 1, 1, 1]}]),
    "mistral": (
        "mistral",
        WIDE_HEADS,
        {"sliding_window": None},
        [{"sliding_window": 6}, {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}],
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}, {}, [{"sliding_window": 6, "num_experts_per_tok": 3}]),
    "qwen2": ("qwen2", {}, {"rope_parameters": {**YARN, "rope_theta": 1e6}}, [WINDOW, {"sliding_window": 6}]),
    "qwen2_moe": (
        "qwen2_moe",
        {**FINE_EXPERTS, "shared_expert_intermediate_size": 96},
        {},
        [WINDOW | {"max_window_layers": 2}, {"norm_topk_prob": True}],
    ),
    "qwen3": ("qwen3", {**WIDE_HEADS, "tie_word_embeddings": True}, {}, [WINDOW]),
    "qwen3_moe": ("qwen3_moe", FINE_EXPERTS, {"norm_topk_prob": True}, [WINDOW]),
    "qwen3_moe_stacked": ("qwen3_moe", {**FINE_EXPERTS, "num_hidden_layers": 4, "decoder_sparse_step": 2}, {}, []),
    "gemma": ("gemma", WIDE_HEADS, {}, [{"hidden_act": "gelu", "hidden_activation": None}]),
    "gemma2": (
        "gemma2",
        WIDE_HEADS,
        {"query_pre_attn_scalar": 16, "sliding_window": 6, "attn_logit_softcapping": 1.5},
        [CAPS | {"final_logit_softcapping": 0.8}, {"final_logit_softcapping": None, "attn_logit_softcapping": None}],
    ),
    "gemma3": (
        "gemma3_text",
        {**WIDE_HEADS, "num_hidden_layers": 6},
        {"query_pre_attn_scalar": 16, "sliding_window": 6, **scaled(rope_type="linear", factor=8.0)},
        [CAPS | {"sliding_window_pattern": 2, "rope_local_base_freq": 40.0, **scaled(rope_type="linear", factor=4.0)}],
    ),
    "phi3": ("phi3", {"pad_token_id": 0}, {}, [{"sliding_window": 6}]),
    "phi4_mini": (
        "phi3",
        {"pad_token_id": 0, "tie_word_embeddings": True},
        {"partial_rotary_factor": 0.75, "max_position_embeddings": 131072, **scaled(type="longrope", **LONG)},
        [{"partial_rotary_factor": 0.75, "max_position_embeddings": 8192, **scaled(type="longrope", **LONG)}],
    ),
    "glm": ("glm", {**WIDE_HEADS, "pad_token_id": 0}, {}, [{"partial_rotary_factor": 1.0}]),
    "glm4": ("glm4", {**WIDE_HEADS, "pad_token_id": 0}, {}, []),
    "olmoe": ("olmoe", EXPERTS, {}, [{"clip_qkv": 0.7, "norm_topk_prob": True}]),
    "jetmoe": ("jetmoe", {"num_local_experts": 4, "kv_channels": 8}, {"rms_norm_eps": 0.01}, []),
    "gpt_neox": (
        "gpt_neox",
        {"num_key_value_heads": 4},
        {"rotary_pct": 0.5},
        [{"rotary_pct": 1.0, "rotary_emb_base": 200, "use_parallel_residual": False, "hidden_act": "gelu_fast"}],
    ),
}

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
QWEN_VISION = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "mlp_ratio": 1}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
MULTIMODAL: dict[str, Fields] = {
    "llava": {"text_config": {**SIZES, "model_type": "llama"}, "vision_config": VISION},
    "gemma3": {"text_config": {**SIZES, **WIDE_HEADS}, "vision_config": VISION, "mm_tokens_per_image": 4},
    "qwen2_vl": {"text_config": {**SIZES, **SECTIONS}, "vision_config": QWEN_VISION},
}


def answers_under(folder: Path, config: Fields, kind: Any = AutoModelForCausalLM) -> Fields:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(folder / "model.safetensors", scratch)
        write_json(Path(scratch) / "config.json", config)
        loading = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
        model, report = kind.from_pretrained(scratch, **loading)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return answers(model.eval())


def save(model: Any, name: str, seed: int) -> tuple[Path, Fields]:
    folder = FIXTURES / "families" / name
    randomise(model, seed).bfloat16().save_pretrained(folder, save_original_format=not name.endswith("stacked"))
    (folder / "generation_config.json").unlink(missing_ok=True)
    return folder, json.loads((folder / "config.json").read_text())


def write_chatglm() -> None:
    """The `glm` fixture under the names that GLM-4's makers use."""
    source, folder = FIXTURES / "families/glm", FIXTURES / "families/chatglm"
    old, new = load_file(source / "model.safetensors"), {}
    for layer in range(2):
        for end in ("weight", "bias"):
            parts = [old.pop(f"model.layers.{layer}.self_attn.{part}_proj.{end}") for part in "qkv"]
            old[f"model.layers.{layer}.self_attention.query_key_value.{end}"] = torch.cat(parts)
    renames = {"model.layers": "transformer.encoder.layers", "model.norm": "transformer.encoder.final_layernorm"}
    renames |= {"model.embed_tokens": "transformer.embedding.word_embeddings", "lm_head": "transformer.output_layer"}
    renames |= {"self_attn.o_proj": "self_attention.dense", "gate_up_proj": "dense_h_to_4h"}
    for name, tensor in old.items():
        for ours, theirs in (renames | {"down_proj": "dense_4h_to_h"}).items():
            name = name.replace(ours, theirs)
        new[name] = tensor
    folder.mkdir(exist_ok=True)
    save_file(new, folder / "model.safetensors")
    config = {"model_type": "chatglm", "hidden_size": 32, "ffn_hidden_size": 64, "num_layers": 2, "kv_channels": 16}
    config |= {"num_attention_heads": 4, "multi_query_attention": True, "multi_query_group_num": 2, "rope_ratio": 5}
    write_json(folder / "config.json", config | {"layernorm_epsilon": 1.5625e-07, "seq_length": 8192})
    same = {"model_type": "glm", **SIZES, **FAMILIES["glm"][1], "rope_theta": 50000.0}
    write_json(folder / "expected.json", [answers_under(source, same)])


def write_all() -> None:
    for seed, (name, (family, shaping, saved, others)) in enumerate(FAMILIES.items()):
        least = {**SIZES, **shaping}
        config = AutoConfig.for_model(family, **json.loads(json.dumps(least | saved)))
        folder, written = save(AutoModelForCausalLM.from_config(config), name, seed)
        configs = [{"model_type": family, **least, **fields} for fields in [{}, *others]]
        cases = [{"config": config, **answers_under(folder, config)} for config in configs]
        write_json(folder / "expected.json", [answers_under(folder, written), *cases])
    for seed, (family, fields) in enumerate(MULTIMODAL.items(), 100):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **fields))
        folder, written = save(model, f"{family}_multimodal", seed)
        write_json(folder / "expected.json", [answers_under(folder, written, AutoModelForImageTextToText)])
    write_chatglm()
