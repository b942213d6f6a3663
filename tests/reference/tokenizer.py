"""Trains a small SentencePiece model, and writes the ids that transformers gives with it.

usage: tokenizer.py   (pip install torch transformers sentencepiece protobuf gguf)
"""

import json
from pathlib import Path

import sentencepiece
from formats import train_sentencepiece
from tiny import VOCABULARY
from transformers import AutoTokenizer

HERE = Path(__file__).parent
FOLDER = HERE.parents[1] / "crates/engine/tests/sentencepiece"
PLAIN = "the water that runs under the mill,  and on"
TEXTS = [PLAIN, " A space, 12 é 水🙂\n\tand more ", "<s>[INST] Hi [/INST] the end</s> again<|end|> then", ""]

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "tokenizer.model").write_bytes(train_sentencepiece(500, byte_fallback=True))
    (FOLDER / "config.json").write_text('{"model_type": "llama"}\n')
    added = {"500": {"content": "<|end|>", "special": True, "rstrip": True, "normalized": False}}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "added_tokens_decoder": added}
    (FOLDER / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")
    tokenizer = AutoTokenizer.from_pretrained(FOLDER)
    # The tiny GGUF files have this one.
    in_gguf = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(VOCABULARY))
    expected = {
        "sentencepiece": {text: tokenizer(text).input_ids for text in TEXTS},
        "../../model/tests/formats/gguf/llama.gguf": {PLAIN: in_gguf.encode(PLAIN, add_bos=True)},
    }
    (FOLDER.parent / "tokenized.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")
