"""A new suspect against a library that holds its parent among strangers."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import safe_open

from service import Service

from .attribution import registration
from .folders import named, unseen
from .measure import Run, best_of_three, job, scratch
from .setup import Setup
from .tables import Row

SIZES = (1, 20, 200)


def strangers(fingerprint: bytes) -> Iterator[bytes]:
    """Whole fingerprints that match nothing: each has a real model's responses, dealt out to the wrong words."""
    with scratch() as folder:
        (folder / "real").write_bytes(fingerprint)
        description = safe_open(folder / "real", "numpy").metadata()
    tensors, rng = safetensors.numpy.load(fingerprint), np.random.default_rng(0)
    responses = [name for name in tensors if name.startswith("neurons.") and name.endswith((".input", ".output"))]
    while True:
        order = rng.permutation(tensors[responses[0]].shape[1])
        yield safetensors.numpy.save(tensors | {name: tensors[name].take(order, 1) for name in responses}, description)


def audit(service: Service, suspect: Path, copies: Path) -> Run:
    with unseen(suspect, copies) as copy:
        return job(service, "/attributions", {"suspect": named(copy), "depth": "quick"})


@cache
def audits(setup: Setup) -> dict[int, tuple[Run, Run]]:
    """For each size of library, a restarted server's first audit and the best of its next three."""
    (parent, suspect), runs = setup.small, {}
    with setup.server(setup.stranger) as service:
        service.job("/models", registration(setup.stranger, "stranger"))
        imports = enumerate(strangers(service.send("/models/stranger/fingerprint")))
    with scratch() as data, scratch() as copies:
        with setup.server(parent, data=data) as service:
            service.job("/models", registration(parent, "parent"))
        for held, size in zip((1, *SIZES), SIZES, strict=False):
            with setup.server(data=data) as service:
                for index, fingerprint in islice(imports, size - held):
                    service.post(f"/fingerprints?name=stranger-{index}", fingerprint)
            with setup.server(parent, copies, data=data) as service:
                again = partial(audit, service, suspect, copies)
                runs[size] = again(), best_of_three(again)
    return runs


def references(setup: Setup) -> Iterator[Row]:
    runs, most = audits(setup), max(SIZES)
    alone, among = (
        Row(f"Quick attribution of an unseen suspect, against {size}", setup.small[1], "HTTP", *runs[size])
        for size in (1, most)
    )
    cold, warm = (many.seconds / one.seconds for one, many in zip(runs[1], runs[most], strict=True))
    result = runs[most][0].answer
    found = f"{result['verdict']}, {result['parent']} of {len(result['candidates'])}"
    yield alone
    yield among.beside("Forebear against 1", runs[1][0], f"{cold:.1f} times as long cold, {warm:.1f} warm; {found}")
