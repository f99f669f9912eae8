"""The sets that Forebear ships with."""

import csv
import json
from pathlib import Path

ASSETS = Path(__file__).parent.parent.parent / "assets"

GROUPS = json.loads((ASSETS / "probes.json").read_text())["groups"]
PASSAGES = (ASSETS / "passages.txt").read_text().splitlines()

_ROWS = list(csv.DictReader((ASSETS / "concepts.csv").read_text().splitlines()))
CONCEPTS = {
    name: [[row["first"], row["second"]] for row in _ROWS if row["concept"] == name]
    for name in sorted({row["concept"] for row in _ROWS})
}
