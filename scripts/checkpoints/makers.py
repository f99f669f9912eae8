"""The two families that transformers lacks, run by their makers' own model code.

That code needs transformers 4.38. InternLM publishes its own in lmdeploy 0.2.6. DeepSeek's is the language model of
DeepSeek-VL2, which with `use_mla` off is DeepSeek-MoE; xinference 1.7.0 carries it.
"""

import logging
import sys
from types import SimpleNamespace
from typing import Any

from safetensors.torch import save_file
from transformers import LlamaConfig

from .common import FIXTURES, VOCABULARY, answers, import_alone, randomise, write_json

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "num_hidden_layers": 3, "max_position_embeddings": 256}


def write(name: str, model: Any, config: dict[str, Any], seed: int) -> None:
    folder = FIXTURES / "families" / name
    folder.mkdir(exist_ok=True)
    write_json(folder / "expected.json", [answers(randomise(model, seed))])
    write_json(folder / "config.json", {"model_type": name, "architectures": [f"{name}ForCausalLM"], **config})
    save_file(model.bfloat16().state_dict(), folder / "model.safetensors", {"format": "pt"})


def write_all() -> None:
    # The file asks lmdeploy for a logger and a quantiser, and for a config class with Llama's fields.
    stand_ins: dict[str, Any] = {
        "lmdeploy.utils": SimpleNamespace(get_logger=logging.getLogger),
        "lmdeploy.pytorch.modeling.convert_to_qmodules": SimpleNamespace(convert_to_qmodules=lambda _: None),
        "lmdeploy.pytorch.modeling.configuration_internlm2": SimpleNamespace(InternLM2Config=LlamaConfig),
    }
    sys.modules.update(stand_ins)
    internlm = import_alone("lmdeploy.pytorch.modeling.modeling_internlm2")
    config: dict[str, Any] = {**SIZES, "bias": False, "rope_theta": 1e3, "rms_norm_eps": 1e-5}
    config |= {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    fields: dict[str, Any] = {**config, "attn_implementation": "eager"}
    write("internlm2", internlm.InternLM2ForCausalLM(LlamaConfig(**fields)), config, 200)

    deepseek = import_alone("xinference.thirdparty.deepseek_vl2.models.modeling_deepseek")
    config = {**SIZES, "moe_intermediate_size": 32, "n_routed_experts": 4, "n_shared_experts": 2}
    config |= {"num_experts_per_tok": 2, "first_k_dense_replace": 1, "scoring_func": "softmax"}
    own = deepseek.DeepseekV2Config(**config, use_mla=False, topk_method="greedy", attn_implementation="eager")
    write("deepseek", deepseek.DeepseekV2ForCausalLM(own), config, 201)
