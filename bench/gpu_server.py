"""Starts Tailrace for `gpu.py`, alone or under one of NVIDIA's tools, and sends it requests."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path
from typing import Any

from gpu_rows import Failure, NotRun, Rig

Request = dict[str, Any]

# A machine's first start also compiles the kernels.
START_SECONDS = 80
REQUEST_SECONDS = 60
STOP_SECONDS = 30
LOG_NUMBERS = count(1)


@dataclass(frozen=True)
class Answer:
    request: Request
    prompt: list[int]
    tokens: list[int]
    # If the request asked for them: one for each token of the prompt and the answer, but the first.
    log_probabilities: list[float]

    @property
    def ids(self) -> list[int]:
        return self.prompt + self.tokens


def find_tool(name: str) -> str:
    toolkits = [toolkit for toolkit in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if toolkit]
    folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits)]
    tool = shutil.which(name, path=os.pathsep.join(folders))
    if tool is None:
        raise NotRun(f"{name} is not on PATH, in CUDA_HOME or in /usr/local/cuda")
    return tool


def descendants(ancestor: int) -> list[int]:
    """A tool runs the server as its child or grandchild, and does not pass signals on."""
    children: dict[int, list[int]] = {}
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parent = int(status.read_text(errors="replace").rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(status.parent.name))
    family = [ancestor]
    for member in family:
        family.extend(children.get(member, []))
    return family[1:]


def parse_answer(request: Request, prompt: list[int], choice: Any) -> Answer:
    """The tokenizer's word for the id 7 is `w7`, so the ids need no log-probabilities, which would change the path."""
    ids = [int(word) for word in choice["text"].split("w")[1:]]
    tokens = ids[len(prompt) :] if request.get("echo") else ids
    if len(tokens) != request["max_tokens"]:
        raise Failure(f"an answer has {len(tokens)} tokens, not {request['max_tokens']}")
    log_probabilities = choice["logprobs"]["token_logprobs"][1:] if choice["logprobs"] else []
    if None in log_probabilities:
        raise Failure("a log-probability is not a number")
    return Answer(request, prompt, tokens, log_probabilities)


@dataclass
class Server:
    rig: Rig
    # The server's own process, or that of the tool around it.
    process: subprocess.Popen[bytes]
    log: Path
    port: int = 0

    def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not (ready := re.search(r"Serving on http://127\.0\.0\.1:(\d+)\s", self.log.read_text(errors="replace"))):
            if self.process.poll() is not None:
                raise Failure(f"the server ended with the status {self.process.returncode} before it was ready")
            if time.monotonic() > deadline:
                raise Failure(f"the server was not ready in {seconds:.0f} s")
            time.sleep(0.05)
        self.port = int(ready[1])

    def call(self, method: str, path: str, bodies: Sequence[str | None]) -> list[bytes]:
        """Every request is sent before a reply is read, so that even a GPU's short answers overlap."""
        self.rig.logs.add(self.log)
        timeout = REQUEST_SECONDS * self.rig.patience
        try:
            with ExitStack() as stack:
                calls = [
                    stack.enter_context(closing(HTTPConnection("127.0.0.1", self.port, timeout=timeout)))
                    for _ in bodies
                ]
                for call in calls:
                    call.connect()
                for call, body in zip(calls, bodies, strict=True):
                    call.request(method, path, body, {"Content-Type": "application/json"})
                replies = [call.getresponse() for call in calls]
                for reply in replies:
                    if reply.status != 200:
                        raise Failure(f"{path} answered {reply.status}: {reply.read().decode(errors='replace')}")
                return [reply.read() for reply in replies]
        except (OSError, HTTPException) as error:
            raise Failure(f"{path} gave no reply: {error!r}") from error

    def complete(self, *requests: Request) -> list[Answer]:
        """The requests run together. Each has a list of prompts, and is greedy unless it has a temperature."""
        bodies = [json.dumps({"temperature": 0, "ignore_eos": True} | request) for request in requests]
        answers = []
        for request, reply in zip(requests, self.call("POST", "/v1/completions", bodies), strict=True):
            for prompt, choice in zip(request["prompt"], json.loads(reply)["choices"], strict=True):
                answers.append(parse_answer(request, prompt, choice))
        return answers

    def metric(self, name: str) -> float:
        [page] = self.call("GET", "/metrics", [None])
        found = re.search(rf"^tailrace_{name}\{{.*\}} (\S+)$", page.decode(), re.MULTILINE)
        if found is None:
            raise Failure(f"/metrics has no {name}")
        return float(found[1])

    def wait_for_exit(self) -> int:
        seconds = STOP_SECONDS * self.rig.patience
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise Failure(f"the server or its tool had not ended after {seconds:.0f} s") from None

    def stop_under_tool(self) -> int:
        """Ends the server alone, so that the tool around it writes its summary. Returns the tool's status."""
        for process_id in descendants(self.process.pid):
            with suppress(OSError):
                if Path(f"/proc/{process_id}/exe").samefile(self.rig.binary):
                    os.kill(process_id, signal.SIGTERM)
        return self.wait_for_exit()

    def kill(self) -> None:
        # The id of a process that has been waited for may by now be another's.
        if self.process.poll() is not None:
            return
        for process_id in [*descendants(self.process.pid), self.process.pid]:
            with suppress(ProcessLookupError):
                os.kill(process_id, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)


@contextmanager
def serving(
    rig: Rig,
    folder: Path,
    flags: dict[str, object],
    tool: Sequence[object] = (),
    start_seconds: float = START_SECONDS,
) -> Iterator[Server]:
    """`flags` are those of `tailrace serve` without their dashes, and `tool` is a command to run it under."""
    defaults: dict[str, object] = {
        "host": "127.0.0.1",
        "port": 0,
        "device": rig.device,
        "kv-cache": "64MiB",
        "prefix-cache": "off",
        "speculate": "off",
        "batch-dir": "off",
        "log-requests": "off",
    }
    flags = defaults | flags
    command = [*map(str, tool), str(rig.binary), "serve", str(folder)]
    command += [f"--{name}={value}" for name, value in flags.items()]
    log = rig.scratch / f"server-{next(LOG_NUMBERS)}-{flags['device']}.log"
    rig.logs.add(log)
    # The tools write numbers as the locale does.
    environment = os.environ | {"LC_ALL": "C"}
    with log.open("w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
    server = Server(rig, process, log)
    try:
        server.wait_until_ready(start_seconds * rig.patience)
        yield server
    finally:
        server.kill()
