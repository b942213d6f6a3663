"""Each input whose cost `growth.py` measures: how to make it at any size, and its usual size."""

import base64
import json
import random
import struct
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from growth_costs import Cost, fetch, of_command, of_request, of_server, post, require
from growth_models import (
    EMBEDDER,
    FIXTURES,
    RERANKER,
    STRICT_TEMPLATE,
    SYNTAXES,
    WORD,
    token_id,
    with_long_context,
    write_adapter,
    write_chatty,
    write_windowed,
)

Json = dict[str, Any]
TEXT = "abcdefghij"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUESTION = [{"role": "user", "content": "Hi"}]
ONE_TOKEN = {"max_tokens": 1, "temperature": 0}


class Case(NamedTuple):
    name: str
    usual_size: int
    measure: Callable[[int], Cost]


def record(properties: Json, is_required: bool = True) -> Json:
    required = list(properties) if is_required else []
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def fields(count: int, kind: str = "string") -> Json:
    return {f"k{n}": {"type": kind} for n in range(count)}


def with_definitions(count: int) -> Json:
    """As Pydantic writes a model whose fields are lists of other models."""
    lists = {f"k{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n}"}} for n in range(count)}
    return record(lists) | {"$defs": {f"d{n}": record({f"v{n}": {"type": "string"}}) for n in range(count)}}


def tool(name: str, parameters: Json, **settings: object) -> Json:
    return {"type": "function", "function": {"name": name, "description": TEXT, "parameters": parameters, **settings}}


def chat_turn(id: str) -> list[Json]:
    """Like the next three, one turn of an agent's loop: a call, its result, an answer and the user's next message."""
    return [
        {"role": "assistant", "tool_calls": [chat_call(id)]},
        {"role": "tool", "tool_call_id": id, "content": "r"},
        {"role": "assistant", "content": "a"},
        {"role": "user", "content": "u"},
    ]


def chat_call(id: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}


def responses_turn(id: str) -> list[Json]:
    return [
        {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": id, "output": "r"},
        {"role": "assistant", "content": "a"},
        {"role": "user", "content": "u"},
    ]


def messages_turn(id: str) -> list[Json]:
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "r"}]},
        {"role": "assistant", "content": "a"},
        {"role": "user", "content": "u"},
    ]


def converse_turn(id: str) -> list[Json]:
    return [
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": id, "name": "f", "input": {}}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": id, "content": [{"text": "r"}]}}]},
        {"role": "assistant", "content": [{"text": "a"}]},
        {"role": "user", "content": [{"text": "u"}]},
    ]


