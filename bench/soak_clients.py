"""The soak's clients: honest ones of every kind, and ones that leave, stall or send rubbish."""

import asyncio
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from soak_questions import (
    ADAPTER_PROMPTS,
    BASE,
    CHAT_ROUTE,
    EMBEDDING_INPUTS,
    PROMPTS,
    SCHEMAS,
    Json,
    Ledger,
    Question,
    require,
)

# The honest requests, and the share of each kind.
MIX = {"chat": 35, "completion": 15, "adapter": 25, "schema": 15, "embedding": 10}
HONEST_SHARE = 0.75
STALL_SECONDS, RETRY_SECONDS, BATCH_LINES = 40, 0.1, 12
# A batch gets only the capacity that live requests leave, so it may have to outwait the flood. An ebb follows the
# flood, in which batches and live requests share the engine. A batch must end within the grace after the ebb.
EBB_SECONDS, BATCH_GRACE_SECONDS = 30, 60
# One name is loaded again and again with different weights, so anything cached under the name would show.
GUEST = "guest"
# Each body, and how often it is sent.
RUBBISH = {
    b"{": 30,
    b"[" * 100_000: 5,
    b'{"prompt": [-1]}': 30,
    b'{"prompt": "a", "n": 9999}': 30,
    b"\xff" * 7_000_000: 1,
    b'{"prompt": "%s"}' % (b"a " * 500_000): 1,
    b'{"prompt": "a", "guided_regex": "(("}': 3,
    b'{"prompt": "a", "guided_json": {"$ref": "#/nowhere"}}': 3,
    b'{"prompt": "a", "model": "nobody"}': 3,
}

# A client returns the name of its outcome, or raises.
Client = Callable[[], Awaitable[str]]


class Reply(NamedTuple):
    status: int
    head: bytes
    body: bytes

    def expect(self, status: int) -> bytes:
        require(self.status == status, f"status {self.status} in place of {status}: {self.body[:200]!r}")
        return self.body

    def is_refusal(self) -> bool:
        return self.status == 429 and b"retry-after" in self.head and bool(json.loads(self.body)["error"]["type"])

    def records(self, is_stream: bool) -> list[Json]:
        body = self.expect(200)
        if not is_stream:
            return [json.loads(body)]
        events = [line.removeprefix(b"data: ") for line in body.split(b"\n") if line.startswith(b"data: ")]
        require(events[-1:] == [b"[DONE]"], f"a stream ends in {body[-200:]!r}")
        return [json.loads(event) for event in events[:-1]]


def http(method: str, route: str, body: bytes = b"", content_type: str = "application/json") -> bytes:
    """In HTTP/1.0, so that a stream comes without chunks and ends with its connection."""
    headers = f"Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {len(body)}"
    return f"{method} {route} HTTP/1.0\r\n{headers}\r\n\r\n".encode() + body


def post(route: str, body: Json) -> bytes:
    return http("POST", route, json.dumps(body).encode())


def upload(lines: list[Json]) -> bytes:
    part = '--edge\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n{}\r\n'
    form = part.format("purpose", "", "batch")
    form += part.format("file", '; filename="in.jsonl"', "\n".join(map(json.dumps, lines)))
    return http("POST", "/v1/files", f"{form}--edge--\r\n".encode(), "multipart/form-data; boundary=edge")


