"""Measures the CPU time and the memory that a server or a command spends on a job."""

import json
import resource
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from servers import TAILRACE, peak_memory, serving, status_bytes


class Cost(NamedTuple):
    cpu_seconds: float
    # For a server, the rise of its peak during the job.
    peak_bytes: int


class Failed(Exception):
    """The job was not done, so its cost means nothing."""


def require(is_done: object, fault: str) -> None:
    if not is_done:
        raise Failed(fault)


def fetch(url: str, body: bytes | None = None, content_type: str = "application/json") -> bytes:
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, body, {"Content-Type": content_type}), timeout=60
        ) as it:
            return bytes(it.read())
    except urllib.error.HTTPError as error:
        raise Failed(f"status {error.code}: {error.read()[:300]!r}") from error
    except TimeoutError as error:
        raise Failed("no reply in 60 s") from error


def post(url: str, body: object) -> Any:
    return json.loads(fetch(url, json.dumps(body).encode()))


def cpu_seconds(pid: int) -> float:
    """The clock is Linux's `clock_getcpuclockid(pid)`, which also counts the threads that have ended."""
    return time.clock_gettime(~pid << 3 | 2)


def of_server(model: Path, job: Callable[[str], object], *flags: str | Path) -> Cost:
    """`job` takes the URL of a new server. Start-up is not counted."""
    with serving([TAILRACE, "serve", model, "--threads", 1, *flags]) as server:
        seconds, memory = cpu_seconds(server.pid), status_bytes(server.pid, "VmHWM")
        job(server.url)
        return Cost(cpu_seconds(server.pid) - seconds, status_bytes(server.pid, "VmHWM") - memory)


def of_request(model: Path, route: str, body: object, *flags: str | Path) -> Cost:
    def job(url: str) -> None:
        # A stream that fails has already sent its status.
        require(b'"error":{' not in (reply := fetch(url + route, sent)), f"the reply ends in {reply[-300:]!r}")

    sent = json.dumps(body).encode()
    return of_server(model, job, *flags)


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def of_command(*arguments: object) -> Cost:
    before, command = children_seconds(), [str(it) for it in (TAILRACE, *arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        memory = peak_memory(process)
    require(not process.returncode, f"{command} failed")
    return Cost(children_seconds() - before, memory)
