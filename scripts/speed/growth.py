"""Time and peak memory as each input grows tenfold. All but the references are whole `forebear run` commands."""

import json
from collections.abc import Iterator

from baselines import zones
from baselines.builtin import GROUPS

from . import attribution, library
from .folders import named, read_into_page_cache, unseen
from .measure import scratch
from .setup import Setup
from .subspaces import only
from .tables import Growth

# Each opens one copy of the prompts, so copies share no prefix and each shares within itself as the original does.
OPENINGS = ["", "Now: ", "Next: ", "Also: ", "Then: ", "First: ", "Again: ", "Please: ", "Quick: ", "Last: "]


def tenfold(group: zones.Group) -> zones.Group:
    def grown(split: str) -> dict[str, list[str]]:
        return {role: [o + p for o in OPENINGS for p in group[split][role]] for role in ("preserving", "changing")}

    return {"name": group["name"], "anchor": group["anchor"], **{s: grown(s) for s in ("discovery", "validation")}}


def prompts(setup: Setup) -> Growth:
    request = {"model": named(setup.model)}
    with scratch() as folder:
        (folder / "probes.json").write_text(json.dumps({"groups": [tenfold(group) for group in GROUPS]}))
        runs = [setup.run("discovery", request | more) for more in ({}, {"probe_set": str(folder / "probes.json")})]
    return Growth(f"Discovery, {len(GROUPS)} groups", "prompts", [run.answer["computed_prompts"] for run in runs], runs)


def cells(setup: Setup) -> Growth:
    request = {"model": named(setup.model), **only(GROUPS[:1])}
    runs = [setup.run("sweep", {**request, "alphas": [(i + 1) / n for i in range(n)]}) for n in (1, 10)]
    return Growth("Sweep, one group", "cells", [len(run.answer["cells"]) for run in runs], runs)


def references(setup: Setup) -> Growth:
    sizes = list(library.SIZES[-2:])
    cold = [library.audits(setup)[size][0] for size in sizes]
    return Growth("Quick attribution of an unseen suspect, by a server", "references", sizes, cold)


def model_size(setup: Setup) -> Iterator[Growth]:
    audits, discoveries = [], []
    for model in (setup.model, setup.largest):
        read_into_page_cache(model)
        # Under its own digest a model could be recognised without being compared.
        with scratch() as folder, unseen(model, folder, linked=True) as twin:
            audits.append(setup.run("attribution", attribution.request(twin, model)))
        discoveries.append(setup.run("discovery", {"model": named(model), **only(GROUPS[:1])}))
    parameters = [run.answer["reproduce"]["models"][0]["outline"]["parameters"] for run in discoveries]
    yield Growth("Quick attribution against the same weights", "parameters", parameters, audits)
    yield Growth("Discovery, one group", "parameters", parameters, discoveries)


def table(setup: Setup) -> Iterator[Growth]:
    read_into_page_cache(setup.model)
    yield prompts(setup)
    yield cells(setup)
    if setup.stranger:
        yield references(setup)
    if setup.largest:
        yield from model_size(setup)
