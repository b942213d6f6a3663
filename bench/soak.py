"""Keeps a server at five times its capacity, among clients that leave, stall or send rubbish."""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Coroutine
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import pairwise
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray
from servers import Running, checkpoint, is_healthy, serving, status_bytes, tailrace_command

OVERLOAD, PROMPTS, PROMPT_TOKENS, NEW_TOKENS, BATCH = 5, 2000, 32, 32, 32
# The first tenth of the run, in which the KV cache fills, does not count.
WINDOWS = 10
STALL_SECONDS = 40
RUBBISH_BODIES = [b"{", b"[" * 100_000, b'{"prompt": [-1]}', b'{"prompt": "a", "n": 9999}', b"\xff" * 7_000_000]
RUBBISH_BODIES += [b'{"prompt": "%s"}' % (b"a " * 500_000), b'{"prompt": "a", "guided_regex": "(("}']


def post(body: bytes) -> bytes:
    """In HTTP/1.0, so that a stream comes without chunks and ends with its connection."""
    return b"POST /v1/completions HTTP/1.0\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


class Clients:
    def __init__(self, url: str) -> None:
        self.port, self.random = urlsplit(url).port, random.Random(0)
        self.prompts = [self.random.choices(range(100, 40_000), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
        self.answers: dict[int, str] = {}
        self.outcomes: Counter[str] = Counter()

    def request(self, prompt: int, stream: bool) -> bytes:
        body = {"prompt": self.prompts[prompt], "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        return post(json.dumps(body | {"stream": stream}).encode())

    async def call(self, sent: bytes, patience: float = 120, pause: float = 0) -> bytes:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(sent)
            await asyncio.sleep(pause)
            return await asyncio.wait_for(reader.read(), patience)
        finally:
            writer.transport.abort()

    async def honest(self, pause: float = 0) -> str:
        """A prompt's answer must be whole, and the same each time."""
        prompt, stream = self.random.randrange(PROMPTS), self.random.random() < 0.5
        head, _, body = (await self.call(self.request(prompt, stream), pause=pause)).partition(b"\r\n\r\n")
        if head[9:12] == b"429" and b"retry-after" in head and json.loads(body)["error"]["type"]:
            return "refused"
        records = body.removesuffix(b"data: [DONE]\n\n").split(b"data: ")[1:] if stream else [body]
        choices = [json.loads(record)["choices"][0] for record in records]
        text = "".join(choice["text"] for choice in choices)
        is_right = choices[-1]["finish_reason"] == "length" and self.answers.setdefault(prompt, text) == text
        return "answered" if is_right else "WRONG"

    async def leaving(self) -> str:
        with suppress(asyncio.TimeoutError):
            await self.call(self.request(0, self.random.random() < 0.5), patience=3 * self.random.random())
        return "left"

    async def stalling(self) -> str:
        sent = self.request(0, False)
        reply = await self.call(sent[: self.random.randrange(1, len(sent))], patience=STALL_SECONDS)
        return "timed out" if reply[9:12] == b"408" else "WRONG"

    async def rubbish(self) -> str:
        if self.random.random() < 0.5:
            reply = await self.call(post(self.random.choices(RUBBISH_BODIES, [30, 5, 30, 30, 1, 1, 3])[0]))
        else:
            reply = await self.call(b"\x01" + self.random.randbytes(200))
        return "rubbish refused" if reply[9:10] == b"4" else "WRONG"

    async def count(self, client: Coroutine[None, None, str]) -> None:
        try:
            self.outcomes[await client] += 1
        except Exception as error:
            self.outcomes[f"WRONG: {error!r}"] += 1

    async def capacity(self, seconds: float) -> float:
        async def in_turn(end: float) -> None:
            while time.monotonic() < end:
                await self.count(self.honest())

        began = time.monotonic()
        await asyncio.gather(*(in_turn(began + seconds) for _ in range(BATCH)))
        return self.outcomes.pop("answered") / (time.monotonic() - began)

    async def flood(self, rate: float, seconds: float) -> None:
        kinds = [self.honest, lambda: self.honest(pause=STALL_SECONDS), self.leaving, self.stalling, self.rubbish]
        weights, tasks, due = [75, 2, 10, 3, 10], set(), time.monotonic()
        end = due + seconds
        while (due := due + self.random.expovariate(rate / 0.75)) < end:
            await asyncio.sleep(due - time.monotonic())
            task = asyncio.create_task(self.count(self.random.choices(kinds, weights)[0]()))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        await asyncio.gather(*tasks)


def ping_times(url: str, seconds: float) -> list[float]:
    """In a process of its own, so that the other clients do not delay it."""
    times, end = [], time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        is_up = is_healthy(f"{url}/ping")
        times.append(time.monotonic() - began if is_up else float("inf"))
        time.sleep(0.1)
    return times


def machine_speeds(seconds: float) -> list[tuple[float, float]]:
    """Products a second of NumPy's own CPU time, now and then. They fall when other tenants slow a shared machine."""
    weights: NDArray[np.float32] = np.ones((1024, 1024), np.float32)
    rows = weights[: 4 * BATCH].copy()
    speeds, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        began = time.thread_time()
        np.matmul(rows, weights)
        speeds.append((time.monotonic(), 1 / (time.thread_time() - began)))
        time.sleep(0.25)
    return speeds


def show_rates(title: str, rates: list[float]) -> None:
    print(f"{title}: {[round(it, 1) for it in rates]}; the least is {min(rates) / max(rates):.0%} of the most")


async def soak(server: Running, seconds: float) -> None:
    clients = Clients(server.url)
    capacity = await clients.capacity(20)
    print(f"Its capacity is {capacity:.1f} requests/s", flush=True)
    answered, memory = [], []
    with ProcessPoolExecutor(2) as pool:
        pings, speeds = pool.submit(ping_times, server.url, seconds), pool.submit(machine_speeds, seconds)
        flood = asyncio.create_task(clients.flood(OVERLOAD * capacity, seconds))
        for _ in range(WINDOWS):
            samples = []
            for _ in range(20):
                await asyncio.sleep(seconds / WINDOWS / 20)
                samples.append(status_bytes(server.pid, "VmRSS"))
            answered.append((time.monotonic(), clients.outcomes["answered"]))
            memory.append(statistics.median(samples) / 1e6)
        await flood
    rates = [(more - count) / (end - start) for (start, count), (end, more) in pairwise(answered)]
    machine = [
        statistics.mean(speed for at, speed in speeds.result() if start <= at < end)
        for (start, _), (end, _) in pairwise(answered)
    ]
    print(f"Outcomes: {dict(clients.outcomes)}")
    show_rates("Answers/s", rates)
    show_rates("The machine's speed, in NumPy's products/s", machine)
    show_rates(
        "Answers/s at its best speed", [rate * max(machine) / it for rate, it in zip(rates, machine, strict=True)]
    )
    print(f"Resident MB: {[round(it) for it in memory[1:]]}; the spread is {max(memory[1:]) / min(memory[1:]) - 1:.1%}")
    times = sorted(pings.result())
    print(f"/ping: {1e3 * times[len(times) * 99 // 100]:.1f} ms at p99, and {1e3 * times[-1]:.1f} at most")
    if any("WRONG" in outcome for outcome in clients.outcomes) or times[-1] == float("inf"):
        raise SystemExit("a request ended wrongly")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/run soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    minutes = parser.parse_args().minutes
    sizes = ["--max-batch", str(BATCH), "--max-queue", str(BATCH), "--kv-cache", "256MiB"]
    with serving(tailrace_command(checkpoint("135M"), *sizes)) as running:
        asyncio.run(soak(running, 60 * minutes))
