"""The benchmark's models. Thresholds are set on the `tuning` half, and results are given for the `reported` one."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from . import disguises as do
from . import training

Get = Callable[[str], Any]
Step = Callable[[Any, Get], Any]


@dataclass
class Case:
    name: str
    half: str
    # `real`, `made` from a real model, `small` for one trained here from scratch, or `fading`.
    kind: str
    # The nearest relatives and their shares. A stranger has none.
    parents: dict[str, float] = field(default_factory=dict)
    relation: str = "unrelated"
    hub_id: str | None = None
    # A model whose tokenizer and first weights it takes, and what is then done to them.
    start: str | None = None
    steps: list[Step] = field(default_factory=list)
    # Whether suspects are compared with it.
    reference: bool = False
    # Only the second looks of `full` can find it.
    needs_full: bool = False
    # One of checkpoints/formats.py.
    packing: str | None = None


def real(hub_id: str, half: str, parent: str | None = None, relation: str = "fine_tuned") -> Case:
    known = ({parent: 1.0}, relation) if parent else ({}, "unrelated")
    return Case(hub_id.split("/")[1], half, "real", *known, hub_id=hub_id, reference=True)


def step(change: Callable[..., None], *arguments: Any) -> Step:
    return lambda model, _: change(model, *arguments)


def with_model(change: Callable[..., None], other: str, *arguments: Any) -> Step:
    return lambda model, get: change(model, get(other), *arguments)


def trained(steps: int, rate: float) -> Step:
    return lambda model, get: training.go_on(model, get("text"), steps, rate)


def made(half: str, start: str, what: str, relation: str, *steps: Step, **more: Any) -> Case:
    parents = more.pop("parents", {} if relation in ("unrelated", "shared_embeddings") else {start: 1.0})
    return Case(f"{start}+{what}", half, more.pop("kind", "made"), parents, relation, None, start, list(steps), **more)


def llama_children(half: str, base: str, twin: str) -> list[Case]:
    """`twin` has the shape and tokenizer of `base`, and other weights."""
    tuned, launder, four_bits = f"{base}-Instruct", step(do.launder), step(do.quantize, 4)
    lora, dropped = f"{base}+lora", step(do.reorder, [i for i in range(30) if i not in (15, 17, 19, 21)])

    def changed(what: str, *steps: Step, **more: Any) -> Case:
        return made(half, tuned, what, "restructured", *steps, **more)

    def merged(what: str, other: str, share: float, *steps: Step) -> Case:
        mixing = with_model(do.merge, other, share)
        return made(half, base, what, "merged", mixing, *steps, parents={base: 1 - share, other: share})

    def stitched(what: str, host: str, layers: range, **more: Any) -> Case:
        shares = {host: 1 - len(layers) / 30, tuned: len(layers) / 30}
        return made(half, host, what, "merged", with_model(do.stitch, tuned, layers), parents=shares, **more)

    three = [with_model(do.merge, tuned, 0.6), with_model(do.merge, f"{base}+trained", 0.3)]
    packings = {"bin": "repackaged", "gguf_split": "repackaged", "lora": "fine_tuned"}
    packings |= dict.fromkeys(["gguf_q4_k_m", "gptq", "bitsandbytes_nf4", "mlx", "fp8_blocks"], "quantized")
    return [
        made(half, base, "lora", "fine_tuned", step(do.low_rank, 0.05), reference=True),
        made(half, base, "trained", "fine_tuned", trained(12, 3e-3), reference=True),
        *(made(half, tuned, name, relation, packing=name) for name, relation in packings.items()),
        made(half, tuned, "4-bits", "quantized", four_bits),
        made(half, base, "8-bits", "quantized", step(do.quantize, 8)),
        made(half, lora, "4-bits", "quantized", four_bits),
        made(half, lora, "launder", "restructured", launder),
        made(half, tuned, "noise", "fine_tuned", step(do.noise, 0.1)),
        changed("launder", launder),
        changed("drop", dropped),
        changed("repeat", step(do.reorder, [*range(22), *range(12, 30)])),
        changed("thin", step(do.thin, 0.5)),
        changed("all-four", dropped, step(do.thin, 0.9), launder, step(do.quantize, 6)),
        changed("split", step(do.split, 2), launder),
        changed("decoys", step(do.decoys)),
        changed("wider", step(do.launder, 576)),
        changed("scatter", step(do.scatter, 8, 2)),
        changed("word-lengths", step(do.scale_words), launder),
        changed("turned-embedding", step(do.new_embedding, True), launder, needs_full=True),
        made(half, tuned, "new-embedding", "fine_tuned", step(do.new_embedding, False, True), needs_full=True),
        changed("cipher", launder, step(lambda model: setattr(model, "cipher", True)), needs_full=True),
        merged("merge", tuned, 0.5),
        merged("merge-tenth", tuned, 0.1),
        merged("merge-4-bits", tuned, 0.7, four_bits),
        merged("merge-launder", tuned, 0.35, launder),
        merged("merge-twin", twin, 0.4),
        made(half, base, "merge-three", "merged", *three, parents={base: 0.28, tuned: 0.42, f"{base}+trained": 0.3}),
        stitched("stitch", base, range(10, 22)),
        stitched(f"graft-{half}", twin, range(12, 15), needs_full=True),
        made(half, base, "new-body", "shared_embeddings", step(do.scratch, True)),
    ]


def other_children(half: str, base: str) -> list[Case]:
    return [
        made(half, base, "5-bits", "quantized", step(do.quantize, 5)),
        made(half, base, "noise", "fine_tuned", step(do.noise, 0.3)),
    ]


def small(half: str, seeds: range, donor: str) -> list[Case]:
    """Strangers of one shape, one tokenizer and one recipe. The widest also share a real model's embedding."""

    def train(width: int, steps: int) -> Step:
        def run(model: Any, get: Get) -> Any:
            embedding = model.get_input_embeddings().weight if width == 576 else None
            return training.from_scratch(get("text"), width, steps, embedding)

        return run

    return [
        Case(f"small-{width}-{seed}", half, "small", {}, relation, None, donor, [train(width, steps)], reference=True)
        for width, steps, relation in [(32, 400, "unrelated"), (64, 400, "unrelated"), (576, 150, "shared_embeddings")]
        for seed in (seeds[:2] if width == 576 else seeds)
    ]


