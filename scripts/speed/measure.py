"""Time, peak memory, and how far two answers differ."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from service import ENVIRONMENT, WAIT, Service, result_of

# The peers must not be timed waiting for the Hub.
OFFLINE = {**ENVIRONMENT, "HF_HUB_OFFLINE": "1"}


@dataclass
class Run:
    seconds: float
    answer: Any = None
    peak: int | None = None


def timed(work: Callable[[], Any]) -> Run:
    start = time.perf_counter()
    answer = work()
    return Run(time.perf_counter() - start, answer)


def best_of_three(attempt: Callable[[], Run]) -> Run:
    return min((attempt() for _ in range(3)), key=lambda run: run.seconds)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="forebear-benchmark-") as folder:
        yield Path(folder)


def command(*words: Any, sent: str = "", parse: Callable[[str], Any] = json.loads) -> Run:
    """GNU time reads the peak, since a direct child's `ru_maxrss` starts from this process's size."""
    with scratch() as folder:
        line = ["time", "--quiet", "--format=%M", f"--output={folder / 'peak'}", *map(str, words)]
        run = timed(lambda: subprocess.run(line, input=sent, text=True, capture_output=True, env=OFFLINE))
        # Some verdicts have an exit code of their own, so only one without an answer is a failure.
        if run.answer.returncode and not run.answer.stdout:
            raise RuntimeError(f"{words[0]} failed: {run.answer.stderr}")
        return Run(run.seconds, parse(run.answer.stdout), 1024 * int((folder / "peak").read_text()))


def job(service: Service, route: str, request: Any, *, computed: bool = True) -> Run:
    """Timed to the answer's last byte. Unless `computed`, the server may copy an earlier result."""
    headers = {**WAIT, "Cache-Control": "no-cache"} if computed else WAIT
    run = timed(lambda: service.send(route, request, headers))
    return Run(run.seconds, result_of(json.loads(run.answer)), service.peak_memory())


def relative(ours: Any, theirs: Any) -> str:
    return f"{np.max(np.abs(np.subtract(ours, theirs)) / np.maximum(np.abs(theirs), 1e-4)):.0e} relative"


def absolute(ours: Any, theirs: Any) -> str:
    return f"{np.max(np.abs(np.subtract(ours, theirs))):.0e}"
