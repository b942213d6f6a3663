"""Judges Tailrace's answers for `gpu.py`, against transformers in f32 on the same weights.

How wrong an answer may be is measured too, by a peer: transformers in bf16 for exact weights, and Tailrace's CPU for
integer ones.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from gpu_models import Recipe, random_prompts
from gpu_rows import Finding, at_least, at_most
from gpu_server import Answer, Request, Server
from transformers import AutoModelForCausalLM

# Takes a text's ids, and returns `[position, vocabulary]` in f32.
Logits = Callable[[list[int]], Any]

# A request with these returns the log-probabilities of its prompt and its answer.
SCORED = {"echo": True, "logprobs": 0}
# The mean error of integer weights may be this many times the CPU's.
INTEGER_ALLOWANCE = 1.15
# The worst token's error may be this many times the peer's worst. A mean would hide one wrong row among hundreds.
WORST_ALLOWANCE = 2
# The GPU's int4 may differ from the CPU's by this share of the CPU's error. Both have the same codes, whose error is
# so large that it would hide a fault.
INT4_DISTANCE = 0.25
# Rounding can move the token at which top-p cuts, by up to this much probability.
TOP_P_SLACK = 0.01
# A fair sampler strays by so many standard deviations once in 150,000 checks.
MOST_DEVIATIONS = 4.5
PROBE_TOKENS = 64


def logits_of(model: Any, ids: list[int]) -> Any:
    return model(torch.tensor([ids], device=model.device), use_cache=False).logits[0].float()


def widened_logits_of(llama: Any, ids: list[int]) -> Any:
    """Computes in f32 with a model in bf16. One layer is widened at a time, since all would not fit on the GPU."""

    def widen(module: Any, *_: object) -> None:
        module.float()

    def narrow(module: Any, *_: object) -> None:
        module.bfloat16()

    with ExitStack() as hooks:
        for part in [llama.model.embed_tokens, *llama.model.layers, llama.model.norm, llama.lm_head]:
            hooks.enter_context(part.register_forward_pre_hook(widen))
            hooks.enter_context(part.register_forward_hook(narrow, always_call=True))
        return logits_of(llama, ids)


def load_logits(folder: Path, dtype: Any) -> Logits:
    # Only the eager attention caps Gemma's scores.
    return partial(logits_of, AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager"))


def log_probabilities(logits: Logits, ids: list[int]) -> Any:
    """Returns one for each token but the first."""
    scores = logits(ids)[:-1].log_softmax(-1)
    return scores[range(len(scores)), ids[1:]].cpu()


def penalised(logits: Any, answer: Answer) -> Any:
    """Applies the request's penalties to `[answer token, vocabulary]`."""
    repetition = answer.request.get("repetition_penalty", 1)
    presence = answer.request.get("presence_penalty", 0)
    frequency = answer.request.get("frequency_penalty", 0)
    logits = logits.clone()
    counts = torch.zeros_like(logits[0])
    is_seen = torch.zeros_like(counts, dtype=torch.bool)
    is_seen[answer.prompt] = True
    for row, token in zip(logits, answer.tokens, strict=True):
        row[is_seen] = torch.where(row > 0, row / repetition, row * repetition)[is_seen]
        row -= frequency * counts + presence * (counts > 0)
        counts[token] += 1
        is_seen[token] = True
    return logits


def kept_probabilities(descending: Any, request: Request, top_p_slack: float = 0) -> Any:
    """Applies the temperature and the filters, in transformers' order, to logits that are sorted in each row."""
    shares = (descending / request["temperature"]).softmax(-1)
    if "top_k" in request:
        shares[:, request["top_k"] :] = 0
        shares /= shares.sum(-1, keepdim=True)
    if "top_p" in request:
        shares[shares.cumsum(-1) - shares >= request["top_p"] + top_p_slack] = 0
    if "min_p" in request:
        shares[shares < request["min_p"] * shares[:, :1]] = 0
    return shares / shares.sum(-1, keepdim=True)