def history(turn: Callable[[str], list[Json]], messages: int) -> list[Json]:
    opening = turn("")[-1]
    return [opening, *(message for n in range(messages // 4) for message in turn(f"call_{n}"))]


def png(side: int, seed: int) -> Json:
    """A chat's part with a square image. Its rows are all the same, so its file stays small."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + random.Random(seed).randbytes(3 * side)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    file = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(row * side)) + chunk(b"IEND", b"")
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file).decode()}"}}


def batch_file(lines: int) -> str:
    requests = [
        {"custom_id": str(n), "url": COMPLETIONS, "body": {"prompt": str(n), **ONE_TOKEN}} for n in range(lines)
    ]
    return "\n".join(map(json.dumps, requests))


def upload(url: str, content: str) -> Any:
    part = '--edge\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n{}\r\n'
    form = part.format("purpose", "", "batch") + part.format("file", '; filename="in.jsonl"', content) + "--edge--\r\n"
    return json.loads(fetch(f"{url}/v1/files", form.encode(), "multipart/form-data; boundary=edge"))


class Jobs:
    """Each method does one job at a given size, and returns its cost."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.windowed = write_windowed(folder / "windowed")
        self.by_syntax = {syntax: write_chatty(folder / syntax, syntax) for syntax in SYNTAXES}
        self.chatty = self.by_syntax["JSON"]
        self.seeing = with_long_context(FIXTURES / "vision/gemma3", folder / "seeing")
        self.strict_template = folder / "strict.jinja"
        self.strict_template.write_text(STRICT_TEMPLATE)

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def complete(self, **body: object) -> Cost:
        return of_request(self.windowed, COMPLETIONS, {"prompt": TEXT, "ignore_eos": True} | ONE_TOKEN | body)

    def chat(self, *flags: str | Path, **body: object) -> Cost:
        return of_request(self.chatty, CHAT, {"messages": QUESTION} | ONE_TOKEN | body, *flags)

    def tools(self, count: int, choice: str) -> Cost:
        return self.chat(tools=[tool(f"f{n}", record(fields(15))) for n in range(count)], tool_choice=choice)

    def required_call(self, size: int, syntax: str, parameters: Callable[[int], Json]) -> Cost:
        body = {"messages": QUESTION, "tools": [tool("f", parameters(size))], "tool_choice": "required"}
        return of_request(self.by_syntax[syntax], CHAT, body | ONE_TOKEN)

    def schema(self, schema: Json) -> Cost:
        return self.chat(json_schema=schema)

    def whole_answer(self, schema: Json) -> Cost:
        """A schema's answer is validated only once it is complete."""

        def job(url: str) -> None:
            reply = post(url + CHAT, {"messages": QUESTION, "json_schema": schema, "temperature": 0})
            require(reply["choices"][0]["finish_reason"] == "stop", "the answer was cut short")

        return of_server(self.chatty, job)

    def repeated(self, count: int, syntax: str, cue: str, word: str, is_strict: bool = False) -> Cost:
        """A streamed chat in which the model says `word` about `count` times, and then ends its script."""
        model = self.by_syntax[syntax]
        body = {"messages": QUESTION, "temperature": 0, "stream": True, "chat_template_kwargs": {"cue": cue}}
        body["tools"] = [tool("f", record({"k": {"type": "string"}}), strict=is_strict)]
        # The word leads the script's next token by the bias, until the penalty has worn that lead away.
        body |= {"logit_bias": {token_id(model, word): 1}, "frequency_penalty": 1 / count, "max_tokens": 2 * count}
        field, ending = (b'"reasoning"', b"stop") if cue == "<|reasoning|>" else (b'"arguments"', b"tool_calls")

        def job(url: str) -> None:
            reply = fetch(url + CHAT, json.dumps(body).encode())
            require(b'"finish_reason":"%s"' % ending in reply, f"the reply ends in {reply[-300:]!r}")
            require(field in reply and len(reply) > count * 3, f"the reply is only {reply[:300]!r}")

        return of_server(model, job)

    def arguments(self, count: int, syntax: str, is_strict: bool = False) -> Cost:
        return self.repeated(count, syntax, "<|arguments|>", WORD, is_strict)

    def calls(self, count: int) -> Cost:
        _, opening, closing = SYNTAXES["JSON"]
        return self.repeated(count, "JSON", "<|calls|>", f"{opening}v{closing}")

    def fitted(self, **body: object) -> Cost:
        return self.chat("--chat-template", self.strict_template, **body)

    def parallel_calls(self, count: int, chat: Callable[..., Cost]) -> Cost:
        ids = [f"call_{n}" for n in range(count)]
        results = [{"role": "tool", "tool_call_id": id, "content": "r"} for id in ids]
        return chat(messages=[*QUESTION, {"role": "assistant", "tool_calls": list(map(chat_call, ids))}, *results])

    def responses(self, messages: int, *flags: str, **settings: object) -> Cost:
        body = {"input": history(responses_turn, messages), "max_output_tokens": 16, **settings}
        return of_request(self.chatty, "/v1/responses", body, *flags)

    def messages(self, messages: int) -> Cost:
        body = {"model": "any", "messages": history(messages_turn, messages), **ONE_TOKEN}
        return of_request(self.chatty, "/v1/messages", body)

    def converse(self, messages: int) -> Cost:
        body = {"messages": history(converse_turn, messages), "inferenceConfig": {"maxTokens": 1}}
        return of_request(self.chatty, "/model/any/converse", body)

    def retrieve(self, model: Path, route: str, field: str, texts: int, **body: object) -> Cost:
        return of_request(model, route, {field: [f"{n}{TEXT * 5}" for n in range(texts)], **body})

    def adapters(self, count: int, rank: int, prompt: str) -> Cost:
        """Loads each adapter into a running server, and asks it once."""
        scratch = self.scratch()
        folders = [write_adapter(scratch / f"a{n}", self.chatty, rank, n) for n in range(count)]

        def job(url: str) -> None:
            for folder in folders:
                loading = {"lora_name": folder.name, "lora_path": str(folder)}
                fetch(f"{url}/v1/load_lora_adapter", json.dumps(loading).encode())
                post(url + COMPLETIONS, {"model": folder.name, "prompt": prompt, **ONE_TOKEN})

        return of_server(self.chatty, job, "--adapter-dir", scratch)

    def images(self, count: int, pixels: int) -> Cost:
        content = [png(int(pixels**0.5), seed) for seed in range(count)]
        return of_request(self.seeing, CHAT, {"messages": [{"role": "user", "content": content}], **ONE_TOKEN})

    def served_batch(self, lines: int) -> Cost:
        def job(url: str) -> None:
            order = {"input_file_id": upload(url, batch_file(lines))["id"], "completion_window": "24h"}
            batch = post(f"{url}/v1/batches", order | {"endpoint": COMPLETIONS})
            while batch["status"] not in ("completed", "failed"):
                time.sleep(0.05)
                batch = json.loads(fetch(f"{url}/v1/batches/{batch['id']}"))
            results = fetch(f"{url}/v1/files/{batch['output_file_id']}/content")
            require(len(results.splitlines()) == lines, f"the batch ended as {batch}")

        return of_server(self.windowed, job, "--batch-dir", self.scratch())

    def offline_batch(self, lines: int) -> Cost:
        scratch = self.scratch()
        (scratch / "in.jsonl").write_text(batch_file(lines))
        return of_command("batch", self.windowed, scratch / "in.jsonl", "-o", scratch / "out.jsonl", "--threads", 1)

    def uploads(self, count: int) -> Cost:
        def job(url: str) -> None:
            for _ in range(count):
                upload(url, batch_file(1))

        return of_server(self.windowed, job, "--batch-dir", self.scratch())

    def decoded_record(self, size: int) -> Cost:
        file = self.scratch() / "record"
        file.write_text(json.dumps({"outputs": ["café\n" * (size // 11)]}) + "\n")
        return of_command("decode", file)

    def dataset(self, lines: int) -> Cost:
        file = self.scratch() / "data.jsonl"
        file.write_text("".join(json.dumps({"prompt": f"{n}{TEXT * 100}"}) + "\n" for n in range(lines)))
        return of_command("bench", self.windowed, "--dataset", file, "--requests", 2, "-o", file.with_name("results"))


def generation_cases(jobs: Jobs) -> list[Case]:
    def texts(count: int) -> list[str]:
        return [f"{n}{TEXT * 100}" for n in range(count)]

    return [
        Case("Prompt, tokens", 10_000, lambda n: jobs.complete(prompt=TEXT * (n // 10))),
        Case("Answer, tokens", 4000, lambda n: jobs.complete(max_tokens=n, stream=True, frequency_penalty=0.1)),
        Case("Stop strings of 1 KiB", 6, lambda n: jobs.complete(stop=texts(n), max_tokens=4000)),
        Case("Prompts in a request", 12, lambda n: jobs.complete(prompt=texts(n), max_tokens=100)),
        Case("Choices (`n`)", 12, lambda n: jobs.complete(n=n, temperature=1, max_tokens=500)),
        Case("Reasoning, tokens", 3000, lambda n: jobs.repeated(n, "JSON", "<|reasoning|>", "hmm ")),
    ]


def tool_cases(jobs: Jobs) -> list[Case]:
    cases = [
        Case("Tools", 50, partial(jobs.tools, choice="auto")),
        Case("Tools, with a required call", 50, partial(jobs.tools, choice="required")),
        Case("Calls in an answer", 1000, jobs.calls),
        Case("A strict call's argument, tokens", 3000, partial(jobs.arguments, syntax="JSON", is_strict=True)),
    ]
    for syntax in SYNTAXES:
        call = partial(jobs.required_call, syntax=syntax)
        cases += [
            Case(f"A tool's parameters, in {syntax}", 300, partial(call, parameters=lambda n: record(fields(n)))),
            Case(f"A tool's definitions, in {syntax}", 100, partial(call, parameters=with_definitions)),
            Case(f"A call's argument in {syntax}, tokens", 3000, partial(jobs.arguments, syntax=syntax)),
        ]
    return cases


def schema_cases(jobs: Jobs) -> list[Case]:
    def words(count: int) -> list[str]:
        return [f"{n}{TEXT}" for n in range(count)]

    def array(items: int) -> Json:
        return {"type": "array", "items": {"type": "boolean"}, "minItems": items, "maxItems": items}

    return [
        Case("A schema's required properties", 900, lambda n: jobs.schema(record(fields(n)))),
        Case("A schema's optional properties", 200, lambda n: jobs.schema(record(fields(n), is_required=False))),
        Case("A schema's definitions", 400, lambda n: jobs.schema(with_definitions(n))),
        Case("A schema's enum values", 2000, lambda n: jobs.schema({"enum": words(n)})),
        Case("Guided choices", 2000, lambda n: jobs.chat(guided_choice=words(n))),
        Case("Properties in a schema's answer", 200, lambda n: jobs.whole_answer(record(fields(n, "boolean")))),
        Case("Items in a schema's answer", 300, lambda n: jobs.whole_answer(array(n))),
    ]


def history_cases(jobs: Jobs) -> list[Case]:
    def parts(count: int) -> Cost:
        return jobs.chat(messages=[{"role": "user", "content": [{"type": "text", "text": "a"}] * count}])

    return [
        Case("Messages, in Chat", 1000, lambda n: jobs.chat(messages=history(chat_turn, n))),
        Case("Messages, in Responses", 1000, jobs.responses),
        Case("Messages, in Messages", 1000, jobs.messages),
        Case("Messages, in Converse", 1000, jobs.converse),
        Case("Messages to truncate", 1000, lambda n: jobs.responses(n, "--context", "1000", truncation="auto")),
        Case("Messages to fit to a template", 1000, lambda n: jobs.fitted(messages=history(chat_turn, n))),
        Case("Messages of one role to join", 2000, lambda n: jobs.fitted(messages=QUESTION * n)),
        Case("Calls in a message", 400, partial(jobs.parallel_calls, chat=jobs.chat)),
        Case("Calls in a message to fit", 400, partial(jobs.parallel_calls, chat=jobs.fitted)),
        Case("Parts of a message", 4000, parts),
    ]


def retrieval_cases(jobs: Jobs) -> list[Case]:
    def truncated(size: int) -> Cost:
        return of_request(EMBEDDER, "/embed", {"inputs": TEXT * (size // 10), "truncate": True})

    return [
        Case("Texts to embed", 200, partial(jobs.retrieve, EMBEDDER, "/v1/embeddings", "input")),
        Case("A text to truncate and embed, bytes", 400_000, truncated),
        Case("Documents to rerank", 200, partial(jobs.retrieve, RERANKER, "/v1/rerank", "documents", query=TEXT)),
    ]


def adapter_and_image_cases(jobs: Jobs) -> list[Case]:
    return [
        Case("Adapters", 600, partial(jobs.adapters, rank=4, prompt=TEXT)),
        Case("An adapter's rank", 100, lambda n: jobs.adapters(30, n, TEXT * 30)),
        Case("Images in a request", 3, partial(jobs.images, pixels=2_000_000)),
        Case("An image's pixels", 4_000_000, partial(jobs.images, 1)),
    ]


def file_cases(jobs: Jobs) -> list[Case]:
    return [
        Case("Lines of a batch, on a server", 2000, jobs.served_batch),
        Case("Lines of a batch, offline", 2000, jobs.offline_batch),
        Case("Uploaded files", 400, jobs.uploads),
        Case("One record of a reply, bytes", 3_000_000, jobs.decoded_record),
        Case("Dataset, lines of 1 KB", 10_000, jobs.dataset),
    ]


def all_cases(folder: Path) -> list[Case]:
    """The models and inputs are written under `folder`."""
    jobs = Jobs(folder)
    return [
        *generation_cases(jobs),
        *tool_cases(jobs),
        *schema_cases(jobs),
        *history_cases(jobs),
        *retrieval_cases(jobs),
        *adapter_and_image_cases(jobs),
        *file_cases(jobs),
    ]
