"""The rate that a workload would have if the machine did nothing but read and multiply at its ceilings."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from servers import ROOT
from workloads import Rates, Workload

# For a layer's matrices, and for the vocabulary's.
BITS = {"exact": (12, 12), "bf16": (12, 12), "int8": (8.25, 8.25), "int4": (4.25, 8.25)}


class Ceilings(NamedTuple):
    """Bytes and operations a second."""

    read: float
    f32: float
    bf16: float
    int8: float

    def __str__(self) -> str:
        return ", ".join(f"{name} {rate / 1e9:.1f}" for name, rate in self._asdict().items())


def measure_ceilings() -> Ceilings:
    command = ["cargo", "bench", "--quiet", "--locked", "--package", "tailrace-kernels", "--bench", "ceilings"]
    rates = json.loads(subprocess.check_output(command, cwd=ROOT))
    return Ceilings(**{name: rate or float("inf") for name, rate in rates.items()})


def ideal_rates(model: Path, weights: str, work: Workload, ceilings: Ceilings) -> Rates:
    config = json.loads((model / "config.json").read_text())
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    body = layers * width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    output = width * config["vocab_size"]
    weight_bytes = (body * BITS[weights][0] + output * BITS[weights][1]) / 8
    multiply = {"exact": ceilings.f32, "bf16": ceilings.bf16}.get(weights, ceilings.int8)

    def attend(positions: float) -> float:
        return float(4 * layers * width * positions / ceilings.f32)

    prompt, past = work.prompt_tokens, work.prompt_tokens + work.new_tokens / 2
    prefill = prompt * (2 * body / multiply + attend(prompt / 2))
    step = max(weight_bytes / ceilings.read, work.clients * 2 * (body + output) / multiply)
    step += work.clients * max(4 * layers * kv_width * past / ceilings.read, attend(past))
    request = prefill + (work.new_tokens - 1) * step / work.clients
    return Rates(prompt / prefill, 1 / step, work.new_tokens / request)
