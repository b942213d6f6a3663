"""Measures what a greedy caller does to others, and the serial share of a step. It fails if a target is missed."""

import http.client
import json
import random
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from random_models import random_checkpoint
from servers import TAILRACE, checkpoint, serving, tailrace_command
from transformers import LlamaConfig
from workloads import complete, random_prompt, stream

MAX_STEPS = 3
MAX_GAP_GROWTH, UNNOTICED_GAP_SECONDS = 5, 0.1
MAX_PROMPT_SLOWDOWN = 4 / 3
MAX_SERIAL_SHARE = 0.02
IDS = random.Random(0)

Call = tuple[str, dict[str, Any]]


def metric(url: str, name: str) -> float:
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"tailrace_{name}{{"))


@contextmanager
def sent(url: str, calls: list[Call]) -> Iterator[list[http.client.HTTPConnection]]:
    """Sends calls whose replies are not read. Their clients leave at the end."""
    connections = [http.client.HTTPConnection(url.removeprefix("http://")) for _ in calls]
    for connection, (route, body) in zip(connections, calls, strict=True):
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
    yield connections
    for connection in connections:
        connection.close()


def probe(url: str) -> tuple[float, float]:
    """The seconds that a one-token request takes, and the steps that end meanwhile, its own included."""
    steps_before = metric(url, "steps_total")
    seconds = complete(url, random_prompt(IDS, 4), 1).first
    return seconds, metric(url, "steps_total") - steps_before


def completion(prompt_tokens: int, **fields: Any) -> Call:
    return "/v1/completions", {"prompt": random_prompt(IDS, prompt_tokens), "max_tokens": 200} | fields


def large_schema(tag: int) -> Call:
    """It has as many optional properties as each object may."""
    parts = [{f"p{tag}_{part}_{index}": {"type": "integer"} for index in range(2000)} for part in range(4)]
    objects = [{"type": "object", "properties": properties} for properties in parts]
    return completion(4, json_schema={"type": "array", "prefixItems": objects, "minItems": 4})


def greedy_callers(url: str) -> Iterator[bool]:
    crowds = {
        "Nothing": [],
        "One request with `n: 128`": [completion(16, n=128, temperature=1, ignore_eos=True)],
        "Two prompts of 4,000 tokens": [completion(4000), completion(4000)],
        "Four schemas of 8,000 optional properties": [large_schema(tag) for tag in range(4)],
        "24 `/tokenize` calls of 1 MiB": [("/tokenize", {"inputs": "mill race " * 104_000})] * 24,
    }
    print(
        "| Beside | A one-token request, s | Steps | Until the queue is empty once they leave, s |\n|---|--:|--:|--:|"
    )
    for name, calls in crowds.items():
        with sent(url, calls):
            time.sleep(0.5)
            seconds, steps = map(max, zip(*(probe(url) for _ in range(3)), strict=True))
        left = time.perf_counter()
        while metric(url, "requests_running") + metric(url, "requests_waiting"):
            time.sleep(0.01)
        print(f"| {name} | {seconds:.2f} | {steps:.0f} | {time.perf_counter() - left:.2f} |", flush=True)
        yield steps <= MAX_STEPS


def long_prompt(url: str) -> Iterator[bool]:
    plain = complete(url, random_prompt(IDS, 8), 100)
    plain_gap = (plain.last - plain.first) / 99
    alone = complete(url, random_prompt(IDS, 7500), 1).first
    with sent(url, [completion(8, max_tokens=8000, ignore_eos=True)]):
        time.sleep(0.5)
        # The stream gets a token from every step.
        steps_before = metric(url, "steps_total")
        beside = complete(url, random_prompt(IDS, 7500), 1).first
        gap = beside / (metric(url, "steps_total") - steps_before)
    print(f"\nA stream's mean gap: {plain_gap * 1000:.0f} ms alone, {gap * 1000:.0f} ms beside 7,500 prompt tokens.")
    print(f"That prompt: {alone:.1f} s alone, {beside:.1f} s beside the stream ({beside / alone:.2f} times).")
    yield gap <= max(MAX_GAP_GROWTH * plain_gap, UNNOTICED_GAP_SECONDS)
    yield beside <= MAX_PROMPT_SLOWDOWN * alone


def serial_share() -> Iterator[bool]:
    """Few layers make the share as large as it gets."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8}
    config = LlamaConfig.from_dict({"vocab_size": 150_000, **sizes})
    with random_checkpoint(config) as folder, serving(tailrace_command(folder)) as server:
        fields = {"prompt": [1000], "max_tokens": 100, "temperature": 1, "top_p": 0.9, "ignore_eos": True}
        with ThreadPoolExecutor(64) as pool:
            list(pool.map(lambda _: stream(server.url, fields), range(64)))
        share = metric(server.url, "step_serial_seconds_total") / metric(server.url, "step_seconds_total")
    print(f"\nWith 64 sampled streams on a vocabulary of 150,000, {share:.2%} of a step is serial.")
    yield share < MAX_SERIAL_SHARE


def main() -> None:
    with serving([TAILRACE, "serve", checkpoint("135M"), "--threads", 1, "--speculate", "off"]) as server:
        are_met = [*greedy_callers(server.url), *long_prompt(server.url)]
    if not all([*are_met, *serial_share()]):
        raise SystemExit("a target was missed")


if __name__ == "__main__":
    main()
