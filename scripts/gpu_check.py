#!/usr/bin/env python3
"""Check a CUDA build on its GPU: the same answers as on the CPU, and its speed beside PyTorch on the same card.

It makes random bf16 models up to the shape of Llama-3-8B, and needs no network and no database: only torch,
transformers, safetensors, tokenizers and numpy, with 17 GB under TMPDIR. Everything is run by `forebear run`.

Both sides are timed on their second run, with the model on the device and no states kept. Forebear's first run,
which also hashes and loads the model, is shown beside it. A missed speed target is no failure.

Exit codes: 0, every check passed; 1, answers differ or a job failed; 3, time ran out before the last check.
"""

import argparse
import gzip
import itertools
import json
import lzma
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

from baselines import zones
from baselines.builtin import CONCEPTS, GROUPS, PASSAGES


class Tolerance(NamedTuple):
    """Bounds on the median and the largest relative difference."""

    median: float
    largest: float


# bf16 rounds each operand by up to 0.4%. Simulated on 30 layers, that gives a median of 0.003 and at most 0.01.
FORWARD = Tolerance(0.02, 0.1)
# Rounding can send a token to another expert, which changes a few figures by any amount.
ROUTED = Tolerance(0.03, np.inf)
# The head is stored in bf16, so nothing but the sums is rounded.
SPECTRUM = Tolerance(0.002, 0.01)
# The same operations, perhaps in batches of other sizes.
STREAMED = Tolerance(0.01, 0.1)

TARGETS = {"discovery": 2, "sweep": 10}


@dataclass
class Shape:
    name: str
    family: str
    width: int
    layers: int
    neurons: int
    heads: tuple[int, int]
    vocabulary: int
    options: dict[str, Any] = field(default_factory=dict)
    tolerance: Tolerance = FORWARD
    # The jobs to compare with the CPU's, and how deep an attribution it can afford.
    compared: tuple[str, ...] = ("discovery", "sweep", "spectral", "attribution")
    depth: str = "full"
    timed: bool = False

    def config(self) -> Any:
        sizes = {"hidden_size": self.width, "num_hidden_layers": self.layers, "num_attention_heads": self.heads[0]}
        if self.family == "gpt2":
            sizes["n_inner"] = self.neurons
        else:
            head = {"num_key_value_heads": self.heads[1], "head_dim": self.width // self.heads[0]}
            sizes |= {"intermediate_size": self.neurons, **head}
        tokens = {"vocab_size": self.vocabulary, "bos_token_id": 1, "eos_token_id": 1}
        # At this spread, activations and logits are near 1 at every width.
        return AutoConfig.for_model(self.family, initializer_range=self.width**-0.5, **sizes, **tokens, **self.options)


TIED = {"tie_word_embeddings": True}
SMALL = [
    Shape("tiny Llama", "llama", 128, 4, 384, (4, 2), 8192, timed=True),
    Shape("tiny GPT-2", "gpt2", 128, 3, 512, (4, 4), 4096),
    Shape("tiny Gemma 2", "gemma2", 128, 3, 384, (4, 2), 4096, {"sliding_window": 8, "query_pre_attn_scalar": 32}),
    Shape("tiny Mixtral", "mixtral", 128, 3, 128, (4, 2), 4096, {"num_local_experts": 4}, ROUTED),
]
# The largest comes first, so that it is not the one lost if time runs out.
LARGE = [
    Shape("Llama-3-8B", "llama", 4096, 32, 14336, (32, 8), 128256, compared=("discovery",), timed=True),
    Shape("SmolLM2-135M", "llama", 576, 30, 1536, (9, 3), 49152, TIED, timed=True),
    Shape("Llama-3.2-1B", "llama", 2048, 16, 8192, (32, 8), 128256, TIED, depth="quick", timed=True),
]


def word_tokenizer(size: int) -> Any:
    """A token for each word of the built-in sets, then made-up words, of which attribution needs thousands."""
    split = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    concept_words = (word for pairs in CONCEPTS.values() for pair in pairs for word in pair)
    text = " ".join([*zones.prompts_of(GROUPS), *PASSAGES, *concept_words]).lower()
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    made_up = ("▁" + "".join(parts) for parts in itertools.product(syllables, repeat=3))
    known = ["<unk>", "<s>", *(piece for piece, _ in split.pre_tokenize_str(text))]
    vocabulary = list(dict.fromkeys([*known, *itertools.islice(made_up, size)]))[:size]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, "<unk>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), split
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>")


class RandomModel:
    """A model of one shape, both in PyTorch and as files."""

    def __init__(self, shape: Shape, device: str, scratch: Path) -> None:
        self.shape, self.scratch, self.tokenizer = shape, scratch, word_tokenizer(shape.vocabulary)
        torch.manual_seed(0)
        with torch.device(device):
            self.model = AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16).eval()
        # Fresh gains and biases are all 1 or 0, which would hide their being ignored.
        for vector in (weight for weight in self.model.parameters() if weight.dim() == 1):
            vector += 0.1 * torch.randn_like(vector)
        self.bytes = sum(weight.nbytes for weight in self.model.parameters())
        self.name = self.save("parent")

    def save(self, folder: str, weights: dict[str, torch.Tensor] | None = None) -> str:
        shard = min(self.bytes // 2, 1 << 30)
        self.model.save_pretrained(self.scratch / folder, state_dict=weights, max_shard_size=shard)
        self.tokenizer.save_pretrained(self.scratch / folder)
        return f"file:{self.scratch / folder}"

    def child(self) -> str:
        """A copy with noise of a tenth of each weight's spread."""
        noised = {name: w + 0.1 * w.std() * torch.randn_like(w) for name, w in self.model.named_parameters()}
        return self.save("child", noised)


def unpack(binary: Path, scratch: Path) -> Path:
    openers: dict[str, Callable[..., Any]] = {".xz": lzma.open, ".gz": gzip.open}
    with openers.get(binary.suffix, open)(binary, "rb") as packed, (scratch / "forebear").open("wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
    (scratch / "forebear").chmod(0o755)
    return scratch / "forebear"


def with_cuda_libraries() -> dict[str, str]:
    """An environment in which the binary finds the cuBLAS, cuRAND, NVRTC and runtime that came with PyTorch."""
    folders = [str(folder) for packages in sys.path for folder in sorted(Path(packages).glob("nvidia/*/lib"))]
    return {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, [*folders, os.getenv("LD_LIBRARY_PATH")]))}


