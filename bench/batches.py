"""Times live streams with and without a batch beside them, and `tailrace batch` against the server's best throughput.

It fails if a target is missed.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from openai import OpenAI
from servers import TAILRACE, THREADS, WORK, checkpoint, serving, tailrace_command
from workloads import Workload, complete, measure, random_prompt, stream

MAX_SLOWDOWN, LEAST_SHARE = 0.10, 0.95
PROMPT_TOKENS, NEW_TOKENS = 128, 64
CLIENTS = [16, 64, 128]
LIVE_PROMPT_TOKENS, LIVE_NEW_TOKENS = 32, 192
# So many lines keep a batch busy for longer than the live streams last.
LINES_BESIDE_STREAMS = 2000
TURN_SECONDS = 1.0


class Contender(NamedTuple):
    """A paused process, and the work that it has been given."""

    pid: int
    work: Future[Any]


def lines(count: int, ids: random.Random) -> str:
    def line(index: int) -> str:
        body = {"prompt": random_prompt(ids, PROMPT_TOKENS), "max_tokens": NEW_TOKENS}
        body |= {"temperature": 0, "ignore_eos": True}
        return json.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body})

    return "\n".join(map(line, range(count)))


@contextmanager
def running_batch(url: str, ids: random.Random) -> Iterator[None]:
    """Yields once a batch has filled the engine and answered its first lines."""
    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    file = client.files.create(file=lines(LINES_BESIDE_STREAMS, ids).encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    while not (counts := client.batches.retrieve(batch.id).request_counts) or not counts.completed:
        time.sleep(0.2)
    yield
    if client.batches.cancel(batch.id).status != "cancelling":
        raise SystemExit("the batch ended before the live streams did")
    while client.batches.retrieve(batch.id).status != "cancelled":
        time.sleep(0.2)


def live_seconds(url: str, clients: int) -> tuple[float, float]:
    """The mean times to a first token and to a whole answer, with each client asking three times in a row."""
    # What speculation gains depends on the prompt, so the prompts are always the same. The salt keeps them uncached.
    ids = random.Random(clients)
    prompts = [random_prompt(ids, LIVE_PROMPT_TOKENS) for _ in range(3 * clients)]
    fields = {"max_tokens": LIVE_NEW_TOKENS, "ignore_eos": True, "cache_salt": str(time.time_ns())}
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda prompt: stream(url, fields | {"prompt": prompt}), prompts))
    return statistics.mean(it.first for it in answers), statistics.mean(it.last for it in answers)


def slowdowns(url: str, clients: list[int], rounds: int, ids: random.Random) -> Iterator[tuple[int, float]]:
    alone, beside = [], []
    for _ in range(rounds):
        alone.append([live_seconds(url, count) for count in clients])
        with running_batch(url, ids):
            beside.append([live_seconds(url, count) for count in clients])
    for index, count in enumerate(clients):
        (first, whole), (later_first, later_whole) = (
            map(statistics.median, zip(*(times[index] for times in side), strict=True)) for side in (alone, beside)
        )
        print(
            f"  {count} live: {whole:.2f} s an answer alone, {later_whole:.2f} s beside a batch "
            f"({later_whole / whole - 1:+.1%}); first token {first * 1e3:.0f} ms, then {later_first * 1e3:.0f}"
        )
        yield count, later_whole / whole - 1


@contextmanager
def server_at_work(model: Path, flags: list[str], clients: int, count: int) -> Iterator[Contender]:
    with ThreadPoolExecutor(1) as pool, serving(tailrace_command(model, *flags)) as server:
        os.kill(server.pid, signal.SIGSTOP)
        work = Workload(clients, count, PROMPT_TOKENS, NEW_TOKENS)
        yield Contender(server.pid, pool.submit(measure, server.url, work, random.Random(0)))


@contextmanager
def command_at_work(model: Path, flags: list[str], count: int) -> Iterator[Contender]:
    with ThreadPoolExecutor(1) as pool, tempfile.TemporaryDirectory(dir=WORK) as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text(lines(count, random.Random(0)))
        command = [TAILRACE, "batch", model, source, "-o", output, "--threads", THREADS, "--json", *flags]
        with subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            assert process.stdout and process.stderr
            # Like a server, it is timed once its model is loaded, until it has reported its last answer.
            next(line for line in process.stderr if line.startswith(b"Loaded"))
            process.send_signal(signal.SIGSTOP)
            try:
                yield Contender(process.pid, pool.submit(check_report, process.stdout, count))
            finally:
                process.kill()


def check_report(report: IO[bytes], count: int) -> None:
    if json.loads(report.readline())["completion_tokens"] != count * NEW_TOKENS:
        raise SystemExit("tailrace batch has not answered every line in full")


def seconds_in_turns(contenders: dict[str, Contender]) -> dict[str, float]:
    """Each has the cores for a moment in turn, so that the drift of a shared machine's speed is the same for all."""
    seconds = dict.fromkeys(contenders, 0.0)
    while unfinished := [name for name, contender in contenders.items() if not contender.work.done()]:
        for name in unfinished:
            pid, work = contenders[name]
            began = time.perf_counter()
            os.kill(pid, signal.SIGCONT)
            wait([work], timeout=TURN_SECONDS)
            os.kill(pid, signal.SIGSTOP)
            seconds[name] += time.perf_counter() - began
    for contender in contenders.values():
        contender.work.result()
    return seconds


def share_of_best(model: Path, flags: list[str], count: int) -> float:
    """The command's rate, over a server's at its best number of clients. All get the same prompts."""
    with ExitStack() as stack:
        at_work = {f"serve, {clients} clients": server_at_work(model, flags, clients, count) for clients in CLIENTS}
        at_work["batch"] = command_at_work(model, flags, count)
        seconds = seconds_in_turns({name: stack.enter_context(it) for name, it in at_work.items()})
    for name, taken in seconds.items():
        print(f"  {name}: {count * NEW_TOKENS / taken:.0f} tokens/s")
    command_seconds = seconds.pop("batch")
    share = min(seconds.values()) / command_seconds
    print(f"  batch has {share:.0%} of the best")
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="360M")
    parser.add_argument("--weights", nargs="+", default=["exact", "int8"])
    parser.add_argument("--live", type=int, nargs="+", default=[1, 4], help="numbers of live streams")
    parser.add_argument("--lines", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7, help="of the live streams")
    args = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    model, ids, missed = checkpoint(args.model), random.Random(0), []
    for weights in args.weights:
        print(weights)
        flags = ["--weights", weights]
        with (
            tempfile.TemporaryDirectory(dir=WORK) as folder,
            serving(tailrace_command(model, *flags, "--batch-dir", folder)) as server,
        ):
            complete(server.url, random_prompt(ids, 16), 8)
            for count, slowdown in slowdowns(server.url, args.live, args.rounds, ids):
                missed += [f"{count} live at {weights}"] * (slowdown > MAX_SLOWDOWN)
        share = share_of_best(model, flags, args.lines)
        missed += [f"throughput at {weights}"] * (share < LEAST_SHARE)
    if missed:
        raise SystemExit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
