#!/usr/bin/env python3
"""Write the tiny random checkpoints in tests/fixtures, with what the baselines compute from them."""

import json
import random
import re
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from baselines import autoencoders, spectral, zones

ROOT = Path(__file__).parent.parent
GROUPS = json.loads((ROOT / "assets/probes.json").read_text())["groups"]
ROTARY = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}

# Each differs from the others in as many ways as the decoder has branches.
FIXTURES: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "llama": (
        "llama",
        torch.bfloat16,
        {
            **LLAMA,
            "num_key_value_heads": 2,
            "head_dim": 12,
            "attention_bias": True,
            "max_position_embeddings": 256,
            "rope_parameters": {**ROTARY, "original_max_position_embeddings": 32},
        },
    ),
    "gpt2": (
        "gpt2",
        torch.float16,
        {
            "n_embd": 32,
            "n_layer": 3,
            "n_head": 4,
            "n_positions": 128,
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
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


def write_spectral(model: Any, tokenizer: Any, folder: Path) -> None:
    """Sets of random words from the tokenizer, and every spectral analysis of them."""
    rng, words = random.Random(0), sorted(word for word in tokenizer.get_vocab() if word.isalpha())
    concepts = {
        name: [rng.sample(words, 2) for _ in range(count)] for name, count in zip("abcd", (6, 9, 9, 14), strict=True)
    }
    concepts["a"][0][1] = "house cats"
    passages = zones.prompts_of(GROUPS)[:3]
    sentences = [[rng.choice(words[:40]) for _ in range(8)] for _ in range(50)]
    tags = ["NOUN", "VERB", "ADJ", "PUNCT"]
    rows = [[f"{i}\t{w}\t_\t{tags[words.index(w) % 4]}" + "\t_" * 6 for i, w in enumerate(s, 1)] for s in sentences]
    conllu = "".join(f"# text = {' '.join(s)}\n" + "\n".join(r) + "\n\n" for s, r in zip(sentences, rows, strict=True))
    paired: list[dict[str, Any]] = [dict(zip(("word0", "word1"), rng.sample(words, 2), strict=True)) for _ in range(15)]
    for pair in paired:
        for side in "01":
            pair["contexts" + side] = [" ".join([*rng.sample(words, 5), pair["word" + side]]) for _ in range(2)]

    encoders, decoder = autoencoders.write(folder / "saes", 32, 48, layer=1)
    (folder / "concepts.csv").write_text(
        "concept,category,first,second\n"
        + "".join(
            f"{name},{'early' if name < 'c' else 'late'},{a},{b}\n"
            for name, pairs in concepts.items()
            for a, b in pairs
        )
    )
    (folder / "treebank.conllu").write_text(conllu)
    (folder / "paired.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in paired))
    answers = {
        **spectral.report(model, tokenizer, concepts),
        "probes": spectral.probes(model, tokenizer, concepts),
        "passages": passages,
        "split_injection": spectral.injection(model, tokenizer, concepts, passages, [0, 1], 0.3),
        "pos_probing": spectral.pos_probing(model, tokenizer, conllu),
        "transport": spectral.transport(model, tokenizer, paired),
        "sae": {
            name: autoencoders.top_features(model, tokenizer, concepts, 1, encode, decoder)
            for name, encode in encoders.items()
        },
    }
    (folder / "expected.json").write_text(json.dumps(answers) + "\n")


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
        if name == "llama":
            write_spectral(model, tokenizer, ROOT / "tests/fixtures/spectral")


if __name__ == "__main__":
    main()