class Line(NamedTuple):
    check: str
    figures: str
    passed: bool = True


def agreement(check: str, ours: Any, expected: Any, tolerance: Tolerance) -> Line:
    ours, expected = np.array(ours, float), np.array(expected, float)
    if ours.shape != expected.shape or not ours.size:
        return Line(check, f"{ours.shape} values against {expected.shape}", False)
    # A value near zero is judged by the size of its fellows.
    differences = np.abs(ours - expected) / np.maximum(np.abs(expected), np.median(np.abs(expected)))
    median, largest = np.median(differences), differences.max()
    figures = f"median {median:.1e} (at most {tolerance.median}), largest {largest:.1e} (at most {tolerance.largest})"
    return Line(check, figures, bool(median <= tolerance.median and largest <= tolerance.largest))


def figures_of(kind: str, result: Any) -> dict[str, Any]:
    """What is compared of a job's result, by name."""
    if kind == "discovery":
        return {"discovery eigenvalues": np.concatenate(zones.eigenvalues_in(result))}
    if kind == "sweep":
        return {f"sweep {name}": [cell[name] for cell in result["cells"]] for name in ("kl", "mse")}
    cells = result["split_injection"]["cells"]
    injected = {f"injection {name}": [cell[name] for cell in cells] for name in ("kl", "log_perplexity_change")}
    return {"spectrum": result["spectrum"]["eigenvalues"], **injected}


