"""The stage `fast` of `gpu.py`: times models of real shapes, and judges the very answers that it times."""

import gc
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from gpu_judge import SCORED, Judge, logits_of, widened_logits_of
from gpu_models import SAMPLED, SHAPES, STREAMS, Settings, Shape, random_prompts, write_model
from gpu_rows import Failure, Finding, OutOfTime, Rig, Row
from gpu_server import Answer, Server, serving

# Takes prompts, and the length of their answers.
Generate = Callable[[list[list[int]], int], object]
Measure = Callable[[str, Server, Judge], Iterator[Finding]]

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 3
LOAD_SECONDS = 180
# The first row of a shape also writes its checkpoint, and the first of a kind of weights loads it.
ROW_SECONDS = 240
# Every ninth of the 64 streams is judged, which includes the first and the last. All would take too long in f32.
JUDGED = slice(None, None, 9)
# The least shares that exact weights should reach on an H100, by shape. `tiny` has all, so that emulation tries them.
TARGETS = {
    "13B": {"one stream": 0.8, "prompt": 0.6},
    "8B": {"sampled to greedy": 0.9, "sampled": 0.6},
    "tiny": {"one stream": 0.8, "prompt": 0.6, "sampled to greedy": 0.9, "sampled": 0.6},
}


def least_seconds(work: Callable[[], object], rounds: int) -> float:
    """The first of several rounds warms up, and so is rarely the least."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        if TORCH_DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def bandwidth() -> float:
    """The bytes that PyTorch reads in a second."""
    data = torch.ones(1 << 30 if TORCH_DEVICE == "cuda" else 1 << 22, device=TORCH_DEVICE)
    return float(data.nbytes / least_seconds(data.sum, 10))


@cache
def matrix_rate() -> float:
    """The operations of f16 products that PyTorch does in a second."""
    side = 8192 if TORCH_DEVICE == "cuda" else 128
    matrix = torch.randn(side, side, device=TORCH_DEVICE).half()
    return 20 * 2 * side**3 / least_seconds(lambda: [matrix @ matrix.T for _ in range(20)], 5)


def decode_rate(shape: Shape, generate: Generate, streams: int, rounds: int = ROUNDS) -> float:
    """Tokens a second, without the time of the prompts. The whole answers are the last that it generates."""
    prompts = random_prompts(streams * [shape.short_prompt], shape.vocabulary)
    first_token = least_seconds(lambda: generate(prompts, 1), ROUNDS)
    all_tokens = least_seconds(lambda: generate(prompts, 1 + shape.answer), rounds)
    if all_tokens <= first_token:
        raise Failure(f"the timing is too noisy: one token took {first_token:.4f} s, and all {all_tokens:.4f} s")
    return streams * shape.answer / (all_tokens - first_token)


def prompt_rate(shape: Shape, generate: Generate) -> float:
    prompts = random_prompts([shape.long_prompt], shape.vocabulary)
    return shape.long_prompt / least_seconds(lambda: generate(prompts, 1), ROUNDS)


def decode_ceiling(shape: Shape, streams: int) -> float:
    """The tokens a second at which reading 16-bit weights and the KV cache would take all of the bandwidth."""
    weight_bytes = 2 * (shape.layer_weights + shape.width * shape.vocabulary)
    kv_bytes = streams * (shape.short_prompt + shape.answer / 2) * shape.kv_bytes
    return streams * bandwidth() / (weight_bytes + kv_bytes)


def prompt_ceiling(shape: Shape) -> float:
    """The tokens a second at the matrix rate. Only the last token goes through the output layer."""
    # A token's scores and values each take a product with half of the prompt, on average.
    attention = shape.layers * shape.width * shape.long_prompt
    return matrix_rate() / (2 * (shape.layer_weights + attention))


def share(name: str, judge: Judge, target_name: str, found: float, whole: str) -> Iterator[Finding]:
    """A miss is marked, and does not fail the row. The ceilings are those of exact weights, so others have no share."""
    if judge.weights != "exact":
        return
    text = f"{found:.0%} of {whole}"
    if target := TARGETS.get(name, {}).get(target_name):
        text += f" (an H100's target is {target:.0%}{'' if found >= target else ': MISSED'})"
    yield Finding(text)


class Recorder:
    """Generates with Tailrace, and keeps the last answers to be judged."""

    def __init__(self, server: Server, controls: Settings) -> None:
        self.server = server
        self.controls = controls
        self.answers: list[Answer] = []

    def __call__(self, prompts: list[list[int]], answer: int) -> None:
        self.answers = self.server.complete({"prompt": prompts, "max_tokens": answer} | self.controls)


def scores(name: str, server: Server, judge: Judge) -> Iterator[Finding]:
    shape = SHAPES[name]
    prompts = random_prompts([150], shape.vocabulary)
    yield from judge.scores(
        server.complete({"prompt": prompts, "max_tokens": 64, "temperature": 2, "seed": 0} | SCORED)
    )


def one_stream(name: str, server: Server, judge: Judge) -> Iterator[Finding]:
    greedy = Recorder(server, {})
    rate = decode_rate(SHAPES[name], greedy, 1)
    yield Finding(f"{rate:,.1f} tokens/s")
    yield from share(name, judge, "one stream", rate / decode_ceiling(SHAPES[name], 1), "the bandwidth")
    yield from judge.greedy(greedy.answers)


def prompt(name: str, server: Server, judge: Judge) -> Iterator[Finding]:
    shape = SHAPES[name]
    greedy = Recorder(server, {})
    rate = prompt_rate(shape, greedy)
    yield Finding(f"{rate:,.0f} tokens/s")
    yield from share(name, judge, "prompt", rate / prompt_ceiling(shape), "the matrix rate")
    # One token says little of the prompt's keys and values, so a longer answer is judged too.
    [timed] = greedy.answers
    yield from judge.greedy([timed, *server.complete(timed.request | {"max_tokens": 16})])


def greedy_streams(name: str, server: Server, judge: Judge) -> Iterator[Finding]:
    greedy = Recorder(server, {})
    rate = decode_rate(SHAPES[name], greedy, STREAMS)
    yield Finding(f"{rate:,.0f} tokens/s")
    yield from share(name, judge, "greedy", rate / decode_ceiling(SHAPES[name], STREAMS), "the bandwidth")
    yield from judge.greedy(greedy.answers[JUDGED])


def sampled_streams(name: str, server: Server, judge: Judge) -> Iterator[Finding]:
    shape = SHAPES[name]
    sampled = Recorder(server, SAMPLED)
    rate = decode_rate(shape, sampled, STREAMS)
    yield Finding(f"{rate:,.0f} tokens/s")
    yield from share(name, judge, "sampled", rate / decode_ceiling(shape, STREAMS), "the bandwidth")
    # The greedy rate is taken again, so that both have the same clocks and this row can run alone.
    greedy_rate = decode_rate(shape, Recorder(server, {}), STREAMS)
    yield from share(name, judge, "sampled to greedy", rate / greedy_rate, "the greedy rate")
    yield from judge.sampled(sampled.answers[JUDGED])


MEASURES: dict[str, Measure] = {
    "one-stream": one_stream,
    "prompt": prompt,
    f"greedy-{STREAMS}": greedy_streams,
    f"sampled-{STREAMS}": sampled_streams,
    "scores": scores,
}


def return_memory() -> None:
    """PyTorch keeps what it has freed, and Tailrace needs it."""
    gc.collect()
    torch.cuda.empty_cache()


class Race:
    """Keeps one shape's checkpoint and one server from row to row, since each takes long to make."""

    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.folder = rig.scratch / "race"
        self.shape_name: str | None = None
        self.model: Any = None
        self.servers = ExitStack()
        self.running: tuple[Server, Judge] | None = None

    def stop_servers(self) -> None:
        self.running = None
        self.servers.close()

    def release(self) -> None:
        self.stop_servers()
        self.shape_name = None
        self.model = None
        shutil.rmtree(self.folder, ignore_errors=True)
        return_memory()

    def prepare(self, name: str) -> None:
        if self.shape_name == name:
            return
        self.release()
        self.rig.shared.callback(self.release)
        # The ceilings are measured while the GPU has room for them.
        bandwidth()
        matrix_rate()
        self.model = write_model(SHAPES[name].recipe(), self.folder, TORCH_DEVICE)
        self.shape_name = name

    def start_servers(self, shape: Shape, weights: str) -> tuple[Server, Judge]:
        self.stop_servers()
        return_memory()

        def start(**flags: object) -> Server:
            flags |= {"weights": weights, "kv-cache": shape.kv_cache(shape.answer)}
            return self.servers.enter_context(serving(self.rig, self.folder, flags, start_seconds=LOAD_SECONDS))

        server = start()
        cpu = None if weights == "exact" else start(device="cpu")
        in_f32 = partial(widened_logits_of, self.model)
        return server, Judge(shape.recipe(), in_f32, partial(logits_of, self.model), weights, cpu)

    def tailrace(self, name: str, weights: str, measure: Measure) -> Iterator[Finding]:
        self.prepare(name)
        try:
            if self.running is None or self.running[1].weights != weights:
                self.running = self.start_servers(SHAPES[name], weights)
            yield from measure(name, *self.running)
        except (Failure, OutOfTime):
            # The server may be stuck or gone, so the next row gets a new one.
            self.stop_servers()
            raise

    def transformers(self, name: str) -> Iterator[Finding]:
        self.prepare(name)
        shape = SHAPES[name]

        def generate(prompts: list[list[int]], answer: int) -> None:
            ids = torch.tensor(prompts, device=TORCH_DEVICE)
            options = {"do_sample": False, "min_new_tokens": answer, "max_new_tokens": answer}
            self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)

        # One round of whole answers must do, for the budget's sake, so decoding is warmed up apart.
        generate([[3]], 4)
        yield Finding(f"one stream {decode_rate(shape, generate, 1, rounds=1):,.1f} tokens/s")
        yield Finding(f"prompt {prompt_rate(shape, generate):,.0f}")
        yield Finding(f"{STREAMS} greedy streams {decode_rate(shape, generate, STREAMS, rounds=1):,.0f}")


def ceilings() -> Iterator[Finding]:
    device = torch.cuda.get_device_name() if TORCH_DEVICE == "cuda" else "the CPU"
    yield Finding(f"PyTorch on {device} reads {bandwidth() / 1e9:,.0f} GB/s")
    yield Finding(f"it multiplies at {matrix_rate() / 1e12:,.1f} TFLOPS")


def rows(rig: Rig) -> Iterator[Row]:
    race = Race(rig)
    yield Row("ceilings", ceilings)
    for name in rig.shapes:
        yield Row(f"{name}-transformers", partial(race.transformers, name), ROW_SECONDS)
        for weights in rig.weights:
            for measure_name, measure in MEASURES.items():
                yield Row(
                    f"{name}-{weights}-{measure_name}", partial(race.tailrace, name, weights, measure), ROW_SECONDS
                )
