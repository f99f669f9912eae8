"""Whether two runs of one request gave the same result."""

import math
import re
from typing import Any

# These tell of the run and not of the answer.
INCIDENTAL = {"created_at", "computed_prompts"}
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def difference(ours: Any, theirs: Any, path: str = "result") -> str | None:
    """The first one that is more than rounding, or than the id of an upload."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        parts = [(ours[key], theirs[key], f"{path}.{key}") for key in ours if key not in INCIDENTAL]
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        parts = [(item, theirs[index], f"{path}[{index}]") for index, item in enumerate(ours)]
    else:
        return None if alike(ours, theirs) else f"{path} is {ours!r:.100} and {theirs!r:.100}"
    return next(filter(None, (difference(*part) for part in parts)), None)


def alike(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-6)
    if isinstance(ours, str) and isinstance(theirs, str):
        return UUID.sub("", ours) == UUID.sub("", theirs)
    return ours == theirs
