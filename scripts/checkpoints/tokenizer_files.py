"""Small tokenizers in each form, trained on the built-in probes, with the ids that their own libraries give."""

import base64
import json
import shutil
from typing import Any

import sentencepiece
import tiktoken
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

from baselines.zones import prompts_of

from .common import FIXTURES, ROOT, VOCABULARY, write_json

FOLDER = FIXTURES / "tokenizers"
TEXTS = ["Why do cats purr?", "It's 12345 o'clock;  naïve café\n\nthe END", "猫 and ☃", "water", "a\tb    c"]
SPACES = {"user_defined_symbols": ["▁▁", "▁▁▁▁"]}
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
LLAMA3 += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def write_all() -> None:
    prompts = prompts_of(json.loads((ROOT / "assets/probes.json").read_text())["groups"])
    shutil.rmtree(FOLDER, ignore_errors=True)
    expected = {}
    as_llama = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    for name, settings in {
        "sentencepiece": {**as_llama, "vocab_size": VOCABULARY},
        "byte_fallback": {**as_llama, "vocab_size": VOCABULARY, "byte_fallback": True, "add_dummy_prefix": False}
        | SPACES,
        "unigram": {"vocab_size": 300, "normalization_rule_name": "identity"},
    }.items():
        (FOLDER / name).mkdir(parents=True)
        with (FOLDER / name / "tokenizer.model").open("wb") as file:
            training: dict[str, Any] = {"sentence_iterator": iter(prompts), "model_writer": file, **settings}
            sentencepiece.SentencePieceTrainer.train(**training, minloglevel=2)
        own = sentencepiece.SentencePieceProcessor(str(FOLDER / name / "tokenizer.model"))
        expected[name] = {text: own.encode(text, add_bos=True) for text in TEXTS}

    merged = ByteLevelBPETokenizer()
    merged.train_from_iterator(prompts, vocab_size=VOCABULARY - 2, show_progress=False)
    (FOLDER / "merges").mkdir()
    merged.save_model(str(FOLDER / "merges"))
    write_json(FOLDER / "merges/tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    loaded = AutoTokenizer.from_pretrained(FOLDER / "merges")
    expected["merges"] = {text: loaded(text).input_ids for text in TEXTS}

    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    ranks = {bytes(byte_of[c] for c in token): rank for token, rank in merged.get_vocab().items()}
    (FOLDER / "tiktoken").mkdir()
    lines = [
        f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in sorted(ranks.items(), key=lambda r: r[1])
    ]
    (FOLDER / "tiktoken/tokenizer.model").write_text("".join(lines))
    added = {str(len(ranks)): {"content": "<|begin_of_text|>", "special": True}}
    settings = {"added_tokens_decoder": added, "bos_token": "<|begin_of_text|>"}
    write_json(FOLDER / "tiktoken/tokenizer_config.json", settings)
    encoding = tiktoken.Encoding("tiny", pat_str=LLAMA3, mergeable_ranks=ranks, special_tokens={})
    expected["tiktoken"] = {text: [len(ranks), *encoding.encode(text)] for text in TEXTS}
    write_json(FOLDER / "expected.json", expected)
