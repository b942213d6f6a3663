"""Writes what transformers' pipeline gives for pairs of texts, and under each of its parameters.

usage: pairs.py   (pip install torch transformers)
"""

import json
from pathlib import Path
from typing import Any

from transformers import pipeline

HERE = Path(__file__).parent
MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
ANSWER = "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers."
OTHER = "New York City is famous for the Metropolitan Museum of Art."

LOGITS = {"function_to_apply": "none"}
CASES: list[tuple[str, dict[str, Any]]] = [
    (ANSWER, {}),
    (OTHER, {}),
    (ANSWER, LOGITS),
    (ANSWER, {"function_to_apply": "softmax"}),
    ("", LOGITS),
    (ANSWER, LOGITS | {"max_length": 14}),
    (ANSWER, LOGITS | {"max_length": 14, "padding": True}),
    (ANSWER, LOGITS | {"max_length": 14, "truncation": False}),
    (ANSWER, LOGITS | {"max_length": 14, "truncation": "only_second"}),
    (OTHER, LOGITS | {"max_length": 19, "truncation": "only_first"}),
    (ANSWER, LOGITS | {"max_length": 64, "truncation": True, "padding": "max_length"}),
    (ANSWER, LOGITS | {"add_special_tokens": False}),
    (" ".join([ANSWER] * 25), LOGITS | {"truncation": True}),
]

if __name__ == "__main__":
    classify = pipeline("text-classification", MODEL)

    def case(document: str, parameters: dict[str, Any], **ours: Any) -> dict[str, Any]:
        score = classify({"text": QUERY, "text_pair": document}, **parameters)["score"]
        return {"document": document, "parameters": parameters | ours, "score": round(score, 6)}

    cases = [case(document, parameters) for document, parameters in CASES]
    classify.tokenizer.truncation_side = "left"
    cases.append(case(ANSWER, LOGITS | {"max_length": 14}, truncation_side="left"))
    (HERE / f"{MODEL.split('/')[1]}.json").write_text(json.dumps({"query": QUERY, "cases": cases}) + "\n")
