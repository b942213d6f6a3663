"""Compares real models that are too large for the tests with transformers in f32, and fails beyond 0.003.

The figure is the mean absolute difference of each token's log-probability, over the start of the tests' texts.
transformers needs four bytes of memory for each parameter.
"""

import argparse
import json
import urllib.request

import torch
from servers import ROOT, WORK, serving, tailrace_command
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct", "allenai/OLMo-2-0425-1B-Instruct"]
TOLERANCE = 0.003
MAX_TOKENS = 384


def theirs(model_id: str, prompts: list[list[int]]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    scores = []
    for ids in map(torch.tensor, prompts):
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1)
        scores.append(logprobs.gather(1, ids[1:, None])[:, 0])
    return torch.cat(scores)


def ours(model_id: str, texts: list[str]) -> torch.Tensor:
    """The server is given the texts, so that its tokenizer is compared too."""
    scores: list[float] = []
    with serving(tailrace_command(model_id)) as server:
        for text in texts:
            body = json.dumps({"prompt": text, "max_tokens": 0, "echo": True, "logprobs": 0}).encode()
            request = urllib.request.Request(f"{server.url}/v1/completions", body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=900) as reply:
                scores += json.load(reply)["choices"][0]["logprobs"]["token_logprobs"][1:]
    return torch.tensor(scores)


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run agreement", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    torch.set_grad_enabled(False)
    WORK.mkdir(parents=True, exist_ok=True)
    worst = 0.0
    for model_id in parser.parse_args().models:
        tokenizer = AutoTokenizer.from_pretrained(model_id)
        whole_texts = [path.read_text() for path in sorted((ROOT / "tests/reference/texts").iterdir())]
        texts = [
            tokenizer.decode(tokenizer(text, add_special_tokens=False).input_ids[:MAX_TOKENS]) for text in whole_texts
        ]
        errors = (ours(model_id, texts) - theirs(model_id, [tokenizer(text).input_ids for text in texts])).abs()
        print(f"{model_id}: mean {errors.mean():.5f}, largest {errors.max():.4f}, {len(errors)} tokens", flush=True)
        worst = max(worst, errors.mean().item())
    if not worst <= TOLERANCE:
        raise SystemExit(f"{worst:.5f} is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
