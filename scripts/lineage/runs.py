"""Runs Forebear and its peers on the benchmark, and keeps what each said in the folder `results`."""

import json
import subprocess
from pathlib import Path
from typing import Any

from service import Service

from . import teachers
from .cases import CASES, library, pairs

ROOT = Path(__file__).parent.parent.parent

# The models of the signature's tables: a base, its fine-tune and its distilled child, where it has them.
SIGNATURES: dict[str, list[str | None]] = {
    "SmolLM2-135M": ["SmolLM2-135M-Instruct", "student-SmolLM2-135M-pretrained"],
    "SmolLM2-360M": ["SmolLM2-360M-Instruct", "student-SmolLM2-360M-pretrained"],
    "SmolLM-135M": ["SmolLM-135M-Instruct", "student-SmolLM-135M-1"],
    "gpt2": [None, "distilgpt2"],
}


def stored(models: Path, name: str) -> Path:
    (models / "results").mkdir(exist_ok=True)
    return models / "results" / f"{name}.json"


def read(models: Path, name: str) -> Any:
    return json.loads(stored(models, name).read_text())


def attribute(service: Service, suspect: str, against: list[str], **options: Any) -> Any:
    for name in against:
        service.register(name)
    return service.job("/attributions", {"suspect": f"file:{suspect}", "against": against, **options})


def forebear(service: Service, models: Path, half: str, depth: str) -> None:
    # The verdict does not rest on the signature, so one group of prompts will do.
    first_group = json.loads((ROOT / "assets/probes.json").read_text())["groups"][:1]
    service.post("/probe-sets?name=one", {"groups": first_group})
    results = {}
    for case in (case for case in CASES if case.half == half):
        against = [reference.name for reference in library(case)]
        results[case.name] = attribute(service, case.name, against, depth=depth, probe_set="one")
    stored(models, f"{half}-{depth}").write_text(json.dumps(results))


def signatures(service: Service, models: Path, text: Path) -> None:
    suspects = [name for base, children in SIGNATURES.items() for name in [base, *children] if name]
    students = [teachers.name_of(*student) for student in teachers.STUDENTS]
    found = {
        "tables": {name: attribute(service, name, list(SIGNATURES)) for name in suspects},
        "students": {name: attribute(service, name, teachers.TEACHERS) for name in students},
        "regressions": teachers.regressions(models, text),
    }
    stored(models, "signatures").write_text(json.dumps(found))


def peer(models: Path, name: str, python: str) -> None:
    """`python` is that of an environment in which the peer is installed."""
    wanted = [(case.name, other) for case in CASES if case.half == "reported" for kind in pairs(case) for other in kind]
    command = [python, str(Path(__file__).with_name("peers.py")), name, str(models), str(stored(models, name))]
    subprocess.run(command, input=json.dumps(wanted), text=True, check=True)
