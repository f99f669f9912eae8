#!/usr/bin/env python3
"""Write the fixtures of every family, format and tokenizer, or a real model in every format.

    make_checkpoints.py tokenizers | families | makers | gguf | formats     the fixtures, in this order
    make_checkpoints.py formats SOURCE OUT [FORMAT ...]                     a Llama of your own

Besides requirements.txt, `gguf` and `formats` need llama.cpp's programs on PATH, and on PYTHONPATH its source tree,
its gguf-py folder and the source of auto-gptq 0.7.1. `makers` says what it needs in checkpoints/makers.py.
"""

import importlib
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checkpoints.common import FIXTURES, VOCABULARY, answers, randomise, write_json

# A row of the last matrix holds one of GGUF's blocks of 256.
PLAIN = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}


def write_formats(arguments: list[str]) -> None:
    from checkpoints import formats

    if arguments:
        for name in arguments[2:] or formats.FORMATS:
            model = formats.write(name, Path(arguments[0]), Path(arguments[1]) / name)
            write_json(Path(arguments[1]) / name / "expected.json", [answers(model)])
        return
    plain = FIXTURES / "formats/plain"
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, tie_word_embeddings=True, **PLAIN)
    randomise(AutoModelForCausalLM.from_config(config), 300).bfloat16().save_pretrained(plain)
    (plain / "generation_config.json").unlink()
    write_json(plain / "expected.json", [answers(formats.load(plain))])
    write_formats([str(plain), str(plain.parent)])


def main() -> None:
    torch.set_grad_enabled(False)
    match sys.argv[1:]:
        case ["formats", *arguments]:
            write_formats(arguments)
        case ["gguf"]:
            importlib.import_module("checkpoints.gguf_files").write_families()
        case ["tokenizers"]:
            importlib.import_module("checkpoints.tokenizer_files").write_all()
        case ["families" | "makers" as part]:
            importlib.import_module(f"checkpoints.{part}").write_all()
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
