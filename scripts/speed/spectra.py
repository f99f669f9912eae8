"""The analyses of a spectral report."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baselines import spectral, zones
from baselines.builtin import CONCEPTS, PASSAGES

from .measure import absolute, relative
from .pytorch import baseline, load
from .setup import Setup
from .tables import Row


def read_concepts(folder: Path | None) -> spectral.Concepts:
    if not folder:
        return CONCEPTS
    return {f.stem: [line.split("\t") for line in f.read_text().splitlines()] for f in sorted(folder.iterdir())}


def ours(setup: Setup, work: str, request: dict[str, Any], **sets: str) -> tuple[Row, Any]:
    return setup.analysis(work, setup.model, "/spectral-reports", request, **sets)


def with_concepts(setup: Setup, work: str, concepts: spectral.Concepts, request: dict[str, Any]) -> tuple[Row, Any]:
    content = json.dumps({"concepts": [{"name": name, "pairs": pairs} for name, pairs in concepts.items()]})
    return ours(setup, work, {"concept_set": "own", **request}, concept_sets=content)


def report(setup: Setup) -> Iterator[Row]:
    concepts, analyses = read_concepts(setup.concepts), ["difference_of_means", "unembedding"]
    work = f"Spectrum, difference of means, unembedding and their nulls, {len(concepts)} concepts"
    row, result = with_concepts(setup, work, concepts, {"analyses": analyses})
    theirs = baseline(spectral.report, setup.model, concepts)
    ginis = (
        [one["gini"] for name in analyses for _, one in sorted(side[name]["concepts"].items())]
        for side in (result, theirs.answer)
    )
    yield row.beside("PyTorch, NumPy", theirs, f"{absolute(*ginis)} in Gini")
    yield ours(setup, "Default spectral report, with probes, on the built-in concepts", {})[0]


def injection(setup: Setup) -> Iterator[Row]:
    concepts, passages, alpha = dict(list(read_concepts(setup.concepts).items())[:2]), PASSAGES[:2], 0.3
    depth = len(zones.blocks(load(setup.model)[0]))
    layers = sorted({depth * share // 100 for share in (50, 62, 75, 87)} - {depth - 1})
    request = {"analyses": ["split_injection"], "passages": passages, "alphas": [alpha], "layers": layers}
    row, result = with_concepts(setup, "Injection, 2 concepts on 2 passages", concepts, request)
    theirs = baseline(spectral.injection, setup.model, concepts, passages, layers, alpha)
    sides = (
        [(cell["log_perplexity_change"], cell["kl"], cell["shift"]) for cell in cells]
        for cells in (result["split_injection"]["cells"], theirs.answer)
    )
    yield row.beside("PyTorch hooks", theirs, relative(*sides))


def pos_probing(setup: Setup) -> Iterator[Row]:
    conllu, request = setup.treebank.read_text(), {"analyses": ["pos_probing"], "treebank": "own"}
    row, result = ours(setup, "Part-of-speech probing", request, treebanks=conllu)
    theirs = baseline(spectral.pos_probing, setup.model, conllu)
    found, expected = (
        [side["full"], *(band[end] for band in side["bands"] for end in ("top", "bottom"))]
        for side in (result["pos_probing"], theirs.answer)
    )
    difference = absolute([probe["accuracy"] for probe in found], expected)
    yield row.beside("PyTorch, scikit-learn", theirs, f"{difference} in accuracy")


def transport(setup: Setup) -> Iterator[Row]:
    pairs = [json.loads(line) for line in setup.paired_contexts.read_text().split("\n") if line][:100]
    pairs = [{**pair, **{f"contexts{side}": pair[f"contexts{side}"][:1] for side in "01"}} for pair in pairs]
    work, methods = f"Transport, {len(pairs)} pairs with one context a word", ("naive", "whitened")
    row, result = ours(setup, work, {"analyses": ["transport"], "paired_contexts": "own"}, corpora=json.dumps(pairs))
    theirs = baseline(spectral.transport, setup.model, pairs)
    difference = absolute([result["transport"][m]["cosine"] for m in methods], [theirs.answer[m] for m in methods])
    yield row.beside("PyTorch, NumPy", theirs, f"{difference} in cosine")
