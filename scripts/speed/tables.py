"""The two Markdown tables."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import ClassVar

from .measure import Run


def duration(run: Run | None) -> str:
    if not run:
        return ""
    return f"{run.seconds:.3g} s" if run.seconds >= 0.1 else f"{1000 * run.seconds:.3g} ms"


def size(count: int | None) -> str:
    return f"{count / 1e6:,.0f} MB" if count else ""


@dataclass
class Row:
    work: str
    model: Path
    through: str
    cold: Run | None = None
    warm: Run | None = None
    peer: str = ""
    theirs: Run | None = None
    note: str = ""

    HEADER: ClassVar[str] = (
        "Work | Model | Through | Cold | Warm | Peak memory | Peer | Peer's time | Ratio | Largest difference, or note"
    )

    def beside(self, peer: str, theirs: Run, note: str) -> "Row":
        return replace(self, peer=peer, theirs=theirs, note=note)

    def cells(self) -> list[str]:
        peak = max((run.peak or 0 for run in (self.cold, self.warm) if run), default=0)
        ratio = f"{self.theirs.seconds / self.cold.seconds:.3g}" if self.theirs and self.cold else ""
        ours = [self.work, self.model.name, self.through, duration(self.cold), duration(self.warm), size(peak)]
        return [*ours, self.peer, duration(self.theirs), ratio, self.note]


@dataclass
class Growth:
    work: str
    unit: str
    counts: list[int]
    runs: list[Run]

    HEADER: ClassVar[str] = "Work | Input | Times the input | Time | Times as long | Peak memory | Times the memory"

    def cells(self) -> list[str]:
        (few, many), (before, after) = self.counts, self.runs
        assert before.peak and after.peak
        return [
            self.work,
            f"{few:,}; {many:,} {self.unit}",
            f"{many / few:.1f}",
            f"{duration(before)}; {duration(after)}",
            f"{after.seconds / before.seconds:.1f}",
            f"{size(before.peak)}; {size(after.peak)}",
            f"{after.peak / before.peak:.1f}",
        ]


def show(rows: Iterable[Row | Growth]) -> None:
    """Prints each row as soon as it is measured."""
    for header, table in groupby(rows, lambda row: row.HEADER):
        print(f"| {header} |\n|{' --- |' * len(header.split('|'))}")
        for row in table:
            print(f"| {' | '.join(row.cells())} |", flush=True)
        print()
