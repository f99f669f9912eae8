#!/usr/bin/env python3
"""Time every feature of Forebear beside its peer, compare their answers, and print Markdown tables.

Cold     A new data folder and server, so the time includes hashing and loading the model. The server's own
         start is counted only for commands. Both sides find the model's files in the page cache.
Warm     The same server again, with `Cache-Control: no-cache`. The job is computed, but the model is
         resident, and its hashes, fingerprint, spectrum and prompt states are kept.
Peak     The most memory that Forebear's process held, mapped files included and Postgres left out.
Peer     modelDNA and Cisco's kit are whole commands with empty caches: the best of three, as is ours.
         PyTorch has a thread a core as Forebear does, and runs in f32. Its time leaves out imports, loading
         the model and a first forward pass.
Ratio    The peer's time over Forebear's cold time.

Needs Linux, GNU time, curl, tar, openssl and wrk. Under TMPDIR it needs room for one copy of the largest
model, or for 200 fingerprints if that is more: 4.5 GB for a model of 135M.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from speed import attribution, growth, library, serving, spectra, subspaces
from speed.setup import Setup
from speed.tables import Growth, Row, show

Rows = Callable[[Setup], Iterator[Row] | Iterator[Growth]]

# Each choice of --only, with the options that it needs beside --small.
ROWS: dict[str, tuple[Rows, list[str]]] = {
    "quick": (attribution.quick, []),
    "full": (attribution.full, []),
    "register": (attribution.register, []),
    "references": (library.references, ["stranger"]),
    "discovery": (subspaces.discovery, []),
    "discovery-paper": (subspaces.discovery_the_papers_way, []),
    "sweep": (subspaces.sweep, []),
    "sweep-large": (subspaces.large_sweep, ["large"]),
    "sweep-head": (subspaces.head_heavy_sweep, ["head_heavy"]),
    "projection": (subspaces.projection, []),
    "comparison": (subspaces.comparison, []),
    "spectral": (spectra.report, []),
    "injection": (spectra.injection, []),
    "pos": (spectra.pos_probing, ["treebank"]),
    "transport": (spectra.transport, ["paired_contexts"]),
    "polling": (serving.polling, []),
    "upload": (serving.upload, ["largest"]),
    "repeat": (serving.repeat, []),
    "growth": (growth.table, []),
}


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text).absolute()


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    option, pair = parser.add_argument, ("BASE", "TUNED")
    option("--small", type=existing, nargs=2, metavar=pair, required=True, help="a model's folder and its fine-tune's")
    option("--large", type=existing, nargs=2, metavar=pair, help="a larger pair")
    option("--head-heavy", type=existing, help="a model whose output head dominates, such as distilgpt2")
    option("--stranger", type=existing, help="a model of the small one's shape and no relation to it")
    option("--largest", type=existing, help="a model of some gigabytes, for the upload and the growth table")
    option("--concepts", type=existing, help="a folder of tab-separated pair files; by default the built-in set")
    option("--treebank", type=existing, help="a CoNLL-U file")
    option("--paired-contexts", type=existing, help="a JSON Lines file of translations")
    option("--cisco", type=existing, help="the provenancekit command")
    option("--binary", type=existing, default=str(Path(__file__).parent.parent / "target/release/forebear"))
    option("--only", nargs="+", choices=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)}; by default all with inputs")
    return parser


def main() -> None:
    parser = command_line()
    options = vars(parser.parse_args())
    missing = {name: [need for need in needs if not options[need]] for name, (_, needs) in ROWS.items()}
    chosen = options.pop("only") or [name for name in ROWS if not missing[name]]
    for name in chosen:
        if missing[name]:
            parser.error(f"{name} needs --{missing[name][0].replace('_', '-')}")
    setup = Setup(**options)
    show(row for name in chosen for row in ROWS[name][0](setup))


if __name__ == "__main__":
    main()
