"""The trial of the paper's claim that a distilled student reveals its teacher.

Students learn one teacher's next-token probabilities. Controls learn the same text's own next tokens.
"""

from functools import cache
from pathlib import Path

import torch

from . import training
from .cases import save

TEACHERS = ["SmolLM2-135M", "SmolLM-135M", "SmolLM2-360M"]
CONTROL = "text"
ROWS, HELD_OUT = 512, 24

# The teacher, the seed, and the pretrained model that the student starts from, if any.
STUDENTS: list[tuple[str, int, str | None]] = [(t, seed, None) for t in [*TEACHERS, CONTROL] for seed in (1, 2)]
STUDENTS += [(teacher, 1, "SmolLM-135M") for teacher in ("SmolLM2-135M", "SmolLM2-360M", CONTROL)]


def name_of(teacher: str, seed: int, start: str | None) -> str:
    return f"student-{teacher}-{'pretrained' if start else seed}"


def build(models: Path, text: Path) -> None:
    tokenizer = models / TEACHERS[0]
    rows = training.sequences(text, tokenizer)[:ROWS]
    kept = training.commonest(rows)

    @cache
    def targets(teacher: str) -> torch.Tensor:
        if teacher == CONTROL:
            return training.next_places(rows, kept)
        model = training.load(models / teacher)
        return torch.cat([training.kept_logits(model, part, kept).softmax(-1).half() for part in rows.split(16)])

    for index, (teacher, seed, start) in enumerate(STUDENTS):
        if not (folder := models / name_of(teacher, seed, start)).exists():
            torch.manual_seed(1000 + index)
            if start:
                student = training.go_on(training.load(models / start), (rows, kept, targets(teacher)), 40, 1e-4)
            else:
                student = training.from_scratch((rows, kept, targets(teacher)), 128, 500)
            save(student, tokenizer, folder)


def regressions(models: Path, text: Path) -> dict[str, dict[str, float]]:
    """Each student's centred log-probabilities on unseen text, as a weighted sum of the teachers'."""
    everything = training.sequences(text, models / TEACHERS[0])
    rows, kept = everything[-HELD_OUT:], training.commonest(everything[:ROWS])[:1024]

    def profile(name: str) -> torch.Tensor:
        logits = training.kept_logits(training.load(models / name), rows, kept).flatten(0, 1).double()
        logits -= logits.mean(1, keepdim=True)
        return logits.flatten()

    teachers, found = torch.stack([profile(name) for name in TEACHERS], 1), {}
    for student in STUDENTS:
        weights = torch.linalg.lstsq(teachers, profile(name_of(*student))[:, None]).solution[:, 0]
        found[name_of(*student)] = dict(zip(TEACHERS, weights.tolist(), strict=True))
    return found
