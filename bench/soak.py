"""Keeps a hybrid model at five times its capacity, with adapters, embeddings, schemas and batches beside its chats,
among clients that leave, stall or send rubbish.

It fails if a target is missed.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from servers import WORK, Command, Running, is_healthy, serving, status_bytes, tailrace_command
from soak_clients import MIX, Clients
from soak_models import EMBEDDER, hybrid_with_adapters
from soak_questions import BASE, EMBEDDER_NAME

# The load during the flood and after it, as multiples of the capacity.
OVERLOAD, EBB_LOAD = 5, 0.15
BATCH, CAPACITY_SECONDS = 32, 20
MAX_MEMORY_SPREAD, MAX_PING_SECONDS = 0.02, 0.1
# The first tenth of the run, in which the KV cache fills, does not count for memory and throughput.
WINDOWS, SAMPLES = 10, 20
# A cache's pages become resident when they are first used, so this one must be small enough to fill in that tenth.
KV_CACHE = "48MiB"
RESIDENT_ADAPTERS = 8


class Window(NamedTuple):
    # By `time.monotonic`.
    end: float
    # Since the flood began.
    num_answered: int
    # The median of the samples.
    resident_bytes: float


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


async def watch(server: Running, clients: Clients, seconds: float) -> Window:
    samples = []
    for _ in range(SAMPLES):
        await asyncio.sleep(seconds / SAMPLES)
        samples.append(status_bytes(server.pid, "VmRSS"))
    return Window(time.monotonic(), clients.num_answered(), statistics.median(samples))


def show_throughput(windows: list[Window], speeds: list[tuple[float, float]]) -> None:
    rates, machine = [], []
    for last, window in pairwise(windows):
        rates.append((window.num_answered - last.num_answered) / (window.end - last.end))
        # The flood's timers run late, so the last window may end after the last speed was taken.
        within = [speed for at, speed in speeds if last.end <= at < window.end]
        machine.append(statistics.mean(within or [speeds[-1][1]]))
    show_rates("Answers/s", rates)
    show_rates("The machine's speed, in NumPy's products/s", machine)
    scaled = [rate * max(machine) / speed for rate, speed in zip(rates, machine, strict=True)]
    show_rates("Answers/s at its best speed", scaled)


def judge_endings(clients: Clients) -> list[str]:
    """Like the other judges, it prints its figures and returns the targets that were missed."""
    repeats = clients.ledger.repeats
    for kind, outcomes in sorted(clients.outcomes.items()):
        compared = f"; {repeats[kind]} compared with an earlier answer" if kind in repeats else ""
        print(f"{kind}: {dict(outcomes)}{compared}")
    print(f"Lines of batches that were answered before the flood ended: {clients.batch_lines_in_flood}")
    for fault, count in clients.faults.most_common(20):
        print(f"WRONG, {count} times: {fault}")
    missed = [f"no wrong ending ({clients.faults.total()} were wrong)"] if clients.faults else []
    for kind in [*MIX, "guest adapter", "batch"]:
        if not clients.outcomes[kind]["answered"]:
            missed.append(f"every kind answered ({kind} never was)")
        elif not repeats[kind]:
            missed.append(f"every kind compared (no {kind} was answered twice)")
    if not clients.outcomes["chat"]["refused"]:
        missed.append("overload (no chat was refused)")
    return missed


def judge_memory(windows: list[Window]) -> list[str]:
    megabytes = [window.resident_bytes / 1e6 for window in windows[1:]]
    spread = max(megabytes) / min(megabytes) - 1
    print(f"Resident MB: {[round(it) for it in megabytes]}; the spread is {spread:.1%}")
    return [f"memory flat within {MAX_MEMORY_SPREAD:.0%}"] if spread > MAX_MEMORY_SPREAD else []


def judge_pings(times: list[float]) -> list[str]:
    p99 = sorted(times)[len(times) * 99 // 100]
    print(f"/ping: {1e3 * p99:.1f} ms at p99, and {1e3 * max(times):.1f} at most")
    missed = [f"/ping under {1e3 * MAX_PING_SECONDS:.0f} ms at p99"] if p99 >= MAX_PING_SECONDS else []
    return missed + ["every /ping answered"] * (max(times) == float("inf"))


async def soak(server: Running, clients: Clients, seconds: float) -> list[str]:
    """Returns the targets that were missed."""
    capacity = await clients.capacity(BATCH, CAPACITY_SECONDS)
    print(f"Its capacity is {capacity:.1f} requests/s", flush=True)
    if not capacity:
        return judge_endings(clients)
    with ProcessPoolExecutor(2) as pool:
        pings = pool.submit(ping_times, server.url, seconds)
        speeds = pool.submit(machine_speeds, seconds)
        flood = asyncio.create_task(clients.flood(OVERLOAD * capacity, EBB_LOAD * capacity, seconds))
        windows = [await watch(server, clients, seconds / WINDOWS) for _ in range(WINDOWS)]
        await flood
    missed = judge_endings(clients) + judge_memory(windows) + judge_pings(pings.result())
    show_throughput(windows, speeds.result())
    return missed


def command(model: Path, residents: list[Path], batch_folder: str) -> Command:
    # An adapter takes half its file's size in memory. There is room for the residents alone, so a guest evicts one.
    adapter_bytes = (residents[0] / "adapter_model.safetensors").stat().st_size // 2
    return tailrace_command(
        f"{BASE}={model}",
        f"{EMBEDDER_NAME}={EMBEDDER}",
        *("--max-batch", str(BATCH), "--max-queue", str(BATCH), "--kv-cache", KV_CACHE),
        *(f"--adapter={folder.name}@{BASE}={folder}" for folder in residents),
        *("--adapter-dir", WORK, "--adapter-memory", str(len(residents) * adapter_bytes)),
        *("--batch-dir", batch_folder),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = 60 * parser.parse_args().minutes
    with hybrid_with_adapters() as (model, adapters), tempfile.TemporaryDirectory() as batch_folder:
        residents, guests = adapters[:RESIDENT_ADAPTERS], adapters[RESIDENT_ADAPTERS:]
        with serving(command(model, residents, batch_folder)) as server:
            missed = asyncio.run(soak(server, Clients(server.url, residents, guests), seconds))
    if missed:
        raise SystemExit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
