"""Model folders: their names, their files and copies of them."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def named(model: Path) -> str:
    return f"file:{model}"


def files_of(model: Path) -> list[Path]:
    return sorted(path for path in model.iterdir() if path.is_file())


def read_into_page_cache(*models: Path) -> None:
    for path in (path for model in models for path in files_of(model)):
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


@contextmanager
def unseen(model: Path, parent: Path, *, linked: bool = False) -> Iterator[Path]:
    """A copy with files and a digest that no cache knows. If `linked`, only the digest is new."""
    copy = parent / uuid.uuid4().hex
    copy.mkdir()
    try:
        for path in files_of(model):
            if path.name == "config.json":
                (copy / path.name).write_text(json.dumps({**json.loads(path.read_text()), "_name_or_path": copy.name}))
            elif linked:
                (copy / path.name).symlink_to(path)
            else:
                shutil.copyfile(path, copy / path.name)
        # Writing the copy out must not compete with what is timed.
        os.sync()
        yield copy
    finally:
        shutil.rmtree(copy)
