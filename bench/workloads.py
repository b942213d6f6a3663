"""The work that each server is timed on, through its OpenAI route.

Prompts are fresh random token ids, so a prefix cache cannot help, and every reply must have exactly
the length that was asked for.
"""

import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple


class Workload(NamedTuple):
    clients: int
    requests: int
    prompt_tokens: int
    new_tokens: int


class Rates(NamedTuple):
    """In tokens a second: of the first request's two phases, and of all new tokens over the whole time."""

    prefill: float
    decode: float
    output: float


WARM_UP = Workload(1, 1, 16, 8)
LONG = Workload(1, 1, 4096, 64)
# Each figure's work, and which of its rates it is.
FIGURES = {
    "decode": (Workload(1, 1, 32, 96), "decode"),
    "prefill": (Workload(1, 1, 1024, 1), "prefill"),
    "serve16": (Workload(16, 32, 128, 64), "output"),
    "long-prefill": (LONG, "prefill"),
    "long-decode": (LONG, "decode"),
}


def stream(url: str, prompt: list[int], new_tokens: int) -> tuple[float, float]:
    """The seconds until the first and the last piece of one streamed completion."""
    body = {
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    start, arrivals, usage = time.perf_counter(), [], None
    with urllib.request.urlopen(request, timeout=900) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                record = json.loads(line[6:])
                usage = record.get("usage") or usage
                if record.get("choices"):
                    arrivals.append(time.perf_counter() - start)
    counted = usage and (usage["prompt_tokens"], usage["completion_tokens"])
    if counted != (len(prompt), new_tokens):
        raise SystemExit(f"{url}: asked for {len(prompt)} + {new_tokens} tokens, got {counted}")
    return arrivals[0], arrivals[-1]


def random_prompt(ids: random.Random, tokens: int) -> list[int]:
    return [ids.randrange(1000, 20000) for _ in range(tokens)]


def measure(url: str, work: Workload, ids: random.Random) -> Rates:
    prompts = [random_prompt(ids, work.prompt_tokens) for _ in range(work.requests)]
    start = time.perf_counter()
    with ThreadPoolExecutor(work.clients) as pool:
        (first, last), *_ = pool.map(lambda prompt: stream(url, prompt, work.new_tokens), prompts)
    output = work.requests * work.new_tokens / (time.perf_counter() - start)
    return Rates(work.prompt_tokens / first, (work.new_tokens - 1) / max(last - first, 1e-9), output)
