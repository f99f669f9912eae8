"""The benchmark's results as Markdown tables, and the null that Forebear is built with."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from . import teachers
from .cases import BY_NAME, CASES, Case, library, pairs, roots
from .runs import ROOT, SIGNATURES, read, stored

NARROW = 128
MODELDNA_MATCHES = ("EXACT_COPY", "QUANTIZED_COPY", "FINE_TUNE", "SAME_LINEAGE", "LIKELY_MERGE")


def table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def candidate(result: Any, name: str) -> Any:
    return next(candidate for candidate in result["candidates"] if candidate["model"] == name)


def unrelated_looks(results: Any) -> Iterator[tuple[str, str, str, Any]]:
    """Each look at each pair of unrelated lineages, once: relatives would only repeat each other's counts."""
    seen = set()
    for name, result in results.items():
        widths = {
            model["model"].removeprefix("file:"): model["outline"]["width"] for model in result["reproduce"]["models"]
        }
        for other in pairs(BY_NAME[name])[1] if len(roots(name)) == 1 else []:
            for look in candidate(result, other)["looks"]:
                if (key := (min(roots(name)), other, look["look"])) not in seen:
                    seen.add(key)
                    yield key[0], other, "narrow" if min(widths[name], widths[other]) < NARROW else "wide", look


def null_of(results: Any) -> dict[str, Any]:
    looks = list(unrelated_looks(results))
    null: dict[str, Any] = {"model_pairs": len({frozenset(look[:2]) for look in looks}), "wide": {}, "narrow": {}}
    for _, _, width, look in looks:
        tally = null[width].setdefault(look["look"], {"ends": [], "others": []})
        for place in tally:
            tally[place] = [a + b for a, b in zip_longest(tally[place], look[place], fillvalue=0)]
    return null


def halves_run(models: Path) -> list[str]:
    return [half for half in ("tuning", "reported") if stored(models, f"{half}-full").exists()]


def calibrate(models: Path) -> None:
    """From every half that has been run."""
    results = {name: result for half in halves_run(models) for name, result in read(models, f"{half}-full").items()}
    (ROOT / "assets/calibration.json").write_text(json.dumps(null_of(results)) + "\n")


def null_table(models: Path, halves: list[str]) -> None:
    nulls = [null_of(read(models, f"{half}-full")) for half in halves]

    def cell(null: Any, width: str, look: str) -> str:
        tally = null[width].get(look, {"ends": [], "others": []})
        return f"{len(tally['ends']) - 1}, {len(tally['others']) - 1} of {sum(tally['ends'] + tally['others']):,}"

    kinds = [(null, width) for null in nulls for width in ("wide", "narrow")]
    header = ["Look", *(f"{half}, {width}" for half in halves for width in ("wide", "narrow"))]
    table(header, ([look, *(cell(*kind, look) for kind in kinds)] for look in nulls[0]["wide"]))
    print("Pairs of lineages:", [null["model_pairs"] for null in nulls], "\n")


def share(flags: Iterable[bool]) -> str:
    counts = Counter(flags)
    return f"{counts[True]} of {counts.total()}"


def side_by_side(models: Path, half: str) -> None:
    """A tool's answer on a pair is `match`, `none`, `open` where it abstains, or `error`."""

    def ours(depth: str) -> Callable[[str, str], str]:
        results, words = read(models, f"{half}-{depth}"), {"derived": "match", "no_match": "none"}
        return lambda suspect, other: words.get(candidate(results[suspect], other)["verdict"], "open")

    def peer(name: str, matches: tuple[str, ...], clears: tuple[str, ...]) -> Callable[[str, str], str]:
        said, kinds = read(models, name), {matches: "match", clears: "none", ("error",): "error"}
        return lambda *pair: next((k for starts, k in kinds.items() if said[" ".join(pair)].startswith(starts)), "open")

    tools = {f"Forebear `{depth}`": ours(depth) for depth in ("full", "quick")}
    if half == "reported" and stored(models, "cisco").exists() and stored(models, "modeldna").exists():
        tools["Cisco's kit"] = peer("cisco", ("Confirmed", "High-Confidence"), ("Not Matched",))
        tools["modelDNA"] = peer("modeldna", MODELDNA_MATCHES, ("NO_MATCH",))
    cases = [case for case in CASES if case.half == half]
    real, made = (
        [(c.name, o) for c in cases if (c.kind == "real") == is_real for o in pairs(c)[0]] for is_real in (True, False)
    )
    strangers = [(case.name, other) for case in cases for other in pairs(case)[1]]
    rows = [
        ("Real children found", real, "match"),
        ("Made-up children found", made, "match"),
        ("Unrelated pairs accused", strangers, "match"),
        ("Unrelated pairs left open", strangers, "open"),
        ("Pairs that could not be read", real + made + strangers, "error"),
    ]
    table(
        ["", *tools],
        ([title, *(share(tool(*p) == kind for p in ps) for tool in tools.values())] for title, ps, kind in rows),
    )


