"""Discoveries, sweeps, projections and comparisons."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from baselines import zones
from baselines.builtin import GROUPS

from . import floor
from .folders import named
from .measure import Run, relative, scratch
from .pytorch import baseline, load
from .setup import Setup, cold_and_warm
from .tables import Row

# PyTorch takes minutes to sweep every group of a larger model.
FEW_GROUPS = GROUPS[:2]

# The built-in prompts in words whose states no discovery has cached.
NEW_TEXTS = [f"Tell me: {prompt}" for prompt in zones.prompts_of(GROUPS)[:100]]


def only(groups: list[zones.Group]) -> dict[str, Any]:
    return {"groups": [group["name"] for group in groups]}


@cache
def our_discovery(setup: Setup, model: Path) -> tuple[Row, Any]:
    row, result = setup.analysis(f"Discovery, {len(GROUPS)} groups", model, "/discoveries", {})
    return row, zones.eigenvalues_in(result)


def discovery(setup: Setup) -> Iterator[Row]:
    for model, _ in setup.pairs:
        (row, values), theirs = our_discovery(setup, model), baseline(zones.discovery, model, GROUPS)
        yield row.beside("PyTorch, NumPy", theirs, relative(values, theirs.answer))


def discovery_the_papers_way(setup: Setup) -> Iterator[Row]:
    (row, values), theirs = our_discovery(setup, setup.model), baseline(zones.dense_discovery, setup.model, GROUPS)
    yield row.beside("A prompt at a time, dense solve", theirs, relative(values, theirs.answer))


def sweep_of(setup: Setup, model: Path, swept: list[zones.Group]) -> Row:
    row, result = setup.analysis(f"Default sweep, {len(swept)} groups", model, "/sweeps", only(swept))
    theirs = baseline(zones.default_sweep, model, GROUPS, swept)
    sides = ([(cell["kl"], cell["mse"]) for cell in cells] for cells in (result["cells"], theirs.answer))
    return row.beside("PyTorch hooks", theirs, relative(*sides))


def sweep(setup: Setup) -> Iterator[Row]:
    yield sweep_of(setup, setup.model, GROUPS)


def large_sweep(setup: Setup) -> Iterator[Row]:
    yield sweep_of(setup, setup.large[0], FEW_GROUPS)


def head_heavy_sweep(setup: Setup) -> Iterator[Row]:
    row = sweep_of(setup, setup.head_heavy, GROUPS)
    yield row
    assert row.cold
    flops, rate = floor.sweep_flops(*load(setup.head_heavy), GROUPS, GROUPS), floor.flops_a_second()
    note = f"{row.cold.seconds * rate / flops:.2f} times the floor: {flops / 1e9:.0f} GFLOP at {rate / 1e9:.0f} GFLOP/s"
    yield row.beside("The arithmetic floor", Run(flops / rate), note)


def projection(setup: Setup) -> Iterator[Row]:
    with scratch() as data:
        with setup.server(setup.model, data=data) as service:
            request = {"discovery": service.post("/discoveries", {"model": named(setup.model)})["id"]}
        with setup.server(setup.model, data=data) as service:
            work = f"Projection, {len(NEW_TEXTS)} texts"
            yield cold_and_warm(service, work, setup.model, "/projections", {**request, "texts": NEW_TEXTS})[0]


def comparison(setup: Setup) -> Iterator[Row]:
    request = {"models": [named(model) for model in setup.small]}
    with setup.server(*setup.small) as service:
        yield cold_and_warm(service, "Comparison with its fine-tune", setup.model, "/comparisons", request)[0]
