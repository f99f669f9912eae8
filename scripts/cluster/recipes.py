"""A project's models, and the requests that the soak makes of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .checkpoints import FIXTURES, cut_short, deepened, fixture, packed
from .web import Client

RUNNABLE = ["llama", "gpt2"]
# Only the weights of these are read.
WEIGHTS_ONLY = ["families/mistral", "families/qwen3", "families/gemma", "families/phi3"]
# Deep enough for a sweep to last until a fault reaches it.
DEEPER = 24


@dataclass(frozen=True)
class Recipe:
    """All runs of one recipe in one project must give the same result."""

    name: str
    route: str
    body: Any
    fails_with: str | None = None


def furnish(client: Client) -> tuple[Recipe, list[Recipe]]:
    """Uploads what the requests name. Gives the long recipe, and the others."""
    for name in RUNNABLE + WEIGHTS_ONLY:
        client.result(f"/models?name={Path(name).name}&reference=true&depth=quick", packed(fixture(name)))
    client.result("/models?name=deep&depth=quick", packed(deepened(fixture("llama"), DEEPER)))
    client.call("POST", "/concept-sets?name=own", (FIXTURES / "spectral" / "concepts.csv").read_bytes())
    discovery = client.result("/discoveries", {"model": "llama"})["id"]
    spectral = {"model": "llama", "concept_set": "own"}
    recipes = [
        Recipe("registration", "/models?depth=quick", packed(fixture("gpt2"))),
        Recipe("uploaded suspect", "/attributions?depth=quick", packed(fixture("llama"))),
        Recipe("uploaded stranger", "/attributions?depth=quick", packed(fixture("families/qwen2"))),
        Recipe("quick attribution", "/attributions", {"suspect": "mistral", "depth": "quick"}),
        Recipe("full attribution", "/attributions", {"suspect": "llama", "against": RUNNABLE}),
        *(Recipe(f"discovery of {model}", "/discoveries", {"model": model}) for model in RUNNABLE),
        Recipe("short sweep", "/sweeps", {"model": "gpt2", "layers": [1], "donors": ["preserving"]}),
        Recipe("projection", "/projections", {"discovery": discovery, "texts": ["The cat sat on the mat."]}),
        Recipe("spectral report", "/spectral-reports", spectral),
        Recipe("comparison", "/comparisons", {"models": RUNNABLE, "analyses": ["spectral"], "concept_set": "own"}),
        Recipe("damaged upload", "/attributions?depth=quick", packed(cut_short(fixture("gpt2"))), "bad_checkpoint"),
        Recipe("absent script", "/spectral-reports", {**spectral, "script": "Han"}, "bad_dataset"),
    ]
    return Recipe("long sweep", "/sweeps", {"model": "deep", "donors": ["between"]}), recipes
