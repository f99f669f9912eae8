"""Discovery and sweeps as a careful user of transformers would write them.

Prompts of equal length are batched, and all of a layer's patches share one forward pass.
The model may be on any device.
"""

from typing import Any

import numpy as np
import torch

RIDGE = 1e-4
DEFAULT_K = 32

Group = dict[str, Any]
States = dict[str, np.ndarray]


def blocks(model: Any) -> Any:
    return model.transformer.h if hasattr(model, "transformer") else model.model.layers


def residual(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


def last_token_states(model: Any, tokenizer: Any, prompts: list[str]) -> States:
    """For each prompt, every block's output at the last token, before the final norm."""
    ids = {prompt: tokenizer(prompt).input_ids for prompt in prompts}
    seen: list[torch.Tensor] = []
    states: States = {}
    hooks = [b.register_forward_hook(lambda _m, _i, out: seen.append(residual(out)[:, -1])) for b in blocks(model)]
    for length in {len(tokens) for tokens in ids.values()}:
        batch = [prompt for prompt in ids if len(ids[prompt]) == length]
        seen.clear()
        model.base_model(torch.tensor([ids[prompt] for prompt in batch], device=model.device), use_cache=False)
        states.update(zip(batch, torch.stack(seen, 1).cpu().double().numpy(), strict=True))
    for hook in hooks:
        hook.remove()
    return states


def prompts_of(groups: list[Group]) -> list[str]:
    lists = [
        g[split][role] for g in groups for split in ("discovery", "validation") for role in ("preserving", "changing")
    ]
    return [group["anchor"] for group in groups] + [prompt for prompts in lists for prompt in prompts]


def stack(states: States, prompts: list[str], layer: int) -> np.ndarray:
    return np.array([states[prompt][layer] for prompt in prompts])


def factors(states: States, group: Group, layer: int) -> tuple[np.ndarray, np.ndarray, float]:
    """A, B and the ridge, where the changes of meaning have covariance AᵀA and the paraphrases BᵀB."""
    b, a = (stack(states, group["discovery"][role], layer) for role in ("preserving", "changing"))
    b, a = ((rows - rows.mean(0)) / np.sqrt(len(rows)) for rows in (b, a))
    return a, b, RIDGE * (b**2).sum() / b.shape[1]


def solve(states: States, group: Group, layer: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues up to the numerical rank, and an orthonormal basis of the top k eigenvectors."""
    a, b, ridge = factors(states, group, layer)
    whitened = (a - a @ b.T @ np.linalg.solve(b @ b.T + ridge * np.eye(len(b)), b)) / ridge
    values, weights = np.linalg.eigh(a @ whitened.T)
    values, weights = values[::-1], weights[:, ::-1]
    rank = int((values > 1e-9 * values[0]).sum())
    return values[:rank], np.linalg.qr(whitened.T @ weights[:, : min(k, rank)])[0]


def discovery(model: Any, tokenizer: Any, groups: list[Group]) -> list[np.ndarray]:
    """The eigenvalues of each group at each layer."""
    states, layers = last_token_states(model, tokenizer, prompts_of(groups)), range(len(blocks(model)))
    return [solve(states, group, layer, DEFAULT_K)[0] for group in groups for layer in layers]


def dense_discovery(model: Any, tokenizer: Any, groups: list[Group]) -> list[np.ndarray]:
    """The same in the paper's way: a prompt at a time, and a generalised eigenproblem as wide as the model."""
    # The GPU check uses this module on machines without SciPy.
    from scipy.linalg import eigh

    states: States = {}
    for prompt in dict.fromkeys(prompts_of(groups)):
        states |= last_token_states(model, tokenizer, [prompt])

    def values(a: np.ndarray, b: np.ndarray, ridge: float) -> np.ndarray:
        return eigh(a.T @ a, b.T @ b + ridge * np.eye(b.shape[1]))[0][::-1][: len(a) - 1]

    return [values(*factors(states, group, layer)) for group in groups for layer in range(len(blocks(model)))]


def patch(model: Any, ids: list[int], layer: int, deltas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """KL(base || patched) and logit MSE for each delta added to the last token after `layer`."""
    added = torch.tensor(np.vstack([np.zeros_like(deltas[0]), deltas]), dtype=torch.float32, device=model.device)

    def add(_module: Any, _inputs: Any, output: Any) -> None:
        residual(output)[:, -1] += added

    hook = blocks(model)[layer].register_forward_hook(add)
    batch = torch.tensor([ids] * len(added), device=model.device)
    logits = model(batch, use_cache=False, logits_to_keep=1).logits[:, -1].double()
    hook.remove()
    log_p = logits.log_softmax(-1)
    kl = (log_p[0].exp() * (log_p[0] - log_p[1:])).sum(-1)
    return kl.cpu().numpy(), ((logits[1:] - logits[0]) ** 2).mean(-1).cpu().numpy()


def donors_of(groups: list[Group], group: Group) -> dict[str, list[str]]:
    held_out = {role: group["validation"][role] for role in ("preserving", "changing")}
    return {**held_out, "between": [other["anchor"] for other in groups if other is not group]}


def sweep(
    model: Any, tokenizer: Any, states: States, groups: list[Group], group: Group, k: int, alpha: float
) -> list[dict[str, Any]]:
    """One group's cells, in the service's form."""
    donors = donors_of(groups, group)
    kinds = np.array([kind for kind, prompts in donors.items() for _ in prompts])
    cells = []
    for layer in range(len(blocks(model))):
        basis = solve(states, group, layer, k)[1]
        shift = (
            stack(states, [p for prompts in donors.values() for p in prompts], layer) - states[group["anchor"]][layer]
        )
        invariant = shift @ basis @ basis.T
        measured = patch(
            model, tokenizer(group["anchor"]).input_ids, layer, alpha * np.vstack([invariant, shift - invariant])
        )
        kl, mse = (values.reshape(2, -1) for values in measured)
        for row, component in enumerate(("invariant", "nuisance")):
            for donor in donors:
                place = {"group": group["name"], "layer": layer, "component": component, "donor": donor}
                cells.append({**place, "kl": kl[row, kinds == donor].mean(), "mse": mse[row, kinds == donor].mean()})
    return cells


def sweep_prompts(groups: list[Group], swept: list[Group]) -> list[str]:
    """The groups that are not swept still lend their anchors."""
    return prompts_of(swept) + [group["anchor"] for group in groups]


def default_sweep(model: Any, tokenizer: Any, groups: list[Group], swept: list[Group]) -> list[dict[str, Any]]:
    states = last_token_states(model, tokenizer, sweep_prompts(groups, swept))
    return [cell for group in swept for cell in sweep(model, tokenizer, states, groups, group, DEFAULT_K, 1.0)]


def eigenvalues_in(discovered: dict[str, Any]) -> list[list[float]]:
    """A result of the service's, in the form that `discovery` gives."""
    return [at["eigenvalues"] for group in discovered["groups"] for at in group["layers"]]
