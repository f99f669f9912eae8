"""PyTorch as a peer: loaded, warmed up, and on as many threads as Forebear."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from baselines.builtin import PASSAGES

from .measure import Run, timed


@lru_cache(maxsize=1)
def load(folder: Path) -> tuple[Any, Any]:
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model(torch.tensor([tokenizer(PASSAGES[0]).input_ids]))
    return model, tokenizer


def baseline(function: Callable[..., Any], folder: Path, *arguments: Any) -> Run:
    model, tokenizer = load(folder)
    return timed(lambda: function(model, tokenizer, *arguments))
