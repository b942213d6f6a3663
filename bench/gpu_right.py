"""The stage `right` of `gpu.py`: small random models, each of a shape that reaches one path of the GPU back end.

The reference runs on the CPU, so it is the same on every machine, and shares no library with what it judges.
"""

import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from gpu_judge import SCORED, Judge, load_logits
from gpu_models import FAMILIES, GROUPED, SAMPLED, Recipe, Settings, random_prompts, write_model
from gpu_rows import Failure, Finding, NotRun, Rig, Row, at_least
from gpu_server import Answer, Request, Server, find_tool, serving

Check = Callable[[Server, Judge], Iterator[Finding]]

WEIGHTS = ("exact", "int8", "int4")
ONE_LAYER = GROUPED | {"num_hidden_layers": 1}
NARROW = ONE_LAYER | {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128}

LLAMA = Recipe("llama", FAMILIES["llama"])
# The decode kernel's loop first repeats past a depth of 1,024 in f16 and 2,048 in int4. Real depths exceed 4,096.
DEEP = Recipe("llama", ONE_LAYER | {"intermediate_size": 4224})
# Here the norms, and the products that gate or feed attention, are as deep as a real model's.
WIDE = Recipe("llama", ONE_LAYER | {"hidden_size": 4224, "head_dim": 32, "intermediate_size": 128, "vocab_size": 300})
# cuBLAS takes 8,192 output features at a time. Both the MLP and the output layer have more, and the prompt's tokens
# are drawn from the whole vocabulary, so a chunk at a wrong offset changes their scores.
CHUNKED = Recipe("llama", ONE_LAYER | {"hidden_size": 128, "intermediate_size": 8320, "vocab_size": 8500})
LONG = Recipe("llama", NARROW | {"num_hidden_layers": 2, "vocab_size": 300, "max_position_embeddings": 4096})
# The vocabulary has a real size, and is no multiple of a tile's.
MANY_WORDS = Recipe("llama", NARROW | {"vocab_size": 128_003}, logit_gain=3)
SOME_WORDS = Recipe("llama", NARROW | {"vocab_size": 5003}, logit_gain=3)
# The prompt and the answer cover much of this vocabulary, so a penalty changes which tokens lead.
FEW_WORDS = Recipe("llama", NARROW | {"vocab_size": 100}, logit_gain=3)
# A random model with so few words repeats itself, which lets a lookup guess right.
REPETITIVE = {"vocab_size": 12}

PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5}
# NVIDIA's own kernels are not ours to mend, and would take most of racecheck's time.
LIBRARY_KERNELS = ("nvjet", "xmma", "cutlass", "cublas")
CLEAN_SUMMARIES = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
SANITIZER_SECONDS = 120
OVERLAP_SECONDS = 5


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    check: Check
    weights: str = "exact"
    flags: dict[str, object] = field(default_factory=dict)


def request(judge: Judge, lengths: list[int], answer: int, seed: int = 0) -> Request:
    return {"prompt": random_prompts(lengths, judge.recipe.settings["vocab_size"], seed), "max_tokens": answer}


def scored_request(judge: Judge, lengths: list[int], answer: int, seed: int = 0) -> Request:
    """It samples, since a random model's greedy answer may repeat one token so surely that no error shows."""
    return request(judge, lengths, answer, seed) | SCORED | {"temperature": 2, "seed": seed}


def in_turn(server: Server, judge: Judge, lengths: list[int], answer: int) -> Iterator[Finding]:
    """Each prompt runs alone, so its length is the number of rows in its products."""
    requests = [scored_request(judge, [length], answer, seed) for seed, length in enumerate(lengths)]
    yield from judge.scores([server.complete(it)[0] for it in requests])


def complete_together(server: Server, requests: list[Request], least_batch: float) -> tuple[list[Answer], Finding]:
    """Repeats the requests until they share steps, since a small model may finish one before the next has arrived."""
    deadline = time.monotonic() + OVERLAP_SECONDS
    while True:
        steps_before = server.metric("steps_total")
        answers = server.complete(*requests)
        batch = sum(len(it.tokens) for it in answers) / (server.metric("steps_total") - steps_before)
        if batch >= least_batch or time.monotonic() > deadline:
            return answers, at_least("sequences a step", batch, least_batch)


def together(server: Server, judge: Judge, lengths: list[int], answer: int) -> Iterator[Finding]:
    least_batch = (len(lengths) + 0.5) / 2
    answers, overlap = complete_together(server, [scored_request(judge, lengths, answer)], least_batch)
    yield from judge.scores(answers)
    yield overlap


