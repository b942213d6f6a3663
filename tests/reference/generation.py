"""Writes the fields of transformers' GenerationConfig, and a tiny model's greedy answers under each that is honoured.

usage: generation.py   (pip install torch transformers)
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from tiny import TINY
from transformers import AutoModelForCausalLM, GenerationConfig

HERE = Path(__file__).parent
MODEL = TINY / "bf16-tied"
PROMPT = [49, 50, 51, 20, 21, 9]
# What /v1/completions gives a request that names no length.
NEW_TOKENS = 16

Settings = dict[str, Any]


def generate(prompt: list[int], files: dict[str, Settings]) -> list[int]:
    """`files` has the keys to add to `config.json`, and the whole of `generation_config.json`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(MODEL, name, dirs_exist_ok=True))
        config = json.loads((folder / "config.json").read_text()) | files.get("config.json", {})
        for file, settings in (files | {"config.json": config}).items():
            (folder / file).write_text(json.dumps(settings))
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # Tailrace ends an answer at the end tokens of both files.
    model.generation_config.eos_token_id = model.generation_config.eos_token_id or config["eos_token_id"]
    has_limit = model.generation_config.max_new_tokens or model.generation_config.max_length not in (None, 20)
    limit = {} if has_limit else {"max_new_tokens": NEW_TOKENS}
    ids: list[int] = model.generate(torch.tensor([prompt]), **limit)[0, len(prompt) :].tolist()
    return ids


def case(name: str, files: dict[str, Settings], prompt: list[int] = PROMPT) -> Settings:
    return {"name": name, "files": files, "prompt": prompt, "ids": generate(prompt, files)}


def changing(key: str, value: Any, prompt: list[int] = PROMPT, **beside: Any) -> Settings:
    """A case in which `key` makes a difference."""
    result = case(key, {"generation_config.json": beside | {key: value}}, prompt)
    assert result["ids"] != generate(prompt, {"generation_config.json": beside}), key
    return result


def cases() -> list[Settings]:
    plain = generate(PROMPT, {})
    end = {"eos_token_id": [2, plain[2]]}
    old_defaults = {"max_length": 20, "min_length": 0, "do_sample": False, "num_beams": 1, "top_k": 50}
    harmless = {"use_cache": True, "length_penalty": 2.0, "num_beams": 1, "max_length": 20, "chat_format": "chatml"}
    return [
        changing("suppress_tokens", [plain[0], plain[3]]),
        changing("begin_suppress_tokens", [plain[0]]),
        changing("bad_words_ids", [[plain[1]]]),
        changing("bad_words_ids", [plain[1:4], [PROMPT[0], plain[0]]]),
        changing("sequence_bias", [[[PROMPT[-1], 7], 50.0], [[plain[1]], -0.5]], repetition_penalty=1.2),
        changing("no_repeat_ngram_size", 1),
        changing("no_repeat_ngram_size", 2),
        changing("min_new_tokens", 6, **end),
        changing("min_length", len(PROMPT) + 6, **end),
        changing("max_new_tokens", 5),
        changing("max_length", len(PROMPT) + 4),
        changing("forced_eos_token_id", 7, max_new_tokens=5),
        changing("forced_bos_token_id", 7, prompt=PROMPT[:1]),
        case("an end token is no bad word", {"generation_config.json": end | {"bad_words_ids": [[plain[2]], [69]]}}),
        case("harmless", {"generation_config.json": harmless}),
        case("old config.json", {"config.json": old_defaults | {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3}}),
        case("config.json yields", {"config.json": {"suppress_tokens": plain}, "generation_config.json": {}}),
    ]


if __name__ == "__main__":
    fields = sorted(GenerationConfig().to_dict())
    (HERE.parents[1] / "crates/checkpoint/tests/generation_fields.json").write_text(json.dumps(fields) + "\n")
    (HERE / "generation.json").write_text(json.dumps(cases()) + "\n")
