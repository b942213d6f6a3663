"""What the soak's honest clients ask, and how their answers are judged. Nothing here does I/O."""

import json
import random
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jsonschema  # type: ignore[import-untyped]

BASE, EMBEDDER_NAME = "hybrid", "embedder"
CHAT_ROUTE = "/v1/chat/completions"
PROMPT_TOKENS, NEW_TOKENS = 32, 32
# The prompts of chats and completions overflow the prefix cache, so a repeated prompt is sometimes cached.
PROMPTS, SYSTEM_PROMPTS, SCHEMAS, EMBEDDING_INPUTS = 1000, 8, 200, 200
# Adapters are asked only the first chats, so that each adapter's answer meets the base model's and other adapters'.
ADAPTER_PROMPTS = 24
WORDS = ["river", "mill", "wheel", "stone", "grain", "water", "gate", "bridge", "café", "north", "slow", "old", "水"]

Json = dict[str, Any]


class Wrong(Exception):
    """A request ended in a way that it must not."""


def require(is_right: object, fault: str) -> None:
    if not is_right:
        raise Wrong(fault)


@dataclass(frozen=True)
class Question:
    """Equal questions must get equal answers."""

    # "completion", "chat", "schema" or "embedding".
    form: str
    # The seed of the prompt.
    number: int
    # The name of the base model, or of the adapter's folder.
    weights: str = BASE

    def route(self) -> str:
        return {"completion": "/v1/completions", "embedding": "/v1/embeddings"}.get(self.form, CHAT_ROUTE)

    def body(self) -> Json:
        if self.form == "embedding":
            texts = [sentence(f"text {self.number} {index}", 12) for index in range(1 + self.number % 4)]
            return {"model": EMBEDDER_NAME, "input": texts}
        body: Json = {"model": self.weights, "temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
        if self.form == "completion":
            return body | {"prompt": random.Random(self.number).choices(range(100, 40_000), k=PROMPT_TOKENS)}
        body["messages"] = messages(self.number)
        if self.form == "schema":
            response_format = {"type": "json_schema", "json_schema": {"name": "item", "schema": schema(self.number)}}
            return body | {"response_format": response_format, "max_tokens": 300, "ignore_eos": False}
        # Log-probabilities show an error that is too small to change a token. The other chats take the plain path.
        return body | {"logprobs": self.number % 3 == 0}

    def answer(self, records: list[Json]) -> str:
        """Checks a whole reply, or a stream's records, and returns the part that must never vary."""
        if self.form == "embedding":
            vectors = [item["embedding"] for item in records[0]["data"]]
            require(len(vectors) == len(self.body()["input"]), "a text has no vector")
            require(all(abs(sum(x * x for x in it) - 1) < 1e-3 for it in vectors), "a vector is not of unit length")
            return json.dumps(vectors)
        require(all("choices" in record for record in records), f"a reply ends in {records[-1]}")
        choices = [record["choices"][0] for record in records]
        text = "".join(map(text_of, choices))
        ending = choices[-1]["finish_reason"]
        require(ending == ("stop" if self.form == "schema" else "length"), f"an answer ends by {ending}")
        require(text, "an answer is empty")
        if self.form == "schema":
            jsonschema.validate(json.loads(text), schema(self.number))
        tokens = [token for choice in choices if choice.get("logprobs") for token in choice["logprobs"]["content"]]
        require(len(tokens) == (NEW_TOKENS if self.body().get("logprobs") else 0), "log-probabilities are missing")
        return json.dumps([text, [token["logprob"] for token in tokens]])


def text_of(choice: Json) -> str:
    message = choice.get("message") or choice.get("delta") or {}
    return choice.get("text") or message.get("content") or ""


def sentence(seed: str, words: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def messages(number: int) -> list[Json]:
    """Chats share system prompts, and come in pairs of a first and a second turn, so cached states get reused."""
    chat, is_second_turn = divmod(number, 2)
    turns = [("system", sentence(f"system {chat % SYSTEM_PROMPTS}", 40)), ("user", sentence(f"user {chat}", 12))]
    if is_second_turn:
        turns += [("assistant", sentence(f"assistant {chat}", 8)), ("user", sentence(f"again {number}", 8))]
    return [{"role": role, "content": content} for role, content in turns]


def schema(number: int) -> Json:
    """Every value is bounded, because a random model never chooses to end one."""
    properties = {
        "name": {"type": "string", "minLength": 1, "maxLength": 12},
        f"count_{number}": {"type": "integer", "minimum": number, "maximum": number + 50},
        "tags": {"type": "array", "items": {"enum": WORDS[number % 8 :]}, "minItems": 1, "maxItems": 2},
    }
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Ledger:
    """Each question's first answer, which every later answer is compared with."""

    def __init__(self) -> None:
        self.answers: dict[Question, str] = {}
        # For a prompt and an answer to it, the weights that gave that answer.
        self.authors: dict[tuple[int, str], str] = {}
        # By kind of request, the answers that had an earlier answer to equal.
        self.repeats: Counter[str] = Counter()

    def check(self, kind: str, question: Question, records: list[Json]) -> None:
        answer = question.answer(records)
        self.repeats[kind] += question in self.answers
        first = self.answers.setdefault(question, answer)
        require(answer == first, f"{question} was answered with {first[:300]}, and then with {answer[:300]}")
        if question.form == "chat":
            author = self.authors.setdefault((question.number, answer), question.weights)
            require(author == question.weights, f"{question} got the answer of {author}")