def expected_relation(case: Case) -> str:
    lent = any(other.start == case.name and other.relation == "shared_embeddings" for other in library(case))
    return "shared_embeddings" if lent and not case.parents else case.relation


def lineage(models: Path, half: str) -> None:
    cases, columns, misses = [case for case in CASES if case.half == half], [], []
    for depth in ("full", "quick"):
        results = read(models, f"{half}-{depth}")
        nearest = {
            c.name: c.parents.get(results[c.name]["parent"]) == max(c.parents.values()) for c in cases if c.parents
        }
        related = {c.name: results[c.name]["relation"] == expected_relation(c) for c in cases}
        gaps = {}
        for case in (case for case in cases if case.relation == "merged"):
            found = {parent["model"]: parent["share"] for parent in results[case.name]["parents"]}
            gaps[case.name] = max(abs(found.get(name, 0) - case.parents.get(name, 0)) for name in found | case.parents)
        by_kind = [(right, real) for right in (nearest, related) for real in (True, False)]
        column = [
            share(ok for name, ok in right.items() if (BY_NAME[name].kind == "real") == real) for right, real in by_kind
        ]
        columns.append([*column, share(gap <= 0.05 for gap in gaps.values()), f"{max(gaps.values()):.3f}"])
        for name in (n for n in related if not (related[n] and nearest.get(n, True) and gaps.get(n, 0) <= 0.05)):
            parents = [(parent["model"], round(parent["share"], 2)) for parent in results[name]["parents"]]
            misses.append(f"- {depth}: {name} is {results[name]['verdict']}, {results[name]['relation']}, {parents}")
    titles = [f"{what} right, {kind}" for what in ("Nearest parent", "`relation`") for kind in ("real", "made-up")]
    titles += ["Merges with every share within 0.05", "Largest error of a share"]
    table(["", "`full`", "`quick`"], zip(titles, *columns, strict=True))
    print("\n".join(misses), "\n")


def fading(models: Path) -> None:
    def row(name: str, result: Any) -> list[Any]:
        found = result["candidates"][0]["neuron_match"]
        return [
            name,
            f"`{result['verdict']}`",
            found["best_pair"],
            f"{found['score']:.2f}",
            found["look"],
            result["relation"],
        ]

    header = ["Suspect", "Verdict", "Best count", "Score", "Look", "Relation"]
    table(header, (row(name, result) for name, result in read(models, "--full").items()))


def signatures(models: Path) -> None:
    found = read(models, "signatures")

    def votes(base: str, pick: Callable[[Any], float]) -> list[str]:
        shares = [
            name and pick(candidate(found["tables"][name], base)["signature"]) for name in [base, *SIGNATURES[base]]
        ]
        return ["-" if value is None else f"{100 * value:.0f}" for value in shares]

    def of_group(index: int) -> Callable[[Any], float]:
        return lambda signature: signature["groups"][index]["vote_share"]

    kinds = ("B", "FT", "D")
    header = ["Base", *(f"Group {group} {kind}" for group in (1, 2, 3) for kind in kinds)]
    table(
        header, ([base, *(cell for group in range(3) for cell in votes(base, of_group(group)))] for base in SIGNATURES)
    )
    both = {
        base: zip(votes(base, lambda s: s["pca_vote_share"]), votes(base, lambda s: s["vote_share"]), strict=True)
        for base in SIGNATURES
    }
    header = ["Base", *(f"{kind} {method}" for kind in kinds for method in ("PCA", "invariant"))]
    table(header, ([base, *(cell for pair in cells for cell in pair)] for base, cells in both.items()))

    def student(teacher: str, seed: int, start: str | None) -> list[str]:
        name = teachers.name_of(teacher, seed, start)
        shares = [candidate(found["students"][name], other)["signature"]["vote_share"] for other in teachers.TEACHERS]
        weights = [" / ".join(f"{weight:.2f}" for weight in fit) for fit in found["regressions"][name]]
        cells = [" / ".join(f"{100 * share:.0f}" for share in shares), *weights]
        return [teacher, start or f"scratch, seed {seed}", *cells, f"`{found['students'][name]['verdict']}`"]

    table(
        ["Teacher", "Start", "Votes", "Fit by position", "Fit of means", "Verdict"],
        (student(*each) for each in teachers.STUDENTS),
    )
