"""Converts a random checkpoint with llama.cpp's own converter, which would also want the family's tokenizer.

usage: random_to_gguf.py FOLDER BF16|F16 OUT   (with llama.cpp's source and its gguf-py on PYTHONPATH)
"""

import json
import sys
from pathlib import Path

import conversion
import gguf
from to_gguf import add_tokenizer

if __name__ == "__main__":
    folder, kind, target = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    converter.no_mtp = True
    converter.set_vocab = lambda self: add_tokenizer(self.gguf_writer, folder, config)
    converter(folder, gguf.LlamaFileType[f"MOSTLY_{kind}"], target).write()
