"""Changes that make a child of a model. Those from `launder` on need a Llama."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Parameter


def matrices(model: Any) -> Iterator[torch.Tensor]:
    return (w for name, w in model.named_parameters() if w.dim() == 2 and any(c.isdigit() for c in name))


def quantize(model: Any, bits: int) -> None:
    """Rounds each run of 32 weights, and keeps the result as floats."""
    for weight in matrices(model):
        runs = weight.view(-1, 32)
        step = runs.abs().amax(1, keepdim=True).clamp_min(1e-12) / (2 ** (bits - 1) - 1)
        runs.div_(step).round_().mul_(step)


def noise(model: Any, ratio: float) -> None:
    for weight in matrices(model):
        weight += ratio * weight.std() * torch.randn_like(weight)


def low_rank(model: Any, ratio: float) -> None:
    """As a merged LoRA on the queries and values, which changes no MLP."""
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "v_proj.weight")):
            weight += ratio * weight.std() * torch.randn(len(weight), 8) @ torch.randn(8, weight.shape[1]) / 8**0.5


def merge(model: Any, other: Any, share: float) -> None:
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        ours.lerp_(theirs, share)


def scratch(model: Any, keep_embedding: bool = False) -> None:
    for weight in matrices(model) if keep_embedding else (w for w in model.parameters() if w.dim() == 2):
        weight.normal_(std=float(weight.std()))


def set_layers(model: Any, blocks: list[Any]) -> None:
    model.model.layers = torch.nn.ModuleList(copy.deepcopy(block) for block in blocks)
    model.config.num_hidden_layers = len(blocks)


def reorder(model: Any, order: list[int]) -> None:
    set_layers(model, [model.model.layers[index] for index in order])


def stitch(model: Any, other: Any, layers: range) -> None:
    set_layers(model, [other.model.layers[i] if i in layers else b for i, b in enumerate(model.model.layers)])


def set_neurons(model: Any, mlp: Any, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> None:
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data, mlp.down_proj.weight.data = gate, up, down
    model.config.intermediate_size = len(gate)


def mlps(model: Any) -> Iterator[tuple[Any, torch.Tensor, torch.Tensor, torch.Tensor]]:
    return ((m, m.gate_proj.weight, m.up_proj.weight, m.down_proj.weight) for m in (b.mlp for b in model.model.layers))


def untie(model: Any) -> None:
    model.lm_head.weight, model.config.tie_word_embeddings = Parameter(model.lm_head.weight.clone()), False


def rotation(width: int) -> torch.Tensor:
    return torch.linalg.qr(torch.randn(width, width))[0]


def launder(model: Any, extra_width: int = 0) -> None:
    """Rotates the residual stream, perhaps into a wider one, moves the gains, and shuffles and rescales neurons."""
    untie(model)
    body, width = model.model, model.config.hidden_size
    turn, shrink = rotation(width + extra_width)[:width], (width / (width + extra_width)) ** 0.5
    model.config.hidden_size, model.config.rms_norm_eps = width + extra_width, model.config.rms_norm_eps * shrink**2

    def refold(norm: Any, readers: list[Any]) -> None:
        gain = torch.exp(0.3 * torch.randn(width + extra_width))
        for reader in readers:
            reader.weight.data = reader.weight * norm.weight @ turn * (shrink / gain)
        norm.weight.data = gain

    body.embed_tokens.weight.data = body.embed_tokens.weight @ turn
    refold(body.norm, [model.lm_head])
    for block in body.layers:
        attention, mlp = block.self_attn, block.mlp
        refold(block.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj])
        refold(block.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj])
        for writer in (attention.o_proj, mlp.down_proj):
            writer.weight.data = turn.T @ writer.weight
    for mlp, gate, up, down in mlps(model):
        order, scale = torch.randperm(len(gate)), torch.randn(len(gate)).sign() * torch.randn(len(gate)).mul(0.5).exp()
        set_neurons(model, mlp, gate[order], up[order] * scale[:, None], down[:, order] / scale)


def thin(model: Any, share: float) -> None:
    for mlp, gate, up, down in mlps(model):
        kept = (up.norm(dim=1) * down.norm(dim=0)).topk(int(share * len(gate)) // 32 * 32).indices
        set_neurons(model, mlp, gate[kept], up[kept], down[:, kept])


def split(model: Any, pieces: int) -> None:
    """Each neuron becomes several, whose outputs are noise that adds up to its own."""
    for mlp, gate, up, down in mlps(model):
        masks = 2 * down.std(0) * torch.randn(pieces, *down.shape)
        outputs = down / pieces + masks - masks.mean(0)
        set_neurons(model, mlp, gate.repeat(pieces, 1), up.repeat(pieces, 1), torch.cat(list(outputs), 1))


def decoys(model: Any) -> None:
    """Before each neuron stands a dead one with the same gate and another output."""
    for mlp, gate, up, down in mlps(model):
        junk = down.std() * torch.randn_like(down)
        set_neurons(model, mlp, gate.repeat(2, 1), torch.cat([0 * up, up]), torch.cat([junk, down], 1))


def scatter(model: Any, parts: int, layers: int) -> None:
    """The last layers' MLPs are dealt out over several layers each, of which only the first attends."""
    blocks = list(model.model.layers)
    set_layers(model, blocks[:-layers] + [block for block in blocks[-layers:] for _ in range(parts)])
    for index, (mlp, _, up, down) in list(enumerate(mlps(model)))[len(blocks) - layers :]:
        part = (index - len(blocks) + layers) % parts
        dead = torch.arange(len(up)) % parts != part
        mlp.gate_proj.weight[dead] = mlp.gate_proj.weight.std() * torch.randn(int(dead.sum()), up.shape[1])
        up[dead], down[:, dead] = 0, down.std() * torch.randn(len(down), int(dead.sum()))
        model.model.layers[index].self_attn.o_proj.weight.mul_(part == 0)


def scale_words(model: Any) -> None:
    """Gives each word's embedding another length, which the first norm hides."""
    untie(model)
    model.model.embed_tokens.weight *= torch.randn(model.config.vocab_size, 1).mul(0.5).exp()


def new_embedding(model: Any, turned: bool, head_too: bool = False) -> None:
    """Replaces the embedding, or rotates it apart from the body. Such a model would then need training."""
    if not head_too:
        untie(model)
    table = model.model.embed_tokens.weight
    table.copy_(table @ rotation(table.shape[1]) if turned else table.std() * torch.randn_like(table))
