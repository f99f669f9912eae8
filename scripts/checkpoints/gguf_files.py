"""GGUF files, by llama.cpp's converter and its programs."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from conversion import get_model_class

from .common import FIXTURES

# The name by which llama.cpp knows a fixture, where its config gives another.
CLASSES = {"internlm2": "InternLM2ForCausalLM", "deepseek": "DeepseekForCausalLM"}
FAMILIES = (
    "llama3 smollm3 mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3 phi3 phi4_mini glm4 olmoe gpt_neox"
)


def convert(source: Path, file: Path) -> None:
    """A source with no tokenizer gets the fixtures' SentencePiece one, whichever its family would have."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(source, Path(scratch) / "model"))
        config = json.loads((folder / "config.json").read_text())
        own = get_model_class(CLASSES.get(config["model_type"], config["architectures"][0]))
        changes: dict[str, Any] = {"model_arch": own.model_arch}
        if not (folder / "tokenizer.json").exists():
            shutil.copy(FIXTURES / "tokenizers/sentencepiece/tokenizer.model", folder)
            changes["set_vocab"] = own._set_vocab_sentencepiece
        converter = type("Converter", (own,), changes)(folder, gguf.LlamaFileType.MOSTLY_BF16, file, model_name="model")
        # The converter knows only the older spelling of GPT-NeoX's rotary share.
        converter.hparams["rotary_pct"] = config.get("rope_parameters", {}).get("partial_rotary_factor")
        converter.write()


def write_families() -> None:
    for name in [*FAMILIES.split(), *CLASSES]:
        convert(FIXTURES / "families" / name, FIXTURES / "families" / name / "model.gguf")


def quantize(plain: Path, kind: str, file: Path) -> None:
    subprocess.run(["llama-quantize", plain, file, kind], check=True, capture_output=True)


def split(plain: Path, start: Path) -> None:
    command: list[Any] = [
        "llama-gguf-split",
        "--split",
        "--split-max-tensors",
        "100" if plain.stat().st_size > 1e7 else "8",
    ]
    subprocess.run([*command, plain, start], check=True, capture_output=True)


def load_into(model: Any, file: Path) -> Any:
    """Gives a Llama the file's weights, as the gguf library decodes them."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    for name, weight in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=[".weight"]) or name]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[1]).transpose(1, 2)
        weight.copy_(values.reshape(weight.shape))
    return model
