#!/usr/bin/env python3
"""Write the tiny random checkpoints in tests/fixtures, with what transformers computes from each."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from baselines import zones

ROOT = Path(__file__).parent.parent
GROUPS = json.loads((ROOT / "assets/probes.json").read_text())["groups"]
ROTARY = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}

# Each differs from the others in as many ways as the decoder has branches.
FIXTURES: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "llama": ("llama", torch.bfloat16, {
        **LLAMA, "num_key_value_heads": 2, "head_dim": 12, "attention_bias": True, "max_position_embeddings": 256,
        "rope_parameters": {**ROTARY, "original_max_position_embeddings": 32},
    }),
    "gpt2": ("gpt2", torch.float16, {
        "n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 128, "scale_attn_by_inverse_layer_idx": True,
    }),
}


def word_tokenizer() -> Any:
    text = " ".join(zones.prompts_of(GROUPS)).lower()
    vocabulary = ["<unk>", "<s>", *sorted(set(re.findall(r"\w+|[^\w\s]+", text)))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>")


def expected(model: Any, tokenizer: Any) -> dict[str, Any]:
    states = zones.last_token_states(model, tokenizer, zones.prompts_of(GROUPS))
    group = GROUPS[0]
    return {
        "prompt": group["anchor"],
        "states": states[group["anchor"]].tolist(),
        "logits": model(torch.tensor([tokenizer(group["anchor"]).input_ids])).logits[0, -1, :64].tolist(),
        "eigenvalues": [zones.solve(states, group, layer, 32)[0].tolist() for layer in range(3)],
        "cells": zones.sweep(model, tokenizer, states, GROUPS, group, k=4, alpha=0.5),
    }


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizer = word_tokenizer()
    for seed, (name, (family, dtype, fields)) in enumerate(FIXTURES.items()):
        torch.manual_seed(seed)
        config = AutoConfig.for_model(family, vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=1, **fields)
        model = AutoModelForCausalLM.from_config(config)
        for key, weight in model.named_parameters():
            # Fresh gains and biases are all 1 or 0, which would hide their being ignored.
            weight.normal_(1.0 if weight.dim() == 1 and key.endswith("weight") else 0.0, 0.2)
        folder = ROOT / "tests/fixtures" / name
        model.to(dtype).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
        (folder / "expected.json").write_text(json.dumps(expected(model, tokenizer)) + "\n")


if __name__ == "__main__":
    main()