def arg_max(server: Server, judge: Judge) -> Iterator[Finding]:
    """Without log-probabilities, the logits stay on the GPU."""
    alone = server.complete(request(judge, [9], 6))
    several = server.complete(request(judge, list(range(2, 14)), 8, seed=1))
    yield from judge.greedy(alone + several)


def greedy_penalties(server: Server, judge: Judge) -> Iterator[Finding]:
    yield from judge.greedy(server.complete(request(judge, [10, 25, 40], 32) | PENALTIES))


def sampling(server: Server, judge: Judge, controls: Settings, answer: int = 32) -> Iterator[Finding]:
    requests = [request(judge, [10 + 2 * seed], answer, seed) | controls | {"seed": seed} for seed in range(12)]
    yield from judge.sampled(server.complete(*requests))
    # A GPU gives the same bits only for the same batch, so these run alone.
    short = requests[0] | {"max_tokens": answer // 2}
    first, again, other = (server.complete(short | {"seed": seed})[0].tokens for seed in (1, 1, 2))
    yield Finding("a seed repeats") if first == again else Finding(f"A SEED GAVE {first}, THEN {again}", holds=False)
    if first == other:
        yield Finding(f"TWO SEEDS BOTH GAVE {first}", holds=False)


def mixed(server: Server, judge: Judge, answer: int = 48) -> Iterator[Finding]:
    """Greedy, sampled and scored sequences share steps, and leave them at different times."""
    kinds: list[Settings] = [{}, {"temperature": 1, "top_k": 8}, SCORED, SAMPLED, {}, SCORED]
    requests = [
        request(judge, [length], answer + seed * answer // 8, seed) | kind | {"seed": seed}
        for seed, (length, kind) in enumerate(zip([5, 70, 33, 16, 49, 18], kinds, strict=True))
    ]
    answers, overlap = complete_together(server, requests, least_batch=1.5)
    yield from judge.greedy([it for it in answers if "temperature" not in it.request])
    yield from judge.sampled([it for it in answers if "temperature" in it.request])
    yield from judge.scores([it for it in answers if it.log_probabilities])
    yield overlap


def speculation(server: Server, judge: Judge) -> Iterator[Finding]:
    """Each kind of request checks draft tokens in its own way, so each must accept some."""
    # The model's own text is one that it is likely to go on repeating.
    starts = server.complete(request(judge, [4, 7, 10], 24))
    repetitive: Request = {"prompt": [2 * start.ids for start in starts], "max_tokens": 24}
    sampled = {"temperature": 1, "top_k": 2, "max_tokens": 48}
    seeded = [repetitive | sampled | {"prompt": [it], "seed": seed} for seed, it in enumerate(repetitive["prompt"])]
    kinds = [(judge.greedy, [repetitive]), (judge.scores, [repetitive | SCORED]), (judge.sampled, seeded)]
    for verify, requests in kinds:
        before = server.metric("guessed_tokens_total")
        yield from verify(server.complete(*requests))
        yield at_least("draft tokens accepted", server.metric("guessed_tokens_total") - before, 1)


def path_cases() -> dict[str, Case]:
    cases = {}
    for weights in WEIGHTS:
        # Each has about 50 answer tokens or more, since the ratio of two errors over fewer is too noisy to judge.
        for name, recipe, check in [
            ("deep", DEEP, partial(in_turn, lengths=[16, 11, 16], answer=16)),
            ("wide", WIDE, partial(in_turn, lengths=[9, 70], answer=24)),
            ("prompts-17-64", DEEP, partial(in_turn, lengths=[17, 32, 33, 49, 64], answer=10)),
            ("streams-40", DEEP, partial(together, lengths=10 * [1, 2, 2, 3], answer=12)),
            ("chunks", CHUNKED, partial(in_turn, lengths=[100], answer=48)),
        ]:
            cases[f"{weights}-{name}"] = Case(recipe, check, weights)
    lookup: dict[str, object] = {"speculate": "lookup"}
    every_filter = {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    return cases | {
        "together": Case(LLAMA, partial(together, lengths=[1, 15, 16, 17, 63, 64, 130], answer=20)),
        # The prompt takes two steps, and decoding splits its attention into many spans.
        "long-context": Case(LONG, partial(in_turn, lengths=[2100], answer=16)),
        "arg-max": Case(MANY_WORDS, arg_max),
        "arg-max-penalties": Case(FEW_WORDS, greedy_penalties),
        "sampling-temperature": Case(SOME_WORDS, partial(sampling, controls={"temperature": 1.5})),
        "sampling-top-k": Case(SOME_WORDS, partial(sampling, controls={"temperature": 1.5, "top_k": 5})),
        "sampling-top-p": Case(MANY_WORDS, partial(sampling, controls=SAMPLED, answer=8)),
        "sampling-min-p": Case(SOME_WORDS, partial(sampling, controls={"temperature": 0.8, "min_p": 0.1})),
        "sampling-penalties": Case(FEW_WORDS, partial(sampling, controls=every_filter | PENALTIES)),
        "mixed": Case(LLAMA, mixed),
        "speculation": Case(Recipe("llama", FAMILIES["llama"] | REPETITIVE), speculation, flags=lookup),
        # A rejected draft token must leave no trace in a recurrent state.
        "speculation-recurrent": Case(Recipe("lfm2", FAMILIES["lfm2"] | REPETITIVE), speculation, flags=lookup),
    }


def family_cases(gpus: int) -> dict[str, Case]:
    # The longer prompt passes every window.
    check = partial(together, lengths=[150, 23], answer=24)
    whole = {family: Case(Recipe(family, settings), check) for family, settings in FAMILIES.items()}
    whole |= {f"llama-{weights}": Case(LLAMA, check, weights) for weights in ("int8", "int4")}
    split = {}
    for name, case in whole.items():
        shard_counts = {min(2, gpus), gpus if name.startswith("llama") else 1}
        for shards in sorted(shard_counts - {1}):
            split[f"{name}-on-{shards}"] = replace(case, flags={"tensor-parallel": shards})
    return whole | split


def run_case(rig: Rig, case: Case, tool: Sequence[object] = ()) -> Iterator[Finding]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=rig.scratch)))
        write_model(case.recipe, folder)
        flags: dict[str, object] = {"weights": case.weights}
        server = stack.enter_context(serving(rig, folder, flags | case.flags, tool))
        is_exact = case.weights == "exact"
        cpu = None if is_exact else stack.enter_context(serving(rig, folder, flags | {"device": "cpu"}))
        in_f32 = load_logits(folder, torch.float32)
        in_bf16 = load_logits(folder, torch.bfloat16)
        yield from case.check(server, Judge(case.recipe, in_f32, in_bf16, case.weights, cpu))