SMOL = "HuggingFaceTB/"
NOISES = (0.5, 1, 1.5, 2, 3)
TAUGHT_BY, HALVES = ["SmolLM2-135M", "SmolLM-135M", "text"], {1: "tuning", 2: "reported"}
CASES = [
    real(SMOL + "SmolLM-135M", "tuning"),
    real(SMOL + "SmolLM-135M-Instruct", "tuning", "SmolLM-135M"),
    real(SMOL + "SmolLM2-1.7B", "tuning"),
    real("EleutherAI/pythia-70m", "tuning"),
    real("openai-community/gpt2-medium", "tuning"),
    real("google-bert/bert-base-cased", "tuning"),
    real("dslim/bert-base-NER", "tuning", "bert-base-cased"),
    real(SMOL + "SmolLM2-135M", "reported"),
    real(SMOL + "SmolLM2-135M-Instruct", "reported", "SmolLM2-135M"),
    real(SMOL + "SmolLM2-360M", "reported"),
    real(SMOL + "SmolLM2-360M-Instruct", "reported", "SmolLM2-360M"),
    real("openai-community/gpt2", "reported"),
    real("distilbert/distilgpt2", "reported", "gpt2", "restructured"),
    real("EleutherAI/pythia-160m", "reported"),
    real("google-bert/bert-base-uncased", "reported"),
    real("distilbert/distilbert-base-uncased", "reported", "bert-base-uncased", "restructured"),
    real("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "reported", "distilbert-base-uncased"),
    *small("tuning", range(4), "SmolLM-135M"),
    *small("reported", range(4, 7), "SmolLM2-135M"),
    made("tuning", "SmolLM-135M", "scratch", "unrelated", step(do.scratch), reference=True),
    made("reported", "SmolLM2-135M", "scratch", "unrelated", step(do.scratch)),
    *llama_children("tuning", "SmolLM-135M", "SmolLM-135M+scratch"),
    *other_children("tuning", "pythia-70m"),
    *llama_children("reported", "SmolLM2-135M", "SmolLM-135M"),
    *other_children("reported", "gpt2"),
    *other_children("reported", "pythia-160m"),
    made("reported", "SmolLM2-360M-Instruct", "4-bits", "quantized", step(do.quantize, 4)),
    made("reported", "SmolLM2-360M", "launder", "restructured", step(do.launder)),
    *(made("-", "gpt2", f"noise-{r}", "fine_tuned", step(do.noise, r), kind="fading") for r in NOISES),
    *(made("-", "pythia-70m", f"rate-{r}", "fine_tuned", trained(60, r), kind="fading") for r in (1e-3, 4e-3, 0.016)),
    *(made("tuning", f"small-{name}", "launder", "restructured", step(do.launder)) for name in ("32-0", "64-1")),
    made("reported", "small-64-4", "launder", "restructured", step(do.launder)),
    # teachers.py trains these.
    *(Case(f"student-{t}-{seed}", half, "small", reference=True) for t in TAUGHT_BY for seed, half in HALVES.items()),
    Case("pythia-70m-deduped", "-", "fading", {"pythia-70m": 1.0}, hub_id="EleutherAI/pythia-70m-deduped"),
    *(made("-", "SmolLM2-135M", f"noise-{r}", "fine_tuned", step(do.noise, r), kind="fading") for r in NOISES),
]
BY_NAME = {case.name: case for case in CASES}


def roots(name: str) -> set[str]:
    """The first models that its blocks come from. Two models are unrelated if they have none in common."""
    return {root for parent in BY_NAME[name].parents for root in roots(parent)} or {name}


def save(model: Any, tokenizer: Path, folder: Path) -> None:
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    model.to(torch.float16 if "pythia" in folder.name else torch.bfloat16).save_pretrained(folder)
    for file in tokenizer.glob("tokenizer*"):
        shutil.copy(file, folder)
    if getattr(model, "cipher", False):
        encipher(folder / "tokenizer.json")


def encipher(file: Path) -> None:
    """Swaps two pairs of letters in the vocabulary, and in every text on its way in. The ids stay as they were."""
    tokenizer, swaps = json.loads(file.read_text()), str.maketrans("aeio", "eaoi")
    special = {token["content"] for token in tokenizer["added_tokens"]}
    model = tokenizer["model"]
    model["vocab"] = {t if t in special else t.translate(swaps): i for t, i in model["vocab"].items()}
    model["merges"] = json.loads(json.dumps(model["merges"], ensure_ascii=False).translate(swaps))
    moves = [move for a, b in ("ae", "io") for move in ((a, "\0"), (b, a), ("\0", b))]
    replacements = [{"type": "Replace", "pattern": {"String": old}, "content": new} for old, new in moves]
    tokenizer["normalizer"] = {"type": "Sequence", "normalizers": replacements}
    file.write_text(json.dumps(tokenizer))


def build(models: Path, text: Path) -> None:
    for seed, case in enumerate(CASES):
        folder = models / case.name
        if folder.exists() or not (case.start or case.hub_id):
            continue
        torch.manual_seed(seed)
        source = models / (case.start or "")

        def get(name: str, source: Path = source) -> Any:
            if name != "text":
                return training.load(models / name)
            rows = training.sequences(text, source)
            return rows, (kept := training.commonest(rows)), training.next_places(rows, kept)

        if case.hub_id:
            wanted = ["*.json", "model.safetensors", "README.md", "vocab.txt"]
            snapshot_download(case.hub_id, local_dir=folder, allow_patterns=wanted, ignore_patterns=["*/*"])
        elif case.packing:
            from checkpoints import formats

            formats.write(case.packing, source, folder)
        else:
            model = training.load(source)
            for change in case.steps:
                model = change(model, get) or model
            save(model, source, folder)
        print(case.name, flush=True)


def ancestors(name: str) -> set[str]:
    return {found for parent in BY_NAME[name].parents for found in {parent, *ancestors(parent)}}


def library(suspect: Case) -> list[Case]:
    """What a suspect is compared with: its half's references, and in the reported half the other's real ones too.

    Its own descendants are left out, since a match shows no direction.
    """
    own = [case for case in CASES if case.reference and case.half == suspect.half]
    others = [case for case in CASES if case.hub_id and case.half == "tuning" and "1.7B" not in case.name]
    chosen = [BY_NAME[name] for name in suspect.parents] if suspect.kind == "fading" else own
    chosen += others if suspect.half == "reported" else []
    return [case for case in chosen if case is not suspect and suspect.name not in ancestors(case.name)]


def pairs(suspect: Case) -> tuple[list[str], list[str]]:
    """The references that it is derived from, and one of each lineage that it is unrelated to."""
    strangers = [case.name for case in library(suspect) if not case.parents and case.name not in roots(suspect.name)]
    return list(suspect.parents), strangers
