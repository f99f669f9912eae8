"""Short trainings on two cores: small models from scratch, students, and continued training."""

from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

LENGTH = 64
# A small model learns only the commonest tokens, since a head of 49,152 would take nine tenths of the time.
KEPT_TOKENS = 4096

# Rows of tokens, the tokens that are kept, and what is to be predicted at each place.
Lessons = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


@cache
def sequences(text: Path, tokenizer: Path) -> torch.Tensor:
    """The text in rows of equal length, shuffled."""
    lines = AutoTokenizer.from_pretrained(tokenizer)(text.read_text().splitlines()).input_ids
    ids = torch.tensor([token for line in lines for token in line])
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def commonest(rows: torch.Tensor) -> torch.Tensor:
    return torch.tensor([token for token, _ in Counter(rows.flatten().tolist()).most_common(KEPT_TOKENS)])


def places(rows: torch.Tensor, kept: torch.Tensor, otherwise: int) -> torch.Tensor:
    """Each token's place among the kept ones."""
    table = torch.full((1 << 16,), otherwise)
    table[kept] = torch.arange(len(kept))
    return table[rows]


def kept_logits(model: Any, rows: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    states = model.base_model(rows, use_cache=False).last_hidden_state
    return states @ model.get_output_embeddings().weight[kept].T


def fit(model: Any, logits_of: Any, targets: torch.Tensor, steps: int, rate: float, batch: int) -> None:
    """`targets` has, for each row and position, the next token's place or a teacher's probabilities."""
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    epochs = torch.cat([torch.randperm(len(targets)) for _ in range(steps * batch // len(targets) + 1)])
    with torch.enable_grad():
        for chosen in epochs.split(batch)[:steps]:
            wanted = targets[chosen].flatten(0, 1)
            cross_entropy(logits_of(chosen).flatten(0, 1), wanted.float() if wanted.dim() == 2 else wanted).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()


def next_places(rows: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(places(rows[:, 1:], kept, -100), (0, 1), value=-100)


def from_scratch(lessons: Lessons, width: int, steps: int, embedding: Any = None) -> Any:
    """A three-layer Llama with SmolLM's tokenizer. A given embedding is kept as it is."""
    rows, kept, targets = lessons
    sizes = {"hidden_size": width, "intermediate_size": min(4 * width, 1024), "num_hidden_layers": 3}
    config = AutoConfig.for_model("llama", **sizes, num_attention_heads=width // 32, tie_word_embeddings=True)
    config.vocab_size, config.bos_token_id, config.eos_token_id = len(kept), 0, 0
    model = AutoModelForCausalLM.from_config(config)
    own = model.get_input_embeddings().weight
    if embedding is not None:
        own.requires_grad_(False).copy_(embedding[kept])
    inputs = places(rows, kept, len(kept) - 1)
    fit(model, lambda chosen: model(inputs[chosen], use_cache=False).logits, targets, steps, 3e-3, 8)
    whole = own[-1] + 0.02 * torch.randn(49152, width) if embedding is None else embedding.clone()
    whole[kept] = own
    model.resize_token_embeddings(len(whole), mean_resizing=False).weight.copy_(whole)
    return model.eval()


def go_on(model: Any, lessons: Lessons, steps: int, rate: float) -> Any:
    """Trains a pretrained model's blocks."""
    rows, kept, targets = lessons
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.requires_grad_(False)
    fit(model, lambda chosen: kept_logits(model, rows[chosen], kept), targets, steps, rate, 4)
    return model
