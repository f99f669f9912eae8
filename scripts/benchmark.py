#!/usr/bin/env python3
"""Time Forebear's analyses through HTTP beside the PyTorch baselines, and compare their answers.

Each job meets a new server and database, so that nothing is cached: its time includes hashing and
loading the model, which the baseline's leaves out.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from baselines import spectral, zones
from service import Service

ROOT = Path(__file__).parent.parent
GROUPS = json.loads((ROOT / "assets/probes.json").read_text())["groups"]
PASSAGES = (ROOT / "assets/passages.txt").read_text().splitlines()

# Forebear's seconds, the baseline's, and how far their answers differ.
Row = tuple[float, float, str]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def relative(ours: Any, theirs: Any) -> str:
    return f"{np.max(np.abs(np.subtract(ours, theirs)) / np.maximum(np.abs(theirs), 1e-4)):.0e} relative"


def absolute(ours: Any, theirs: Any) -> str:
    return f"{np.max(np.abs(np.subtract(ours, theirs))):.0e}"


def read_concepts(folder: Path | None) -> spectral.Concepts:
    if folder:
        return {f.stem: [line.split("\t") for line in f.read_text().splitlines()] for f in sorted(folder.iterdir())}
    concepts: spectral.Concepts = {}
    for row in csv.DictReader((ROOT / "assets/concepts.csv").read_text().splitlines()):
        concepts.setdefault(row["concept"], []).append([row["first"], row["second"]])
    return dict(sorted(concepts.items()))


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.concepts = args, read_concepts(args.concepts)
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        zones.last_token_states(self.model, self.tokenizer, PASSAGES[:1])

    def job(self, route: str, request: dict[str, Any], **sets: str) -> tuple[float, Any]:
        with tempfile.TemporaryDirectory() as data, Service(self.args.binary, Path(data), self.args.model) as service:
            for kind, content in sets.items():
                service.post(f"/{kind.replace('_', '-')}?name=own", content.encode())
            return timed(lambda: service.job(route, {"model": "file:.", **request}))

    def concept_job(self, concepts: spectral.Concepts, request: dict[str, Any]) -> tuple[float, Any]:
        content = json.dumps({"concepts": [{"name": name, "pairs": pairs} for name, pairs in concepts.items()]})
        return self.job("/spectral-reports", {"concept_set": "own", **request}, concept_sets=content)

    def states(self) -> zones.States:
        return zones.last_token_states(self.model, self.tokenizer, zones.prompts_of(GROUPS))

    def attribution(self) -> Row:
        """Command against command, the best of three, with the model as the only reference."""
        request = {"suspect": f"file:{self.args.suspect}", "against": [f"file:{self.args.model}"], "depth": "quick"}

        def best(command: list[Any], sent: str = "") -> tuple[float, Any]:
            run = partial(subprocess.run, command, input=sent, text=True, capture_output=True)
            seconds, finished = min((timed(run) for _ in range(3)), key=lambda outcome: outcome[0])
            return seconds, json.loads(finished.stdout)

        ours, result = best([self.args.binary, "run", "attribution", "-"], json.dumps(request))
        theirs, _ = best(
            [Path(sys.executable).with_name("modeldna"), "compare", self.args.suspect, self.args.model, "--json"]
        )
        return ours, theirs, f"(verdict: {result['verdict']})"

    def discovery(self) -> Row:
        def baseline() -> list[np.ndarray]:
            states, layers = self.states(), range(len(zones.blocks(self.model)))
            return [zones.solve(states, group, layer, 32)[0] for group in GROUPS for layer in layers]

        (ours, result), (theirs, values) = self.job("/discoveries", {}), timed(baseline)
        return (
            ours,
            theirs,
            relative([at["eigenvalues"] for group in result["groups"] for at in group["layers"]], values),
        )

    def sweep(self) -> Row:
        def baseline() -> list[dict[str, Any]]:
            states = self.states()
            return [c for g in GROUPS for c in zones.sweep(self.model, self.tokenizer, states, GROUPS, g, 32, 1.0)]

        (ours, result), (theirs, cells) = self.job("/sweeps", {}), timed(baseline)
        return ours, theirs, relative(*([(c["kl"], c["mse"]) for c in side] for side in (result["cells"], cells)))

    def spectral(self) -> Row:
        analyses = ["difference_of_means", "unembedding"]
        ours, result = self.concept_job(self.concepts, {"analyses": analyses})
        theirs, expected = timed(lambda: spectral.report(self.model, self.tokenizer, self.concepts))
        ginis = (
            [one["gini"] for name in analyses for _, one in sorted(side[name]["concepts"].items())]
            for side in (result, expected)
        )
        return ours, theirs, absolute(*ginis)

    def injection(self) -> Row:
        concepts, depth = dict(list(self.concepts.items())[:2]), len(zones.blocks(self.model))
        layers = sorted({depth * share // 100 for share in (50, 62, 75, 87)} - {depth - 1})
        request = {"analyses": ["split_injection"], "passages": PASSAGES[:2], "alphas": [0.3], "layers": layers}
        ours, result = self.concept_job(concepts, request)
        theirs, cells = timed(
            lambda: spectral.injection(self.model, self.tokenizer, concepts, PASSAGES[:2], layers, 0.3)
        )
        sides = (result["split_injection"]["cells"], cells)
        return (
            ours,
            theirs,
            relative(*([(c["log_perplexity_change"], c["kl"], c["shift"]) for c in side] for side in sides)),
        )

    def pos_probing(self) -> Row:
        conllu = self.args.treebank.read_text()
        ours, result = self.job("/spectral-reports", {"analyses": ["pos_probing"], "treebank": "own"}, treebanks=conllu)
        theirs, expected = timed(lambda: spectral.pos_probing(self.model, self.tokenizer, conllu))
        found, ends = result["pos_probing"], ("top", "bottom")
        accuracies = [found["full"]["accuracy"], *(band[end]["accuracy"] for band in found["bands"] for end in ends)]
        return (
            ours,
            theirs,
            absolute(accuracies, [expected["full"], *(band[end] for band in expected["bands"] for end in ends)]),
        )

    def transport(self) -> Row:
        pairs = [json.loads(line) for line in self.args.paired_contexts.read_text().split("\n") if line][:100]
        pairs = [{**pair, **{f"contexts{side}": pair[f"contexts{side}"][:1] for side in "01"}} for pair in pairs]
        request = {"analyses": ["transport"], "paired_contexts": "own"}
        ours, result = self.job("/spectral-reports", request, corpora=json.dumps(pairs))
        theirs, expected = timed(lambda: spectral.transport(self.model, self.tokenizer, pairs))
        methods = ("naive", "whitened")
        return (
            ours,
            theirs,
            absolute([result["transport"][m]["cosine"] for m in methods], [expected[m] for m in methods]),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model's folder")
    parser.add_argument("--binary", default=ROOT / "target/release/forebear")
    parser.add_argument(
        "--concepts", type=Path, help="a folder of tab-separated pair files; by default the built-in set"
    )
    parser.add_argument("--suspect", help="another model's folder, for attribution beside modelDNA")
    parser.add_argument("--treebank", type=Path, help="a CoNLL-U file, for pos_probing")
    parser.add_argument("--paired-contexts", type=Path, help="a JSON Lines file, for transport")
    parser.add_argument("--only", nargs="+", help="the rows to run")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    optional = {"attribution": args.suspect, "pos_probing": args.treebank, "transport": args.paired_contexts}
    rows = args.only or ["discovery", "sweep", "spectral", "injection", *(name for name in optional if optional[name])]
    benchmark = Benchmark(args)
    print("| Work | Forebear | Baseline | Ratio | Largest difference |\n| --- | --- | --- | --- | --- |")
    for name in rows:
        ours, theirs, difference = getattr(benchmark, name)()
        print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.1f} | {difference} |", flush=True)


if __name__ == "__main__":
    main()
