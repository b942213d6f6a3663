"""The stage `profiled` of `gpu.py`: where a step's time goes, by kernel, as Nsight Compute's `ncu` measures it.

The server has no way to tell ncu when to begin. So one kind of step repeats until ncu has skipped the launches of the
start, has profiled a window of those that follow, and has ended the server.
"""

import csv
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from pathlib import Path

from gpu_fast import TORCH_DEVICE, return_memory
from gpu_models import SAMPLED, SHAPES, STREAMS, Shape, random_prompts, write_model
from gpu_rows import Failure, Finding, NotRun, Rig, Row, Table
from gpu_server import Request, find_tool, serving

# ncu takes a long time over each launch, and all layers are alike, so a model keeps only so many.
LAYERS = 4
# This must exceed the launches of the server's start-up check.
SKIPPED_LAUNCHES = 10_000
PROFILED_LAUNCHES = 400
# An answer must outlast the skipped launches, so that the window has no prefill.
ANSWER_TOKENS = 1000
# This share of the window must repeat from step to step, or else it holds something other than the steps.
LEAST_REPETITION = 0.9
ROW_SECONDS = 120
DURATION = "gpu__time_duration.sum"
DRAM_SHARE = "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed"


@dataclass(frozen=True)
class Launch:
    kernel: str
    microseconds: float
    dram_percent: float


def parse_launches(report: str) -> list[Launch]:
    """Reads ncu's raw page: its messages, a line of names, a line of units, and then a line for each launch."""
    lines = dropwhile(lambda line: not line.startswith('"ID"'), report.splitlines())
    records = csv.DictReader(line for line in lines if line.startswith('"'))

    def number(text: str) -> float:
        return float(text.replace(",", ""))

    return [
        Launch(record["Kernel Name"], number(record[DURATION]) / 1000, number(record[DRAM_SHARE]))
        for record in records
        if record["ID"]
    ]


def launches_per_step(launches: list[Launch]) -> int:
    """Finds the shortest shift at which the kernels best match themselves."""

    def repetition(shift: int) -> float:
        pairs = list(zip(launches, launches[shift:], strict=False))
        return sum(first.kernel == second.kernel for first, second in pairs) / len(pairs)

    shift = max(range(1, len(launches) // 2 + 1), key=repetition)
    if repetition(shift) < LEAST_REPETITION:
        raise Failure(f"no step repeats in the {len(launches)} launches that follow the first {SKIPPED_LAUNCHES:,}")
    return shift


def microseconds(launches: list[Launch]) -> float:
    return sum(launch.microseconds for launch in launches)


def dram_percent(launches: list[Launch]) -> float:
    return sum(launch.dram_percent * launch.microseconds for launch in launches) / microseconds(launches)


def summarise(window: list[Launch]) -> Iterator[Finding | Table]:
    step_launches = launches_per_step(window)
    steps = len(window) // step_launches
    launches = window[: steps * step_launches]
    yield Finding(f"{step_launches} launches")
    yield Finding(f"{microseconds(launches) / steps:,.0f} us in kernels")
    yield Finding(f"DRAM at {dram_percent(launches):.0f}% of its peak")
    by_kernel: dict[str, list[Launch]] = {}
    for launch in launches:
        by_kernel.setdefault(launch.kernel, []).append(launch)
    lines = ["| Kernel | Launches a step | us a step | Of the time | DRAM, of its peak |", "|---|--:|--:|--:|--:|"]
    for own in sorted(by_kernel.values(), key=microseconds, reverse=True):
        cells = [
            own[0].kernel,
            f"{len(own) / steps:.3g}",
            f"{microseconds(own) / steps:,.1f}",
            f"{microseconds(own) / microseconds(launches):.1%}",
            f"{dram_percent(own):.0f}%",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    yield Table("\n".join(lines))


def ncu_command(report: Path) -> list[object]:
    command: list[object] = [find_tool("ncu"), "--metrics", f"{DURATION},{DRAM_SHARE}"]
    command += ["--launch-skip", SKIPPED_LAUNCHES, "--launch-count", PROFILED_LAUNCHES, "--kill", "yes"]
    # The clocks and the caches stay as they are in service. ncu would otherwise lock the first and flush the second.
    command += ["--clock-control", "none", "--cache-control", "none"]
    command += ["--csv", "--page", "raw", "--print-units", "base", "--print-kernel-base", "function"]
    return [*command, "--log-file", report]


def checkpoint(rig: Rig, name: str, shape: Shape) -> Path:
    folder = rig.scratch / f"profiled-{name}"
    # The tokenizer is the last file to be written.
    if not (folder / "tokenizer.json").exists():
        rig.shared.callback(shutil.rmtree, folder, ignore_errors=True)
        write_model(shape.recipe(), folder, TORCH_DEVICE)
        return_memory()
    return folder


def profile(rig: Rig, name: str, weights: str, request: Request) -> Iterator[Finding | Table]:
    if rig.device != "cuda":
        raise NotRun("ncu needs --device cuda")
    report = rig.scratch / "ncu.log"
    report.write_text("")
    command = ncu_command(report)
    rig.logs.add(report)
    shape = replace(SHAPES[name], layers=min(LAYERS, SHAPES[name].layers))
    flags: dict[str, object] = {"weights": weights, "kv-cache": shape.kv_cache(ANSWER_TOKENS)}
    with serving(rig, checkpoint(rig, name, shape), flags, command) as server:
        # ncu ends the server in the middle of a request. Any other failure leaves the window short.
        with suppress(Failure):
            while True:
                server.complete(request)
        server.wait_for_exit()
    launches = parse_launches(report.read_text(errors="replace"))
    if len(launches) < PROFILED_LAUNCHES:
        raise Failure(f"ncu profiled {len(launches)} launches of {PROFILED_LAUNCHES}")
    yield Finding(f"a step with {shape.layers} of the {SHAPES[name].layers} layers")
    yield from summarise(launches)


def workloads(shape: Shape) -> dict[str, Request]:
    short_prompts = random_prompts(STREAMS * [shape.short_prompt], shape.vocabulary)
    return {
        "one-stream": {"prompt": short_prompts[:1], "max_tokens": ANSWER_TOKENS},
        "prompt": {"prompt": random_prompts([shape.long_prompt], shape.vocabulary), "max_tokens": 1},
        f"sampled-{STREAMS}": {"prompt": short_prompts, "max_tokens": ANSWER_TOKENS} | SAMPLED,
    }


def rows(rig: Rig) -> Iterator[Row]:
    """As for the targets, the first shape decodes one stream and reads the prompt, and the last samples."""
    for weights in rig.weights:
        for name, workload in [
            (rig.shapes[0], "one-stream"),
            (rig.shapes[0], "prompt"),
            (rig.shapes[-1], f"sampled-{STREAMS}"),
        ]:
            request = workloads(SHAPES[name])[workload]
            yield Row(f"ncu-{name}-{weights}-{workload}", partial(profile, rig, name, weights, request), ROW_SECONDS)
