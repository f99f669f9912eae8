"""The service's own costs: polling, a large upload, and a repeated request."""

import json
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baselines.builtin import GROUPS
from service import AUTHORIZATION, Service

from . import attribution
from .folders import files_of, named, read_into_page_cache
from .measure import Run, command, job, scratch
from .setup import Setup
from .subspaces import NEW_TEXTS
from .tables import Row, size

MOST_CELLS = 5000
CELLS_A_GROUP = 6


def status_of(service: Service, route: str) -> str:
    return json.loads(service.send(route, headers={}))["status"]


def start_long_sweep(service: Service, model: Path) -> str:
    """The route of a running sweep with as many cells as one may have."""
    layers = service.job("/models", attribution.registration(model, "swept"))["layers"]
    alphas = list(range(1, 1 + MOST_CELLS // (CELLS_A_GROUP * len(GROUPS) * layers)))
    route = "/jobs/" + json.loads(service.send("/sweeps", {"model": "swept", "alphas": alphas}, headers={}))["id"]
    while status_of(service, route) == "queued":
        time.sleep(0.01)
    return route


def polling(setup: Setup) -> Iterator[Row]:
    with setup.server(setup.model) as service:
        route = start_long_sweep(service, setup.model)
        load = ["--threads=1", "--connections=16", "--duration=5s", "--latency", "--header", AUTHORIZATION]
        report = command("wrk", *load, f"{service.url}/v1{route}", parse=str).answer
        status, peak = status_of(service, route), service.peak_memory()
        if status == "running":
            service.post(f"{route}/cancel", b"")
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(report)
    rate, p99 = (re.findall(rf"{label}\s+(\S+)\n", report)[0] for label in ("Requests/sec:", " 99%"))
    mean, unit = re.findall(r"Latency\s+([\d.]+)(us|ms|s)", report)[0]
    poll = Run(float(mean) * {"us": 1e-6, "ms": 1e-3, "s": 1}[unit], peak=peak)
    note = f"{float(rate):,.0f} requests a second, p99 {p99}" + (
        "" if status == "running" else "; the sweep ended early"
    )
    yield Row("Polling during a sweep, 16 connections", setup.model, "HTTP", warm=poll, note=note)


def shell(line: str) -> Run:
    return command("bash", "-e", "-o", "pipefail", "-c", line, parse=str)


def upload(setup: Setup) -> Iterator[Row]:
    model, files = setup.largest, [str(path) for path in files_of(setup.largest)]
    read_into_page_cache(model)
    with scratch() as copy:
        to = shlex.quote(str(copy))
        theirs = shell(f"cp --reflink=never {shlex.join(files)} {to}; sync {to}/*; openssl dgst -sha256 {to}/*")
    curl = shlex.join(["curl", "--silent", "--show-error", "--fail", "--noproxy", "*", "--header", AUTHORIZATION])
    ways = {
        "tar": f"tar ch -C {shlex.quote(str(model))} . | {curl} -X POST -T -",
        "form": f"{curl} {shlex.join(word for path in files for word in ('-F', f'file=@{path}'))}",
    }
    total = size(sum(Path(path).stat().st_size for path in files))
    for way, line in ways.items():
        with setup.server(model) as service:
            ours = Run(shell(f"{line} {service.url}/v1/uploads").seconds, peak=service.peak_memory())
        row = Row(f"Upload of {total}, as a {way}", model, "HTTP", ours)
        yield row.beside("cp, sync, openssl", theirs, f"{ours.seconds / theirs.seconds:.2f} times as long")


def repeat(setup: Setup) -> Iterator[Row]:
    (base, tuned), default = setup.small, {"model": named(setup.model)}
    with setup.server(base, tuned) as service:
        requests: dict[str, Any] = {
            "/models": attribution.registration(base, "base"),
            "/attributions": attribution.request(tuned, base, "full"),
            "/discoveries": default,
            "/sweeps": default,
            "/projections": {"discovery": service.post("/discoveries", default)["id"], "texts": NEW_TEXTS},
            "/spectral-reports": default,
            "/comparisons": {"models": [named(base), named(tuned)]},
        }
        for route, request in requests.items():
            service.job(route, request)
            seconds = sorted(job(service, route, request, computed=False).seconds for _ in range(9))
            yield Row(f"A repeated request to `{route}`", base, "HTTP", warm=Run(seconds[4]), note="median of 9")
