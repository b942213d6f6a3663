"""The tiny models and adapters that `growth.py` measures with, made from the tests' own."""

import json
import runpy
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from servers import ROOT

FIXTURES = ROOT / "crates/model/tests"
EMBEDDER = FIXTURES / "embedders/xlm-roberta"
RERANKER = FIXTURES / "embedders/xlm-roberta-reranker"
# The tests' writer of scripted models, in which each token alone decides the next.
PARROT = runpy.run_path(str(ROOT / "tests/product/parrot.py"))
CONTEXT = 2_000_000

# A prompt that ends in `cue` starts the script of that name. CALL stands for a call in one of the syntaxes below.
TEMPLATE = """{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}
{%- for m in messages %}({{ m.role[0] }}{{ "<think>" ~ m.reasoning ~ "</think>" if m.reasoning }}{{ m.content }}
{%- for call in m.tool_calls or [] %}CALL{% endfor %}){% endfor %}{{ cue }}"""
ARGUMENTS = "{% for key, value in call.function.arguments | items %}"
# For each syntax: how its template writes a call, and the text before and after the value of `f`'s argument `k`.
SYNTAXES = {
    "JSON": (
        "<tool_call>{{ call.function | tojson }}</tool_call>",
        '<tool_call>{"name": "f", "arguments": {"k": "',
        '"}}</tool_call>',
    ),
    "tags": (
        "<tool_call><function={{ call.function.name }}>" + ARGUMENTS + "<parameter={{ key }}>"
        "{{ value if value is string else value | tojson }}</parameter>{% endfor %}</function></tool_call>",
        "<tool_call><function=f><parameter=k>",
        "</parameter></function></tool_call>",
    ),
    "Python": (
        "<calls>[{{ call.function.name }}(" + ARGUMENTS + "{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}"
        "{% endfor %})]</calls>",
        '<calls>[f(k="',
        '")]</calls>',
    ),
}
WORD = "lorem "
# Like Gemma's, it has no place for tools and wants roles to alternate, so a history must be fitted to it.
STRICT_TEMPLATE = """{% for m in messages %}
{%- if m.role != ["user", "assistant"][loop.index0 % 2] %}{{ raise_exception("Roles must alternate") }}{% endif %}
{{- "(" ~ m.role[0] ~ m.content ~ ")" }}{% endfor %}"""


def edit_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_windowed(folder: Path) -> Path:
    """This Mistral attends to a window of 37 tokens, so its work is in proportion to a prompt's length."""
    shutil.copytree(FIXTURES / "tiny/mistral", folder)
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    words = {"type": "BPE", "vocab": {chr(ord("0") + id): id for id in range(70)}, "merges": []}
    edit_json(folder / "config.json", max_position_embeddings=200_000)
    (folder / "tokenizer.json").write_text(json.dumps({"decoder": decoder, "model": words}))
    return folder


def write_chatty(folder: Path, syntax: str) -> Path:
    """A windowed model with a token for each ASCII character, and scripts in which one token may follow itself."""
    written, opening, closing = SYNTAXES[syntax]
    whole_call = f"{opening}v{closing}"
    scripts = [
        ["<|arguments|>", opening, WORD, WORD, closing],
        ["<|calls|>", whole_call, whole_call],
        ["<|reasoning|>", "<think>", "hmm ", "hmm ", "</think>", "Done"],
    ]
    folder.mkdir()
    PARROT["write_parrot"](folder, TEMPLATE.replace("CALL", written), scripts)
    config = folder / "config.json"
    edit_json(config, model_type="mistral", sliding_window=37, max_position_embeddings=CONTEXT)
    # Unlike a Llama, a Mistral does not default to a KV head for each head.
    edit_json(config, num_key_value_heads=json.loads(config.read_text())["num_attention_heads"])
    return folder


def token_id(model: Path, text: str) -> int:
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    return int(next(token["id"] for token in added if token["content"] == text))


def with_long_context(source: Path, folder: Path) -> Path:
    shutil.copytree(source, folder)
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text_config | {"max_position_embeddings": 100_000})
    return folder


def write_adapter(folder: Path, model: Path, rank: int, seed: int) -> Path:
    """Updates the MLP of a model from `write_chatty`."""
    width = json.loads((model / "config.json").read_text())["hidden_size"]
    numbers = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.model.layers.0.mlp.{layer}_proj.lora_{half}.weight": numbers.normal(0, 0.01, shape)
        for layer in ("gate", "up", "down")
        for half, shape in [("A", (rank, width)), ("B", (width, rank))]
    }
    folder.mkdir()
    PARROT["write_safetensors"](folder / "adapter_model.safetensors", tensors)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder
