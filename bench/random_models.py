"""Checkpoints of any shape, from transformers' own classes, with random 16-bit weights."""

import json
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from servers import WORK, checkpoint
from transformers import AutoModelForCausalLM

SUPPLY, SHARDS = 1 << 29, 3
DTYPE_NAMES = {torch.float16: "F16", torch.bfloat16: "BF16"}


@cache
def supply() -> Any:
    return torch.empty(SUPPLY, dtype=torch.float16).normal_(0, 0.02, generator=torch.manual_seed(0))


def weights_like(name: str, tensor: Any, logit_gain: float) -> Any:
    """Drawing them all would take longer than the benchmark, so each tensor is a window on one supply."""
    if tensor.dim() == 1:
        return torch.full(tensor.shape, float(name.endswith(("weight", "layer_scalar"))), dtype=torch.float16)
    if tensor.numel() >= SUPPLY:
        return supply().repeat(-(-tensor.numel() // SUPPLY))[: tensor.numel()].view(tensor.shape)
    start = torch.randint(SUPPLY - tensor.numel(), ())
    window = supply()[start : start + tensor.numel()].view(tensor.shape)
    return window * logit_gain if name == "lm_head.weight" else window


def write_shards(tensors: dict[str, Any], folder: Path, dtype: Any) -> None:
    """Unlike `save_pretrained`, this needs no copy of the model in memory."""
    weight_map = {}
    for shard in range(SHARDS):
        file_name, names, header, end = f"model-{shard}.safetensors", list(tensors)[shard::SHARDS], {}, 0
        for name in names:
            offsets = [end, end := end + tensors[name].nbytes]
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": tensors[name].shape, "data_offsets": offsets}
            weight_map[name] = file_name
        with (folder / file_name).open("wb") as file:
            text = json.dumps(header).encode()
            file.write(struct.pack("<Q", len(text)) + text)
            file.writelines(tensors[name].to(dtype).view(torch.int16).numpy().data for name in names)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_pickle(tensors: dict[str, Any], config: Any, folder: Path) -> None:
    """As GPT-J was published, with each layer's attention mask."""
    state = {name: tensor.clone() for name, tensor in tensors.items()}
    mask = torch.ones(1, 1, config.n_positions, config.n_positions, dtype=torch.bool).tril()
    for layer in range(config.n_layer):
        state[f"transformer.h.{layer}.attn.bias"] = mask.clone()
        state[f"transformer.h.{layer}.attn.masked_bias"] = torch.tensor(-1e9)
    torch.save(state, folder / "pytorch_model.bin")


@contextmanager
def random_checkpoint(
    config: Any, logit_gain: float = 1, dtype: Any = torch.float16, name: str = "random"
) -> Iterator[Path]:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {key: weights_like(key, tensor, logit_gain) for key, tensor in model.state_dict().items()}
    if config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    config.architectures = [type(model).__name__]
    folder = WORK / name
    try:
        config.save_pretrained(folder)
        shutil.copyfile(checkpoint("135M") / "tokenizer.json", folder / "tokenizer.json")
        if config.model_type == "gptj":
            write_pickle(tensors, config, folder)
        else:
            write_shards(tensors, folder, dtype)
        tensors.clear()
        yield folder
    finally:
        shutil.rmtree(folder)
