"""Runs one peer on pairs of models, as its own `compare` command does, but reading each model once.

peers.py cisco|modeldna MODELS OUT < PAIRS.json
"""

import json
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

Compare = Callable[[str, str], str]


def once(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """Remembers failures too."""

    @cache
    def attempt(model: str) -> Any:
        try:
            return read(model)
        except Exception as error:
            return error

    def remembered(model: str) -> Any:
        if isinstance(found := attempt(model), Exception):
            raise found
        return found

    return remembered


def cisco(scratch: Path) -> Compare:
    from provenancekit.core.scanner import ModelProvenanceScanner
    from provenancekit.services.cache import CacheService

    scanner = ModelProvenanceScanner(cache=CacheService(scratch))
    scanner._extract_model = once(scanner._extract_model)
    return lambda suspect, reference: scanner.compare(suspect, reference).scores.provenance_decision


def modeldna(_scratch: Path) -> Compare:
    from modeldna import scan

    fingerprint = once(lambda model: scan.extract_fingerprint(scan.open_source(model), mode="fast", model_id=model))

    def compare(suspect: str, reference: str) -> str:
        ours, theirs = fingerprint(suspect), fingerprint(reference)
        types = {"suspect_dtype": ours.arch.torch_dtype, "candidate_dtypes": {reference: theirs.arch.torch_dtype}}
        return scan.judge([(scan.compare_fingerprints(ours, theirs), reference)], **types).verdict.value

    return compare


def main() -> None:
    name, models, out = sys.argv[1:]
    said = {}
    with tempfile.TemporaryDirectory() as scratch:
        compare = {"cisco": cisco, "modeldna": modeldna}[name](Path(scratch))
        for suspect, reference in json.load(sys.stdin):
            try:
                said[f"{suspect} {reference}"] = compare(f"{models}/{suspect}", f"{models}/{reference}")
            except Exception as error:
                said[f"{suspect} {reference}"] = f"error: {error}"[:200]
    Path(out).write_text(json.dumps(said, indent=0))


if __name__ == "__main__":
    main()
