"""Writes the distributions that transformers' logits processors leave, for the sampler's tests.

usage: sampling.py   (pip install torch transformers)
"""

import json
from pathlib import Path
from typing import Any

import torch
from tiny import random_model

TARGET = Path(__file__).parents[2] / "crates/engine/tests/sampling.json"
END, TOKENS = 1, [1, 7, 7, 20, 299]
CASES: list[dict[str, Any]] = [
    {"top_k": 3},
    {"top_k": 40, "temperature": 2.5},
    {"top_p": 0.9, "temperature": 0.7},
    {"min_p": 0.05},
    {"typical_p": 0.3},
    {"top_k": 5, "repetition_penalty": 1.8, "logit_bias": {7: 9.0, 20: 8.0}},
    {"top_k": 4, "min_tokens": 1},
    {"top_k": 50, "top_p": 0.95, "min_p": 0.02, "typical_p": 0.8, "temperature": 1.6, "repetition_penalty": 1.2},
]


def distribution(model: Any, case: dict[str, Any]) -> dict[int, float]:
    settings: dict[str, Any] = {"top_k": 0} | case
    bias = [[[token], value] for token, value in settings.pop("logit_bias", {}).items()]
    settings |= {"sequence_bias": bias or None, "min_new_tokens": settings.pop("min_tokens", None)}
    wanted = {"max_new_tokens": 1, "do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    shares = model.generate(torch.tensor([TOKENS]), eos_token_id=END, **settings | wanted).scores[0][0].softmax(0)
    return {token: float(f"{share:.6g}") for token, share in enumerate(shares.tolist()) if share > 0}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    llama = random_model("llama", shape | {"vocab_size": 300})
    logits = (3 * torch.randn(300)).round(decimals=3)
    logits[END] = logits.max() + 0.5
    llama.lm_head.register_forward_hook(lambda *_: logits[None, None].clone())
    cases = [case | {"probabilities": distribution(llama, case)} for case in CASES]
    expected = {"logits": [round(logit, 3) for logit in logits.tolist()], "tokens": TOKENS, "cases": cases}
    TARGET.parent.mkdir(exist_ok=True)
    TARGET.write_text(json.dumps(expected) + "\n")
