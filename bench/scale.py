"""Compiles and runs a checkpoint of Llama-2-13B's shape, with random fp16 weights.

It needs 46 GB of disk and 21 GB of memory, and frees the disk afterwards.
"""

import argparse
import json
import random
import shutil
import struct
from math import prod
from pathlib import Path

import numpy as np
from ceilings import ideal_rates, measure_ceilings
from servers import WORK, checkpoint, compile_model, serving, status_bytes, tailrace_command
from workloads import Workload, measure

WIDTH, MLP_WIDTH, LAYERS, HEADS, VOCABULARY = 5120, 13824, 40, 40, 32000
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
SHARDS = 3
DECODE = Workload(1, 1, 8, 16)


def shapes() -> list[tuple[str, list[int]]]:
    layer = {f"self_attn.{letter}_proj": [WIDTH, WIDTH] for letter in "qkvo"}
    layer |= {
        "mlp.gate_proj": [MLP_WIDTH, WIDTH],
        "mlp.up_proj": [MLP_WIDTH, WIDTH],
        "mlp.down_proj": [WIDTH, MLP_WIDTH],
    }
    layer |= {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    rest = {"model.embed_tokens": [VOCABULARY, WIDTH], "lm_head": [VOCABULARY, WIDTH], "model.norm": [WIDTH]}
    named = {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()} | rest
    return [(f"{name}.weight", shape) for name, shape in named.items()]


def write_checkpoint(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    # Drawing them all would take longer than the benchmark, so each tensor is a window on one supply.
    rng = np.random.default_rng(0)
    supply = (0.02 * rng.standard_normal(2 * VOCABULARY * WIDTH, np.float32)).astype("<f2")
    weight_map = {}
    for shard in range(SHARDS):
        name, tensors, header, end = f"model-{shard}.safetensors", shapes()[shard::SHARDS], {}, 0
        for tensor, shape in tensors:
            header[tensor] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end := end + 2 * prod(shape)]}
            weight_map[tensor] = name
        with (folder / name).open("wb") as file:
            text = json.dumps(header).encode()
            file.write(struct.pack("<Q", len(text)) + text)
            for _, shape in tensors:
                window = supply[rng.integers(VOCABULARY * WIDTH) :][: prod(shape)]
                file.write((np.ones(shape, "<f2") if len(shape) == 1 else window).data)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    shutil.copyfile(checkpoint("135M") / "tokenizer.json", folder / "tokenizer.json")


def decode(model: Path, weights: str) -> tuple[float, float, int]:
    """Tokens a second, their share of the read ceiling, and the peak of resident memory."""
    ideal = ideal_rates(model, weights, DECODE, measure_ceilings()).decode
    with serving(tailrace_command(model, "--speculate", "off")) as server:
        rate = max(measure(server.url, DECODE, random.Random(seed)).decode for seed in range(2))
        return rate, rate / ideal, status_bytes(server.pid, "VmHWM")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run scale", description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=["bf16", "int8", "int4"], default=["bf16", "int8", "int4"])
    args, folder = parser.parse_args(), WORK / "13B"
    print("| Weights | Size | Compiling | Its memory | Serving memory | Tokens/s | Of ceiling | 1.7B, of ceiling |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    try:
        write_checkpoint(folder)
        for weights in args.weights:
            with compile_model(folder, weights, WORK / "compiled") as large:
                rate, share, memory = decode(large.folder, weights)
            with compile_model(checkpoint("1.7B"), weights, WORK / "compiled") as small:
                _, small_share, _ = decode(small.folder, weights)
            row = f"| `{weights}` | {large.weight_bytes / 1e9:.1f} GB | {large.seconds:.0f} s |"
            row += f" {large.peak_memory / 1e9:.1f} GB | {memory / 1e9:.1f} GB |"
            print(f"{row} {rate:.2f} | {share:.0%} | {small_share:.0%} |", flush=True)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
