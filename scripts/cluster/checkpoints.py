"""Uploads made from the test fixtures."""

import io
import json
import tarfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "fixtures"
WEIGHTS = "model.safetensors"
Files = dict[str, bytes]


def fixture(name: str) -> Files:
    """One that has no tokenizer borrows one."""
    paths = [FIXTURES / "llama" / "tokenizer.json", *sorted((FIXTURES / name).iterdir())]
    return {path.name: path.read_bytes() for path in paths if path.suffix != ".gguf"}


def cut_short(files: Files) -> Files:
    return files | {WEIGHTS: files[WEIGHTS][: len(files[WEIGHTS]) // 2]}


def deepened(files: Files, times: int) -> Files:
    """With its layers repeated. A sweep's time grows with the square of their number."""
    config, weights = json.loads(files["config.json"]), files[WEIGHTS]
    layers, start = config["num_hidden_layers"], 8 + int.from_bytes(weights[:8], "little")
    header, data = {}, bytearray()
    for name, tensor in json.loads(weights[8:start]).items():
        names = [] if name == "__metadata__" else [name]
        if name.startswith("model.layers."):
            layer, rest = name.removeprefix("model.layers.").split(".", 1)
            names = [f"model.layers.{int(layer) + layers * copy}.{rest}" for copy in range(times)]
        for copied in names:
            begin, end = tensor["data_offsets"]
            header[copied] = tensor | {"data_offsets": [len(data), len(data) + end - begin]}
            data += weights[start + begin : start + end]
    text = json.dumps(header).encode()
    return files | {
        "config.json": json.dumps(config | {"num_hidden_layers": layers * times}).encode(),
        WEIGHTS: len(text).to_bytes(8, "little") + text + data,
    }


def packed(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