class Clients:
    def __init__(self, url: str, residents: list[Path], guests: list[Path]) -> None:
        """The server began with the adapters in `residents`. Those in `guests` are loaded and unloaded."""
        self.port = urlsplit(url).port
        self.residents = [folder.name for folder in residents]
        self.guests = guests
        self.random = random.Random(0)
        self.ledger = Ledger()
        # The count of each outcome, by kind of client.
        self.outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.faults: Counter[str] = Counter()
        # By `time.monotonic`.
        self.flood_end = self.ebb_end = 0.0
        self.batch_lines_in_flood = 0

    async def call(self, sent: bytes, patience: float = 120, pause: float = 0) -> Reply:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            writer.write(sent)
            await asyncio.sleep(pause)
            head, _, body = (await asyncio.wait_for(reader.read(), patience)).partition(b"\r\n\r\n")
            require(head, "a connection closed without a reply")
            return Reply(int(head[9:12]), head, body)
        finally:
            writer.transport.abort()

    async def insist(self, sent: bytes) -> Reply:
        """Retries until the queue has room."""
        while (reply := await self.call(sent)).is_refusal():
            await asyncio.sleep(RETRY_SECONDS)
        return reply

    async def fetch(self, sent: bytes) -> Json:
        return (await self.call(sent)).records(is_stream=False)[0]

    async def count(self, kind: str, client: Client) -> None:
        try:
            outcome = await client()
        except Exception as error:
            outcome = "WRONG"
            self.faults[f"{kind}: {error!r}"] += 1
        self.outcomes[kind][outcome] += 1

    def question(self, kind: str) -> Question:
        if kind == "adapter":
            return Question("chat", self.random.randrange(ADAPTER_PROMPTS), self.random.choice(self.residents))
        number = self.random.randrange({"schema": SCHEMAS, "embedding": EMBEDDING_INPUTS}.get(kind, PROMPTS))
        is_adapted = kind == "schema" and number % 4 == 0
        return Question(kind, number, self.residents[0] if is_adapted else BASE)

    def honest_kind(self) -> str:
        return self.random.choices(list(MIX), list(MIX.values()))[0]

    def request(self, question: Question) -> tuple[bytes, bool]:
        """Also returns whether the request asks for a stream, as half of those that can do."""
        is_stream = question.form != "embedding" and self.random.random() < 0.5
        return post(question.route(), question.body() | ({"stream": True} if is_stream else {})), is_stream

    async def honest(self, kind: str, pause: float = 0) -> str:
        question = self.question(kind)
        sent, is_stream = self.request(question)
        reply = await self.call(sent, pause=pause)
        if reply.is_refusal():
            return "refused"
        self.ledger.check(kind, question, reply.records(is_stream))
        return "answered"

    async def ask_online(self, kind: str, question: Question) -> str:
        reply = await self.insist(post(question.route(), question.body()))
        self.ledger.check(kind, question, reply.records(is_stream=False))
        return "answered"

    async def leaving(self) -> str:
        sent, _ = self.request(self.question(self.honest_kind()))
        with suppress(asyncio.TimeoutError):
            reply = await self.call(sent, patience=3 * self.random.random())
            require(reply.is_refusal() or reply.status == 200, f"status {reply.status}")
            return "ended first"
        return "left"

    async def stalling(self) -> str:
        sent, _ = self.request(self.question(self.honest_kind()))
        reply = await self.call(sent[: self.random.randrange(1, len(sent))], patience=STALL_SECONDS)
        reply.expect(408)
        return "timed out"

    async def rubbish(self) -> str:
        if self.random.random() < 0.5:
            sent = http("POST", "/v1/completions", self.random.choices(list(RUBBISH), list(RUBBISH.values()))[0])
        else:
            sent = b"\x01" + self.random.randbytes(200)
        reply = await self.call(sent)
        require(400 <= reply.status < 500, f"status {reply.status}")
        return "refused"

    async def guest_adapter(self) -> str:
        """Loads an adapter, and unloads it during its answer, which must still come whole."""
        folder = self.random.choice(self.guests)
        question = Question("chat", self.random.randrange(2), folder.name)
        sent = post(CHAT_ROUTE, question.body() | {"model": GUEST})
        (await self.call(post("/v1/load_lora_adapter", {"lora_name": GUEST, "lora_path": str(folder)}))).expect(200)
        try:
            self.ledger.check("guest adapter", question, (await self.insist(sent)).records(is_stream=False))
            # A refusal comes at once, so a request that is still open a moment later has been admitted.
            open_call = asyncio.create_task(self.call(sent))
            while (await asyncio.wait([open_call], timeout=0.3))[0] and open_call.result().is_refusal():
                await asyncio.sleep(RETRY_SECONDS)
                open_call = asyncio.create_task(self.call(sent))
        finally:
            (await self.call(post("/v1/unload_lora_adapter", {"lora_name": GUEST}))).expect(200)
        (await self.insist(sent)).expect(404)
        reply = await open_call
        if reply.is_refusal() or reply.status == 404:
            return "unloaded first"
        self.ledger.check("guest adapter", question, reply.records(is_stream=False))
        return "answered"

    async def batch(self) -> str:
        """Runs a batch of chats, adapters' chats and schemas. Each result must equal the answer to a live request."""
        questions = [self.question(kind) for kind in ["chat", "adapter", "schema"] * (BATCH_LINES // 3)]
        lines = [{"custom_id": str(n), "url": CHAT_ROUTE, "body": it.body()} for n, it in enumerate(questions)]
        file = await self.fetch(upload(lines))
        order = {"input_file_id": file["id"], "endpoint": CHAT_ROUTE, "completion_window": "24h"}
        batch = await self.finished(await self.fetch(post("/v1/batches", order)))
        counts = {"total": len(lines), "completed": len(lines), "failed": 0}
        require(batch["status"] == "completed" and batch["request_counts"] == counts, f"a batch ended as {batch}")

        output = (await self.call(http("GET", f"/v1/files/{batch['output_file_id']}/content"))).expect(200)
        results = sorted(map(json.loads, output.splitlines()), key=lambda result: int(result["custom_id"]))
        require([it["custom_id"] for it in results] == [it["custom_id"] for it in lines], "a line is lost or doubled")
        await asyncio.gather(*(self.ask_online("batch's twin", it) for it in questions))
        for question, result in zip(questions, results, strict=True):
            self.ledger.check("batch", question, [result["response"]["body"]])
        for file_id in (file["id"], batch["output_file_id"]):
            await self.fetch(http("DELETE", f"/v1/files/{file_id}"))
        return "answered"

    async def finished(self, batch: Json) -> Json:
        while batch["status"] not in ("completed", "failed", "expired", "cancelled"):
            require(time.monotonic() < self.ebb_end + BATCH_GRACE_SECONDS, f"a batch never ended: {batch}")
            await asyncio.sleep(0.5)
            done = batch["request_counts"]["completed"]
            batch = await self.fetch(http("GET", f"/v1/batches/{batch['id']}"))
            if time.monotonic() < self.flood_end:
                self.batch_lines_in_flood += batch["request_counts"]["completed"] - done
        return batch

    def num_answered(self) -> int:
        return sum(self.outcomes[kind]["answered"] for kind in MIX)

    async def capacity(self, clients: int, seconds: float) -> float:
        """Answers a second to the honest mix, when each client waits for its answer before it asks again."""

        async def in_turn(end: float) -> None:
            while time.monotonic() < end:
                kind = self.honest_kind()
                await self.count(kind, partial(self.honest, kind))

        # The adapters' answers must differ from these answers of the base model.
        await asyncio.gather(*(self.ask_online("base", Question("chat", n)) for n in range(ADAPTER_PROMPTS)))
        began = time.monotonic()
        await asyncio.gather(*(in_turn(began + seconds) for _ in range(clients)))
        rate = self.num_answered() / (time.monotonic() - began)
        self.outcomes.clear()
        self.ledger.repeats.clear()
        return rate

    def arrival(self) -> tuple[str, Client]:
        kind = self.honest_kind()
        clients: list[tuple[str, Client]] = [
            (kind, partial(self.honest, kind)),
            ("slow reader", partial(self.honest, kind, pause=STALL_SECONDS)),
            ("leaving", self.leaving),
            ("stalling", self.stalling),
            ("rubbish", self.rubbish),
        ]
        return self.random.choices(clients, [HONEST_SHARE, 0.02, 0.10, 0.03, 0.10])[0]

    async def repeat(self, kind: str, client: Client, end: float) -> None:
        while time.monotonic() < end:
            await self.count(kind, client)
            await asyncio.sleep(RETRY_SECONDS)

    async def arrive(self, rate: float, end: float, arrival: Callable[[], tuple[str, Client]]) -> None:
        """Clients arrive at random times, whatever the server does."""
        tasks, due = set(), time.monotonic()
        while (due := due + self.random.expovariate(rate)) < end:
            await asyncio.sleep(due - time.monotonic())
            task = asyncio.create_task(self.count(*arrival()))
            tasks.add(task)
            task.add_done_callback(tasks.discard)
        await asyncio.gather(*tasks)

    async def ebb(self, rate: float) -> None:
        await asyncio.sleep(self.flood_end - time.monotonic())
        await self.arrive(rate, self.ebb_end, lambda: ("ebb", partial(self.honest, self.honest_kind())))

    async def flood(self, flood_rate: float, ebb_rate: float, seconds: float) -> None:
        """The rates are of honest requests. Beside those, batches follow one another, and so do guest adapters."""
        self.flood_end = time.monotonic() + seconds
        self.ebb_end = self.flood_end + EBB_SECONDS
        await asyncio.gather(
            self.arrive(flood_rate / HONEST_SHARE, self.flood_end, self.arrival),
            self.ebb(ebb_rate),
            self.repeat("batch", self.batch, self.ebb_end),
            self.repeat("guest adapter", self.guest_adapter, self.flood_end),
        )
