"""Writes what real models give in f32 with transformers: token log-probabilities, greedy answers and labels.

usage: real.py [NAME...]   (pip install torch transformers)
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from tiny import rounded
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

HERE = Path(__file__).parent
PROMPT = "Today the weather is really nice and I am planning on"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]

REVIEWS = ["A gorgeous, witty, seductive film.", "I want my two hours back!", "It's a film; Zoë didn't mind it.", "水"]


def score(model: Any, tokens: list[int]) -> torch.Tensor:
    ids = torch.tensor([tokens])
    logprobs: torch.Tensor = model(ids).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]


def generator(model_id: str) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    exact, rough = (AutoModelForCausalLM.from_pretrained(model_id, dtype=d) for d in (torch.float32, torch.bfloat16))
    texts = {}
    for path in sorted((HERE / "texts").iterdir()):
        tokens = tokenizer(path.read_text()).input_ids
        if len(tokens) > exact.config.max_position_embeddings:
            continue
        logprobs = score(exact, tokens)
        error = (score(rough, tokens) - logprobs).abs().mean().item()
        texts[path.stem] = {"logprobs": rounded(logprobs), "bf16_error": round(error, 5)}

    def greedy(tokens: list[int]) -> dict[str, Any]:
        new = exact.generate(torch.tensor([tokens]), max_new_tokens=100, do_sample=False)[0, len(tokens) :]
        text = tokenizer.decode(new, skip_special_tokens=True)
        return {"prompt_ids": tokens, "ids": new.tolist(), "text": text}

    expected = {"texts": texts, "completion": {"prompt": PROMPT, **greedy(tokenizer(PROMPT).input_ids)}}
    if tokenizer.chat_template:
        chat_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        expected["chat"] = {"messages": CHAT, **greedy(chat_ids)}
    return expected


def classifier(model_id: str) -> dict[str, Any]:
    classify = pipeline("text-classification", model_id, top_k=None)
    texts = [*REVIEWS, (HERE / "texts/prose.txt").read_text()]
    return {text: {each["label"]: round(each["score"], 6) for each in classify([text])[0]} for text in texts}


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": generator,
    "HuggingFaceTB/SmolLM2-360M-Instruct": generator,
    "openai-community/gpt2": generator,
    "EleutherAI/pythia-70m": generator,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for model, describe in MODELS.items():
        if (name := model.split("/")[1]) in (sys.argv[1:] or [name]):
            (HERE / f"{name}.json").write_text(json.dumps(describe(model)) + "\n")
