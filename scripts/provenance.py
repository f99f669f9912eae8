#!/usr/bin/env python3
"""The attribution benchmark. Its steps, in order:

    build                  download the real models and make the others; needs --text
    tuning, calibrate      run the tuning half, and write its null to assets/calibration.json; then build Forebear again
    reported, fading       run the reported half, and the models in which the evidence fades
    signatures             the signature's tables and the trial of teachers; needs --text
    cisco, modeldna        run a peer on the reported pairs, with the Python that has it
    calibrate              again, to add the reported half to the null that is shipped
    tables                 print all that has been run

`build` needs what make_checkpoints.py needs for its formats.
"""

import argparse
import sys
from pathlib import Path

import torch

from lineage import cases, runs, tables, teachers
from service import Service


def run(step: str, args: argparse.Namespace) -> None:
    models = args.models.resolve()
    if step == "build":
        cases.build(models, args.text)
        teachers.build(models, args.text)
    elif step == "calibrate":
        tables.calibrate(models)
    elif step in ("cisco", "modeldna"):
        runs.peer(models, step, args.python)
    elif step == "tables":
        halves = tables.halves_run(models)
        tables.null_table(models, halves)
        tables.side_by_side(models, halves[-1])
        tables.lineage(models, halves[-1])
        for name, show in {"--full": tables.fading, "signatures": tables.signatures}.items():
            if runs.stored(models, name).exists():
                show(models)
    else:
        with Service(args.binary, models / "forebear", models) as service:
            if step == "signatures":
                runs.signatures(service, models, args.text)
            elif step == "fading":
                runs.forebear(service, models, "-", "full")
            else:
                for depth in args.depths:
                    runs.forebear(service, models, step, depth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, help="a folder for the models and the results; they take 40 GB")
    steps = ["build", "tuning", "calibrate", "reported", "fading", "signatures", "cisco", "modeldna", "tables"]
    parser.add_argument("steps", nargs="+", choices=steps)
    parser.add_argument("--text", type=Path, help="English prose to train on, a passage a line; 100,000 words or more")
    parser.add_argument("--binary", type=Path, default=runs.ROOT / "target/release/forebear")
    parser.add_argument("--python", default=sys.executable, help="the Python that has the peer")
    parser.add_argument("--depths", nargs="+", default=["quick", "full"])
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for step in args.steps:
        run(step, args)


if __name__ == "__main__":
    main()