class Checks:
    def __init__(self, binary: Path, device: str, timed_groups: list[zones.Group], subject: RandomModel) -> None:
        self.binary, self.device, self.timed_groups, self.subject = binary, device, timed_groups, subject
        self.shape, self.environment = subject.shape, with_cuda_libraries()

    def run(self, kind: str, request: dict[str, Any], device: str, *options: str) -> tuple[Any, list[float]]:
        """The result, and the seconds of each run that `--repeat` asked for."""
        command = [str(self.binary), "run", kind, "-", "--device", device, *options]
        ended = subprocess.run(command, input=json.dumps(request), text=True, capture_output=True, env=self.environment)
        if ended.returncode:
            raise RuntimeError(f"{kind} on {device} ended with {ended.returncode}: {ended.stderr[-600:]}")
        timings = [json.loads(line)["seconds"] for line in ended.stderr.splitlines() if line.startswith('{"run"')]
        return json.loads(ended.stdout), timings

    def request(self, kind: str, groups: list[zones.Group]) -> dict[str, Any]:
        if kind != "spectral":
            return {"model": self.subject.name, "groups": [group["name"] for group in groups]}
        injection = {"passages": [zones.prompts_of(groups)[0]], "alphas": [1], "layers": [self.shape.layers // 2]}
        return {"model": self.subject.name, "analyses": ["spectrum", "split_injection"], **injection}

    def same_answers(self, kind: str, against: str, tolerance: Tolerance, *other: str) -> Iterator[Line]:
        request = self.request(kind, GROUPS[:1])
        ours, theirs = (figures_of(kind, self.run(kind, request, *how)[0]) for how in ([self.device], other))
        for name, values in ours.items():
            yield agreement(f"{name}, {against}", values, theirs[name], SPECTRUM if name == "spectrum" else tolerance)

    def against_cpu(self, kind: str) -> Iterator[Line]:
        if kind == "attribution":
            return self.attribution()
        return self.same_answers(kind, "against the CPU", self.shape.tolerance, "cpu")

    def attribution(self) -> Iterator[Line]:
        """Each run draws other neurons and words, so the findings are compared and not the counts."""
        request = {"suspect": self.subject.child(), "against": [self.subject.name], "depth": self.shape.depth}
        ours, theirs = (
            (result["verdict"], result["candidates"][0]["neuron_match"]["layer_map"])
            for result in (self.run("attribution", request, device)[0] for device in (self.device, "cpu"))
        )
        right = ours == theirs == ("derived", list(range(self.shape.layers)))
        figures = "derived, each layer from its own" if right else f"{ours} against {theirs}"
        yield Line(f"{self.shape.depth} attribution, against the CPU", figures, right)

    def over_budget(self) -> Iterator[Line]:
        budget = max(1, self.subject.bytes // 4 >> 20)
        against = f"{self.subject.bytes >> 20} MiB in a budget of {budget}"
        return self.same_answers("sweep", against, STREAMED, self.device, f"--gpu-memory-budget-mib={budget}")

    def speed(self, kind: str) -> Iterator[Line]:
        model, tokenizer, groups = self.subject.model, self.subject.tokenizer, self.timed_groups

        def baseline(chosen: list[zones.Group]) -> object:
            if kind == "discovery":
                return zones.discovery(model, tokenizer, chosen)
            return zones.default_sweep(model, tokenizer, GROUPS, chosen)

        _, (first, second) = self.run(kind, self.request(kind, groups), self.device, "--repeat=2")
        # A whole discovery meets every batch shape; one group of a sweep meets nearly all.
        baseline(groups if kind == "discovery" else groups[:1])
        # The baselines end by copying their answers from the device, so they leave no work queued.
        start = time.perf_counter()
        baseline(groups)
        theirs = time.perf_counter() - start
        ratio, target = theirs / second, TARGETS[kind]
        times = f"{second:.3f} s (first run {first:.2f} s), PyTorch {theirs:.3f} s"
        verdict = f"{ratio:.1f}x, {'meets' if ratio >= target else 'misses'} the target of {target}x"
        yield Line(f"{kind} of {len(groups)} groups, timed", f"{times}: {verdict}")

    def all(self) -> Iterator[Line]:
        steps: list[Callable[[], Iterator[Line]]] = [partial(self.against_cpu, kind) for kind in self.shape.compared]
        if self.shape.timed:
            steps += [partial(self.speed, kind) for kind in TARGETS]
            steps.append(self.over_budget)
        for step in steps:
            try:
                yield from step()
            except RuntimeError as error:
                yield Line("a job", " ".join(str(error).split()), False)


class OutOfTime(BaseException):
    """No `except Exception` in a library may swallow it."""


def out_of_time(*_: object) -> None:
    raise OutOfTime


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    built = Path(__file__).parent.parent / "target/release/forebear"
    parser.add_argument("--binary", type=Path, default=built, help="it may be packed, as .xz or .gz")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rehearse", action="store_true", help="small shapes, with the GPU's operations on the CPU")
    parser.add_argument(
        "--only", nargs="+", choices=[shape.name for shape in SMALL + LARGE], help="the shapes to check"
    )
    parser.add_argument(
        "--seconds", type=int, default=420, help="when to skip the rest; imports and clean-up add to it"
    )
    return parser.parse_args()


def main() -> int:
    args = arguments()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    device, torch_device = ("rehearsal", "cpu") if args.rehearse else (args.device, args.device)
    groups = GROUPS[:2] if args.rehearse else GROUPS
    waiting = [s for s in (SMALL if args.rehearse else SMALL + LARGE) if not args.only or s.name in args.only]
    card = "the CPU" if args.rehearse else torch.cuda.get_device_name(torch_device)
    print(f"{device} on {card}, PyTorch {torch.__version__}\n")
    print("| At | Shape | Check | Figures | Outcome |\n| --- | --- | --- | --- | --- |", flush=True)
    start, failures = time.monotonic(), 0
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(args.seconds)
    with tempfile.TemporaryDirectory() as home:
        try:
            binary = unpack(args.binary, Path(home))
            while waiting:
                with tempfile.TemporaryDirectory(dir=home) as scratch:
                    subject = RandomModel(waiting[0], torch_device, Path(scratch))
                    for line in Checks(binary, device, groups, subject).all():
                        failures += not line.passed
                        place = f"{time.monotonic() - start:.0f} s | {waiting[0].name} | {line.check}"
                        print(f"| {place} | {line.figures} | {'ok' if line.passed else 'FAILED'} |", flush=True)
                waiting.pop(0)
            signal.alarm(0)
        except OutOfTime:
            print(f"\nOut of time. Skipped, in whole or in part: {', '.join(shape.name for shape in waiting)}.")
    print(f"\n{failures} failed.")
    return 1 if failures else 3 if waiting else 0


if __name__ == "__main__":
    sys.exit(main())
