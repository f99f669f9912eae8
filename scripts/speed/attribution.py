"""Attribution against one reference, beside modelDNA and Cisco's Model Provenance Kit."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .folders import named, read_into_page_cache, unseen
from .measure import Run, best_of_three, command, scratch
from .setup import Setup, cold_and_warm
from .tables import Row


def request(suspect: Path, reference: Path, depth: str = "quick") -> dict[str, Any]:
    return {"suspect": named(suspect), "against": [named(reference)], "depth": depth}


def registration(model: Path, name: str, depth: str = "quick") -> dict[str, Any]:
    return {"source": named(model), "name": name, "reference": True, "depth": depth}


def modeldna(suspect: Path, reference: Path) -> Run:
    run = command(Path(sys.executable).with_name("modeldna"), "compare", suspect, reference, "--json")
    return Run(run.seconds, run.answer["verdict"]["verdict"])


def cisco(kit: Path, suspect: Path, reference: Path) -> Run:
    with scratch() as cache:
        run = command(kit, "compare", suspect, reference, "--json", "--cache-dir", cache)
    return Run(run.seconds, run.answer["scores"]["provenance_decision"])


def through_attribute(setup: Setup, base: Path, tuned: Path) -> Row:
    """Cold, the command makes a database of its own. Warm, a running server has the reference but not the suspect."""

    def attribute(suspect: Path, *where: Any) -> Run:
        return command(setup.binary, "attribute", suspect, "--against", base, "--depth=quick", "--json", *where)

    with scratch() as data:
        cold = attribute(tuned, "--data-dir", data)
        with scratch() as copies, setup.server(base, copies, data=data), unseen(tuned, copies) as suspect:
            warm = attribute(suspect, "--data-dir", data)
    return Row("Quick attribution", tuned, "CLI `attribute`", cold, warm)


def through_http(setup: Setup, base: Path, tuned: Path, depth: str) -> Row:
    work = f"{depth.capitalize()} attribution"
    with setup.server(base, tuned) as service:
        row, result = cold_and_warm(service, work, tuned, "/attributions", request(tuned, base, depth))
    row.note = result["verdict"]
    return row


def beside(row: Row, peer: str, theirs: Run) -> Row:
    assert row.cold
    return row.beside(peer, theirs, f"{row.cold.answer['verdict']}; the peer says {theirs.answer}")


def quick(setup: Setup) -> Iterator[Row]:
    for base, tuned in setup.pairs:
        read_into_page_cache(base, tuned)
        ours = best_of_three(partial(setup.run, "attribution", request(tuned, base)))
        row, dna = Row("Quick attribution", tuned, "CLI `run`", ours), best_of_three(partial(modeldna, tuned, base))
        yield beside(row, "modelDNA", dna)
        if setup.cisco:
            yield beside(row, "Cisco's kit", best_of_three(partial(cisco, setup.cisco, tuned, base)))
        yield beside(through_http(setup, base, tuned, "quick"), "modelDNA", dna)
        yield beside(through_attribute(setup, base, tuned), "modelDNA", dna)


def full(setup: Setup) -> Iterator[Row]:
    for base, tuned in setup.pairs:
        yield through_http(setup, base, tuned, "full")


def register(setup: Setup) -> Iterator[Row]:
    for base, depth in [*((base, "quick") for base, _ in setup.pairs), (setup.model, "full")]:
        work = f"Registering a reference, {depth}"
        with setup.server(base) as service:
            yield cold_and_warm(service, work, base, "/models", registration(base, "base", depth))[0]
