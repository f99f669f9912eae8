"""The least time that a sweep's matrix products can take on this machine."""

from typing import Any

import torch

from baselines import zones

from .measure import best_of_three, timed


def sweep_flops(model: Any, tokenizer: Any, groups: list[zones.Group], swept: list[zones.Group]) -> int:
    """For a dense model: a row for each distinct prefix; for each patch, one row above its layer, and the head."""
    weights = [sum(w.numel() for w in block.parameters() if w.dim() == 2) for block in zones.blocks(model)]
    prompts = [tokenizer(prompt).input_ids for prompt in zones.sweep_prompts(groups, swept)]
    prefixes = {tuple(ids[: end + 1]) for ids in prompts for end in range(len(ids))}
    donors = sum(len(prompts) for group in swept for prompts in zones.donors_of(groups, group).values())
    head = model.get_output_embeddings().weight.numel()
    patch_at_every_layer = sum(sum(weights[layer + 1 :]) + head for layer in range(len(weights)))
    # A donor gives two patches, its invariant and its nuisance part.
    return 2 * (len(prefixes) * sum(weights) + len(swept) * head + 2 * donors * patch_at_every_layer)


def flops_a_second() -> float:
    """PyTorch's rate on a large f32 product."""
    side = 2048
    left, right, product = torch.randn(3, side, side)
    return 2 * side**3 / best_of_three(lambda: timed(lambda: torch.mm(left, right, out=product))).seconds
