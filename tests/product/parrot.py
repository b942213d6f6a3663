"""A model that says what a test wants, since no small real one reliably reasons or calls tools.

It is a Llama whose layer does nothing, so each token alone decides the next. A script is a list of words, each of which
is a token that leads to the next. Where a grammar takes it off its script, it babbles, and likes to close what is open.
"""

import json
import struct

import numpy as np

END = "<|eos|>"
CHARACTERS = ["\n", *map(chr, range(32, 127))]


def write_parrot(folder, template, scripts, special=(), ends=()):
    """The words in `special` are special tokens, and the model's settings list those in `ends` as end tokens."""
    words = list(dict.fromkeys(word for script in scripts for word in script if word not in CHARACTERS))
    tokens = [*CHARACTERS, END, *words]
    size = len(tokens)
    width = -(-size // 16) * 16

    logits = np.zeros((size, width), np.float32)
    logits[len(CHARACTERS) + 1 :] = -30
    logits[[tokens.index(closer) for closer in ['"', "]", "}", END]]] = 3
    for script in scripts:
        for word, following in zip(script, [*script[1:], END], strict=True):
            logits[tokens.index(following), tokens.index(word)] = 40

    layer = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj"]
    layer += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    norms = ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]
    tensors = {"model.embed_tokens": np.eye(size, width), "lm_head": logits / np.sqrt(width)}
    tensors |= {f"model.layers.0.{name}": np.zeros((width, width)) for name in layer}
    tensors |= {name: np.ones(width) for name in norms}
    write_safetensors(folder / "model.safetensors", {f"{name}.weight": it for name, it in tensors.items()})

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": tokens.index(it), "content": it, "special": it in [END, *special]} | flags for it in [END, *words]]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    vocabulary = {it.replace(" ", "Ġ").replace("\n", "Ċ"): index for index, it in enumerate(CHARACTERS)}
    files = {
        "config.json": {
            "model_type": "llama",
            "vocab_size": size,
            "hidden_size": width,
            "intermediate_size": width,
            "num_hidden_layers": 1,
            "num_attention_heads": width // 16,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": False,
            "eos_token_id": [tokens.index(it) for it in [END, *ends]],
        },
        "tokenizer.json": {
            "added_tokens": added,
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
        "tokenizer_config.json": {"chat_template": template, "eos_token": END, "bos_token": END},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, tensor in tensors.items():
        start, data = len(data), data + tensor.astype("<f4").tobytes()
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
