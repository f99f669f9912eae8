"""Random sparse autoencoders in each file format, with each format's encoder as its makers publish it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

from .spectral import Concepts, bare, contrast, score, spectrum, words_of

Encoder = Callable[[np.ndarray], np.ndarray]


def top_k(values: np.ndarray, k: int) -> np.ndarray:
    return np.where(values >= np.sort(values)[:, -k, None], np.maximum(values, 0), 0)


def write(root: Path, width: int, features: int, layer: int) -> tuple[dict[str, Encoder], np.ndarray]:
    """Writes one folder a format under `root`. Gives each one's encoder, and the decoder that they share."""
    rng = np.random.default_rng(0)
    w_enc, w_dec, b_enc, b_dec, r_mag, b_mag = (
        rng.normal(0, 0.3, shape).astype(np.float32)
        for shape in ((width, features), (features, width), features, width, features, features)
    )
    threshold, norms = rng.uniform(0, 2, features).astype(np.float32), np.linalg.norm(w_dec, axis=1)
    lens, hook = {"W_enc": w_enc, "W_dec": w_dec, "b_dec": b_dec}, f"blocks.{layer}.hook_resid_post"
    linear = {"encoder.weight": w_enc.T.copy(), "encoder.bias": b_enc}

    def save(folder: str, config_name: str, config: dict[str, Any], name: str, tensors: dict[str, np.ndarray]) -> None:
        (root / folder / name).parent.mkdir(parents=True, exist_ok=True)
        (root / folder / config_name).write_text(json.dumps(config) + "\n")
        save_file(tensors, root / folder / name)

    def save_lens(folder: str, config: dict[str, Any], **tensors: np.ndarray) -> None:
        save(folder, "cfg.json", config, "sae_weights.safetensors", {**lens, **tensors})

    def jump(values: np.ndarray, over: np.ndarray) -> np.ndarray:
        return np.maximum(values, 0) * (values > over)

    def layer_norm(x: np.ndarray) -> np.ndarray:
        return (x - x.mean(1, keepdims=True)) / (x.std(1, keepdims=True, ddof=1) + 1e-5)

    def to_constant_norm(x: np.ndarray) -> np.ndarray:
        return x * width**0.5 / np.linalg.norm(x, axis=1, keepdims=True)

    (root / f"gemma/layer_{layer}").mkdir(parents=True, exist_ok=True)
    gemma: dict[str, Any] = {**lens, "W_dec": np.asfortranarray(w_dec), "b_enc": b_enc, "threshold": threshold}
    np.savez(root / f"gemma/layer_{layer}/params.npz", **gemma)
    scope = {"hook_point_in": hook, "dataset_average_activation_norm": {"in": 20.0}, "jump_relu_threshold": 3.0}
    decoder = {"decoder.weight": w_dec.T.copy(), "decoder.bias": b_dec}
    save("llama", "hyperparams.json", scope, "checkpoints/final.safetensors", {**linear, **decoder})
    save(
        f"sparsify/layers.{layer}", "cfg.json", {"k": 6}, "sae.safetensors", {**linear, "W_dec": w_dec, "b_dec": b_dec}
    )
    save_lens("standard", {"hook_point": f"blocks.{layer + 1}.hook_resid_pre"}, b_enc=b_enc)
    new = {"metadata": {"hook_name": hook}}
    rescaled = {"apply_b_dec_to_input": False, "normalize_activations": "constant_norm_rescale"}
    save_lens("jumprelu", {**new, "architecture": "jumprelu", **rescaled}, b_enc=b_enc, threshold=threshold)
    normed = {"normalize_activations": "layer_norm", "rescale_acts_by_decoder_norm": True}
    save_lens("topk", {**new, "architecture": "topk", "k": 6, **normed}, b_enc=b_enc)
    save_lens("gated", {**new, "architecture": "gated"}, b_gate=b_enc, r_mag=r_mag, b_mag=b_mag)
    scale = width**0.5 / 20.0
    return {
        f"gemma/layer_{layer}": lambda x: jump(x @ w_enc + b_enc, threshold),
        "llama": lambda x: jump(scale * x @ w_enc + b_enc, 3.0 * scale / norms),
        f"sparsify/layers.{layer}": lambda x: top_k((x - b_dec) @ w_enc + b_enc, 6),
        "standard": lambda x: np.maximum((x - b_dec) @ w_enc + b_enc, 0),
        "jumprelu": lambda x: jump(to_constant_norm(x) @ w_enc + b_enc, threshold),
        "topk": lambda x: top_k(((layer_norm(x) - b_dec) @ w_enc + b_enc) * norms, 6),
        "gated": lambda x: (
            ((x - b_dec) @ w_enc + b_enc > 0) * np.maximum((x - b_dec) @ (w_enc * np.exp(r_mag)) + b_mag, 0)
        ),
    }, w_dec


def top_features(
    model: Any, tokenizer: Any, concepts: Concepts, layer: int, encode: Encoder, decoder: np.ndarray
) -> dict[str, Any]:
    """For each concept: its five features, their mean differences, and the Gini of their signed sum."""
    words, of, result = words_of(concepts), spectrum(model), {}
    ids = [[tokenizer.bos_token_id, *bare(tokenizer, " " + word)] for word in words]
    states = [
        model(torch.tensor([one]), output_hidden_states=True).hidden_states[layer + 1][0, -1].numpy() for one in ids
    ]
    table = dict(zip(words, encode(np.array(states)), strict=True))
    for name, pairs in concepts.items():
        difference = contrast(table, pairs)
        top = np.argsort(-np.abs(difference))[:5]
        gini = score(np.sign(difference[top]) @ decoder[top], of)["gini"]
        result[name] = {"features": top.tolist(), "differences": difference[top].tolist(), "gini": gini}
    return result
