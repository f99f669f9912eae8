"""What the writers share: a prompt, random weights, and the answers that tests compare with."""

import importlib
import importlib.util
import json
import sys
import types
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent.parent
FIXTURES = ROOT / "tests/fixtures"
VOCABULARY = 512

# Longer than the fixtures' sliding windows.
IDS = [1, *range(7, 500, 23)]


def randomise(model: Any, seed: int) -> Any:
    """Fresh gains and biases are all 1 or 0, which would hide their being ignored."""
    torch.manual_seed(seed)
    for name, weight in model.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight") and "gemma" not in model.config.model_type
        weight.normal_(1.0 if is_gain else 0.0, 0.15)
        weight.copy_(weight.bfloat16())
    return model.eval()


def answers(model: Any) -> dict[str, Any]:
    """Every block's output at the last token, and some of its logits."""
    blocks = max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and is_blocks(m)), key=len)
    states: list[torch.Tensor] = []
    hooks = [b.register_forward_hook(lambda _m, _i, out: states.append(first(out)[0, -1])) for b in blocks]
    logits = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0, -1, :32]
    for hook in hooks:
        hook.remove()
    return {"states": [rounded(state) for state in states], "logits": rounded(logits)}


def is_blocks(modules: Any) -> bool:
    kind = type(modules[0]).__name__
    return kind.endswith(("DecoderLayer", "GPT2Block", "GPTNeoXLayer"))


def first(output: Any) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 6) for value in values.tolist()]


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value) + "\n")


def edit_config(folder: Path, **fields: Any) -> None:
    write_json(folder / "config.json", {**json.loads((folder / "config.json").read_text()), **fields})


def import_alone(name: str) -> Any:
    """Imports a module without running its packages' __init__, which would need a GPU or a whole framework."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            assert spec and spec.submodule_search_locations, f"{package} is not on the path"
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = list(spec.submodule_search_locations)
    return importlib.import_module(name)
