"""Trains small tokenizers, and writes what transformers makes of each under the settings of a model's other files.

usage: tokenizer_settings.py   (pip install transformers sentencepiece protobuf; run tokenizer.py first)
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

HERE = Path(__file__).parent
TESTS = HERE.parents[1] / "crates/engine/tests"
VOCABULARIES = TESTS / "vocabularies"
LINES = (HERE / "texts/long.txt").read_text().splitlines()
TEXTS = ["a<|note|>b", "The Water, é 水 <|note|> the <|NOTE|>mill<|more|>", " the<s>mill</s> <|endoftext|>[SEP] and<x>"]
PAIR = ["The water", "under the mill"]
TOOL_LISTS: list[Any] = [None, []]

Json = dict[str, Any]


def train() -> None:
    """A folder for each format. A name that ends in `_parts` has no tokenizer.json."""
    for name in ("bytes", "bytes_parts", "words", "words_parts", "pieces", "pieces_parts"):
        (VOCABULARIES / name).mkdir(parents=True, exist_ok=True)

    byte_level = Tokenizer(models.BPE())
    byte_level.pre_tokenizer, byte_level.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, special_tokens=special)
    byte_level.train_from_iterator(LINES, trainer)
    byte_level.save(str(VOCABULARIES / "bytes/tokenizer.json"), pretty=False)
    byte_level.model.save(str(VOCABULARIES / "bytes_parts"))

    words = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    words.normalizer, words.pre_tokenizer = (
        normalizers.BertNormalizer(lowercase=False),
        pre_tokenizers.BertPreTokenizer(),
    )
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words.train_from_iterator(LINES, trainers.WordPieceTrainer(vocab_size=150, special_tokens=special))
    words.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    words.save(str(VOCABULARIES / "words/tokenizer.json"), pretty=False)
    words.model.save(str(VOCABULARIES / "words_parts"))

    # As Llama 2 was published: a normaliser puts the space in front.
    pieces = AutoTokenizer.from_pretrained(TESTS / "sentencepiece").backend_tokenizer
    pieces.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pieces.pre_tokenizer = None
    pieces.save(str(VOCABULARIES / "pieces/tokenizer.json"), pretty=False)
    shutil.copy(TESTS / "sentencepiece/tokenizer.model", VOCABULARIES / "pieces_parts")


def case(vocabulary: str, model_type: str, settings: Json, others: dict[str, Any] | None = None) -> Json:
    given = {"config.json": {"model_type": model_type}, "tokenizer_config.json": settings} | (others or {})
    files = {name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(VOCABULARIES / vocabulary, folder, dirs_exist_ok=True)
        for name, text in files.items():
            (Path(folder) / name).parent.mkdir(exist_ok=True)
            (Path(folder) / name).write_text(text)
        tokenizer = AutoTokenizer.from_pretrained(folder)
    pair, has_template = tokenizer(*PAIR), tokenizer.chat_template is not None
    return {
        "vocabulary": vocabulary,
        "files": files,
        "ids": [tokenizer(text).input_ids for text in TEXTS],
        "pair_ids": pair.input_ids,
        "pair_types": pair.get("token_type_ids"),
        "special_ids": sorted(id for id, token in tokenizer.added_tokens_decoder.items() if token.special),
        "special_tokens": tokenizer.special_tokens_map,
        "templates": [tokenizer.get_chat_template(tools=tools) if has_template else None for tools in TOOL_LISTS],
    }


def note(token_id: int = 300, **flags: bool) -> Json:
    return {"added_tokens_decoder": {str(token_id): {"content": "<|note|>", **flags}}}


GENERIC, GPT2, LLAMA = ({"tokenizer_class": f"{name}TokenizerFast"} for name in ("PreTrained", "GPT2", "Llama"))
ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
NAMED = [{"name": "default", "template": "listed"}, {"name": "tool_use", "template": "listed for tools"}]


def cases() -> list[Json]:
    older_tokens = {"added_tokens.json": {"<|more|>": 301, "<|note|>": 300}}
    older_roles = {"special_tokens_map.json": {"eos_token": {"content": "<|note|>", "lstrip": True}}}
    return [
        case("bytes", "llama", GENERIC),
        case("bytes", "llama", GENERIC | note(special=True)),
        case("bytes", "llama", GENERIC | note(lstrip=True, rstrip=True)),
        case("bytes", "llama", GENERIC | note(single_word=True)),
        case("bytes", "llama", GENERIC | note(400)),
        case("bytes", "llama", GENERIC | note() | {"eos_token": "<|note|>"}),
        case("bytes", "llama", GENERIC | {"added_tokens_decoder": {"1": {"content": "</s>", "rstrip": True}}}),
        case("bytes", "llama", GENERIC | {"pad_token": "<|note|>", "bos_token": "<|more|>", "image_token": "<x>"}),
        case("bytes", "llama", GENERIC | {"additional_special_tokens": ["<|more|>", "<|note|>"]}),
        case("bytes", "llama", GENERIC | {"extra_special_tokens": ["<|note|>"]}),
        case("bytes", "llama", GENERIC | {"extra_special_tokens": {"note": "<|note|>"}}),
        case("bytes", "llama", GENERIC | {"extra_special_tokens": {}, "additional_special_tokens": ["<x>"]}),
        case("bytes", "llama", GENERIC, older_tokens),
        case("bytes", "llama", GENERIC | {"additional_special_tokens": ["<|more|>"]}, older_tokens),
        case("bytes", "llama", GENERIC | {"eos_token": "</s>"}, older_roles),
        case("bytes", "llama", GENERIC, {"special_tokens_map.json": {"additional_special_tokens": ["<x>"]}}),
        case("bytes", "llama", GENERIC | note(), older_tokens | older_roles),
        case("bytes", "llama", GENERIC | {"split_special_tokens": True} | note()),
        case("bytes", "llama", GENERIC | {"bos_token": "<s>", "add_bos_token": True, "add_prefix_space": True}),
        case("bytes", "llama", LLAMA | {"legacy": True, "bos_token": "<s>", "eos_token": "</s>", "unk_token": None}),
        case("bytes", "llama", GPT2 | {"add_prefix_space": True}),
        case("bytes", "gpt2", {"pad_token": "<|note|>"}),
        case("bytes", "gpt_neox", {"additional_special_tokens": ["<|note|>"]}),
        case("bytes", "qwen2", {"additional_special_tokens": ["<|note|>"]}),
        case("bytes", "roberta", {"add_prefix_space": True}),
        case("bytes_parts", "gpt2", {"add_bos_token": True, "add_eos_token": True}, older_tokens),
        case("bytes_parts", "qwen3", note(lstrip=True) | {"eos_token": "<|note|>"}),
        case("bytes_parts", "roberta", {}),
        case("words", "bert", {}),
        case("words", "bert", {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}),
        case("words", "bert", {}, {"added_tokens.json": {"<|note|>": 150}}),
        case("words", "bert", GENERIC | {"do_lower_case": True}),
        case("words", "bert", GENERIC | {"model_input_names": ["input_ids", "token_type_ids"]}),
        case("words", "distilbert", {"tokenizer_class": "DistilBertTokenizer"}),
        case("words_parts", "bert", {"do_lower_case": False}),
        case("words_parts", "bert", {"additional_special_tokens": ["<x>"]}, {"added_tokens.json": {"<|note|>": 150}}),
        case("pieces", "llama", LLAMA),
        case("pieces", "llama", LLAMA | {"legacy": True, "add_bos_token": False, "add_eos_token": True}),
        case("pieces", "llama", LLAMA | {"add_prefix_space": False, "pad_token": "<|note|>"}),
        case("pieces", "mistral", LLAMA | ROLES | {"legacy": False, "add_prefix_space": False}),
        case("pieces_parts", "llama", LLAMA | {"add_bos_token": True, "legacy": True} | note(500, special=True)),
        case("pieces_parts", "llama", LLAMA | {"add_bos_token": False, "add_eos_token": True}),
        case("pieces_parts", "mistral", LLAMA | {"add_bos_token": True}),
        case("pieces_parts", "mistral", LLAMA | {"add_bos_token": True, "legacy": False}),
        case("bytes", "llama", GENERIC | {"chat_template": NAMED}),
        case("bytes", "llama", GENERIC | {"chat_template": {"default": "keyed", "tool_use": "keyed for tools"}}),
        case("bytes", "llama", GENERIC | {"chat_template": NAMED}, {"chat_template.jinja": "own file"}),
        case("bytes", "llama", GENERIC, {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"}),
        case("bytes", "llama", GENERIC | {"chat_template": "a"}, {"additional_chat_templates/default.jinja": "b"}),
    ]


if __name__ == "__main__":
    train()
    lines = ",\n".join(json.dumps(each, ensure_ascii=False) for each in cases())
    head = f'"texts": {json.dumps(TEXTS, ensure_ascii=False)}, "pair": {json.dumps(PAIR)}'
    (TESTS / "tokenizer_settings.json").write_text(f'{{{head}, "cases": [\n{lines}\n]}}\n')
