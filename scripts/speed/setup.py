"""The benchmark's inputs, and the ways to run Forebear on them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from service import Service

from .folders import named, read_into_page_cache
from .measure import Run, command, job, scratch
from .tables import Row


@dataclass(frozen=True, eq=False)
class Setup:
    """The command line's options. A row runs only if those that it needs were given."""

    binary: Path
    small: list[Path]
    large: list[Path]
    head_heavy: Path
    stranger: Path
    largest: Path
    concepts: Path | None
    treebank: Path
    paired_contexts: Path
    cisco: Path | None

    @property
    def model(self) -> Path:
        return self.small[0]

    @property
    def pairs(self) -> list[list[Path]]:
        return [pair for pair in (self.small, self.large) if pair]

    @contextmanager
    def server(self, *roots: Path, data: Path | None = None) -> Iterator[Service]:
        """A new process that may read these folders, on a new data folder unless one is given."""
        read_into_page_cache(*roots)
        with scratch() as fresh, Service(self.binary, data or fresh, *roots) as service:
            yield service

    def run(self, kind: str, request: dict[str, Any]) -> Run:
        return command(self.binary, "run", kind, "-", sent=json.dumps(request))

    def analysis(self, work: str, model: Path, route: str, request: dict[str, Any], **sets: str) -> tuple[Row, Any]:
        """One model's job on a new server, which holds each of `sets` under the name `own`."""
        with self.server(model) as service:
            for kind, content in sets.items():
                service.post(f"/{kind.replace('_', '-')}?name=own", content.encode())
            return cold_and_warm(service, work, model, route, {"model": named(model), **request})


def cold_and_warm(service: Service, work: str, model: Path, route: str, request: dict[str, Any]) -> tuple[Row, Any]:
    """The row, and the job's result."""
    cold, warm = (job(service, route, request) for _ in range(2))
    return Row(work, model, "HTTP", cold, warm), cold.answer
