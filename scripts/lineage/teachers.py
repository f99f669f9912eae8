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


def regressions(models: Path, text: Path) -> dict[str, list[list[float]]]:
    """Each student's centred log-probabilities on unseen text, as a weighted sum of the teachers'.

    There are two fits: at every position, and of each token's mean over the positions.
    """
    everything = training.sequences(text, models / TEACHERS[0])
    rows, kept = everything[-HELD_OUT:], training.commonest(everything[:ROWS])[:1024]

    def profiles(name: str) -> list[torch.Tensor]:
        logits = training.kept_logits(training.load(models / name), rows, kept).flatten(0, 1).double()
        logits -= logits.mean(1, keepdim=True)
        return [logits.flatten(), logits.mean(0)]

    teachers = [torch.stack(fit, 1) for fit in zip(*map(profiles, TEACHERS), strict=True)]
    return {
        name: [torch.linalg.lstsq(*fit).solution.tolist() for fit in zip(teachers, profiles(name), strict=True)]
        for name in (name_of(*student) for student in STUDENTS)
    }