def sanitized(rig: Rig, tool: str) -> Iterator[Finding]:
    """The server's own start-up check launches the kernels that these requests do not, so the tool sees those too."""
    if rig.device != "cuda":
        raise NotRun("compute-sanitizer needs --device cuda")
    report = rig.scratch / f"{tool}.log"
    command: list[object] = [find_tool("compute-sanitizer"), "--tool", tool, "--log-file", report]
    command += ["--error-exitcode", 1, "--print-limit", 10]
    # The server checks each call itself, and some are meant to fail.
    command += ["--report-api-errors", "no"]
    if tool == "racecheck":
        for name in LIBRARY_KERNELS:
            command += ["--kernel-name-exclude", f"kns={name}"]

    def check(server: Server, judge: Judge) -> Iterator[Finding]:
        try:
            yield from mixed(server, judge, answer=8)
        except Failure as failure:
            # A bad access fails the request, and the tool must still finish its report of it.
            yield Finding(str(failure), holds=False)
        status = server.stop_under_tool()
        summary = re.search(r"\w+ SUMMARY: .*", report.read_text(errors="replace"))
        text = summary[0] if summary else "NO SUMMARY"
        yield Finding(f"{text}, with the status {status}", status == 0 and text.startswith(CLEAN_SUMMARIES[tool]))

    rig.logs.add(report)
    yield from run_case(rig, Case(LLAMA, check, flags={"step-timeout": SANITIZER_SECONDS}), command)


def rows(rig: Rig) -> Iterator[Row]:
    # The sanitizers come before the families, whose number would leave them outside the budget on several GPUs.
    for name, case in path_cases().items():
        yield Row(name, partial(run_case, rig, case))
    for tool in CLEAN_SUMMARIES:
        yield Row(tool, partial(sanitized, rig, tool), SANITIZER_SECONDS)
    for name, case in family_cases(rig.gpus).items():
        yield Row(name, partial(run_case, rig, case))