@dataclass
class Judge:
    recipe: Recipe
    in_f32: Logits
    in_bf16: Logits
    weights: str
    # For integer weights, a server that has them on the CPU.
    cpu: Server | None

    def peer_log_probabilities(self, ids: list[int]) -> Any:
        if self.cpu is None:
            return log_probabilities(self.in_bf16, ids)
        [scored] = self.cpu.complete({"prompt": [ids], "max_tokens": 0} | SCORED)
        return torch.tensor(scored.log_probabilities)

    @cached_property
    def margin(self) -> float:
        """How far below the reference's choice a token's logit may be, for the two to count as a near tie."""
        [probe] = random_prompts([PROBE_TOKENS], self.recipe.settings["vocab_size"])
        error = float((self.peer_log_probabilities(probe) - log_probabilities(self.in_f32, probe)).abs().mean())
        # Exact weights err several times less than their peer, and integer ones as much.
        return error * (2 if self.cpu is None else 8)

    def typical(self, errors: Any) -> float:
        """A mixture's mean omits the worst tenth, since a near tie between experts may fall either way."""
        omitted = math.ceil(len(errors) / 10) if self.recipe.is_mixture else 0
        return float(errors.abs().sort().values[: len(errors) - omitted].mean())

    def compare(self, name: str, ours: Any, peers: Any, truths: Any) -> Iterator[Finding]:
        errors = ours - truths
        peer_errors = peers - truths
        allowance = 1 if self.cpu is None else INTEGER_ALLOWANCE
        yield at_most(f"{name} error", self.typical(errors), allowance * self.typical(peer_errors))
        if not self.recipe.is_mixture:
            yield at_most("worst", float(errors.abs().max()), WORST_ALLOWANCE * float(peer_errors.abs().max()))
        if self.weights == "int4":
            yield at_most("from the CPU", self.typical(ours - peers), INT4_DISTANCE * self.typical(peer_errors))

    def scores(self, answers: list[Answer]) -> Iterator[Finding]:
        """Judges the log-probabilities of prompts and of answers apart, since different kernels compute them."""
        prompt_parts, answer_parts = [], []
        for answer in answers:
            ours = torch.tensor(answer.log_probabilities)
            peers = self.peer_log_probabilities(answer.ids)
            columns = torch.stack([ours, peers, log_probabilities(self.in_f32, answer.ids)])
            prompt_parts.append(columns[:, : len(answer.prompt) - 1])
            answer_parts.append(columns[:, len(answer.prompt) - 1 :])
        yield from self.compare("prompt", *torch.cat(prompt_parts, dim=1))
        yield from self.compare("answer", *torch.cat(answer_parts, dim=1))

    def choices(self, answer: Answer) -> tuple[Any, Any]:
        """Returns the logits that each token of the answer was chosen from, and a column of the chosen ones."""
        logits = penalised(self.in_f32(answer.ids)[len(answer.prompt) - 1 : -1], answer)
        return logits, logits[range(len(logits)), answer.tokens][:, None]

    def greedy(self, answers: list[Answer]) -> Iterator[Finding]:
        gaps = [logits.amax(-1, keepdim=True) - chosen for logits, chosen in map(self.choices, answers)]
        yield at_most("below the best logit by", float(torch.cat(gaps).max()), self.margin)

    def sampled(self, answers: list[Answer]) -> Iterator[Finding]:
        """The answers need seeds of their own, since the test of fairness takes the draws to be independent."""
        gaps, are_not_best, quantiles = [], [], []
        for answer in answers:
            logits, chosen = self.choices(answer)
            descending = logits.sort(descending=True).values
            num_allowed = (kept_probabilities(descending, answer.request, TOP_P_SLACK) > 0).sum(-1, keepdim=True)
            gaps.append(descending.gather(1, num_allowed - 1) - chosen)
            are_not_best.append(chosen < descending[:, :1])
            shares = kept_probabilities(descending, answer.request)
            quantiles.append((shares * (descending > chosen) + shares * (descending == chosen) / 2).sum(-1))
        yield at_most("below the allowed logits by", float(torch.cat(gaps).max().clamp(min=0)), self.margin)
        yield at_least("share not the arg-max", float(torch.cat(are_not_best).float().mean()), 0.1)
        # Integer weights have a distribution of their own.
        if self.cpu is None:
            # A fair draw's quantile has a mean of 1/2, and a variance of at most 1/12. A wrong temperature, or a filter
            # that keeps too few, moves the mean.
            draws = torch.cat(quantiles)
            deviations = abs(float(draws.mean()) - 0.5) * math.sqrt(12 * len(draws))
            yield at_most("deviations from fair", deviations, MOST_DEVIATIONS)
