"""Reads the manual's examples, and follows them as a user would."""

import contextlib
import json
import os
import re
import signal
import socket
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import BINARY, MODEL, ROOT, free_port, wait_for

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

FENCED = re.compile(r"^(?P<excuse><!-- not run: .+? -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S)
SERVER_LINE = re.compile(r"^((?:\w+=\S+ +)*tailrace (?:serve|local)\b.*)$", re.M)
DEFAULT_PORTS = {"serve": 8080, "local": 4567}

# The manual names models that are too large for a test. The first pattern that matches gives a small one in its place.
STAND_INS = [
    (r"Qwen/Qwen3-VL-[\w.-]+", "HuggingFaceTB/SmolVLM-256M-Instruct"),
    (r"Qwen/Qwen3-Embedding-[\w.-]+", "sentence-transformers/all-MiniLM-L6-v2"),
    (r"Qwen/Qwen3-Reranker-[\w.-]+", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    (r"Qwen/Qwen3[\w.-]+|HuggingFaceTB/SmolLM2-[\w.-]+", MODEL),
]
MODEL_HIDDEN_SIZE = 576
# An example that names a folder such as ./sql-lora expects the reader to have an adapter there.
ADAPTER_FOLDER = re.compile(r"\./\w+-lora\b")


@dataclass
class Example:
    language: str
    code: str
    is_excused: bool


def examples(page):
    """The page's blocks of shell and of Python, with each shell command on one line."""
    for block in FENCED.finditer(page.read_text()):
        if block["language"] == "sh":
            yield Example("sh", block["code"].replace("\\\n", ""), bool(block["excuse"]))
        elif block["language"] == "python":
            yield Example("python", block["code"], bool(block["excuse"]))


def prose(page):
    return FENCED.sub("", page.read_text())


def write_adapter(folder):
    """Writes a LoRA adapter for MODEL as PEFT saves one, with an update of rank 1 to a single layer."""
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": MODEL, "r": 1, "lora_alpha": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": ["q_proj"]}))

    layer = "base_model.model.model.layers.0.self_attn.q_proj"
    values = struct.pack("<f", 0.01) * MODEL_HIDDEN_SIZE
    size = len(values)
    tensors = {
        f"{layer}.lora_A.weight": {"dtype": "F32", "shape": [1, MODEL_HIDDEN_SIZE], "data_offsets": [0, size]},
        f"{layer}.lora_B.weight": {"dtype": "F32", "shape": [MODEL_HIDDEN_SIZE, 1], "data_offsets": [size, 2 * size]},
    }
    header = json.dumps(tensors).encode()
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + values * 2)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Reader:
    """Someone with one shell and one Python, who starts servers in other terminals."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder
        self.monkeypatch = monkeypatch
        self.ports = {command: free_port() for command in DEFAULT_PORTS}
        self.servers = {}
        self.python_names = {"__name__": "__main__"}

        # An HTTP error fails the example, and a proxy that nobody runs keeps curl on loopback.
        nowhere = f"http://127.0.0.1:{free_port()}"
        (folder / ".curlrc").write_text(f"fail-with-body\nproxy = {nowhere}\nnoproxy = 127.0.0.1,localhost\n")
        monkeypatch.setenv("CURL_HOME", str(folder))
        monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
        monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
        monkeypatch.setenv("PATH", str(ROOT / "target/test-venv/bin"), prepend=os.pathsep)
        monkeypatch.setenv("PATH", str(Path(BINARY).parent), prepend=os.pathsep)
        (folder / "work").mkdir()
        monkeypatch.chdir(folder / "work")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.python_names.clear()
        for command in list(self.servers):
            self.stop(command)

    def follow(self, example):
        code = example.code
        for pattern, stand_in in STAND_INS:
            code = re.sub(pattern, stand_in, code)
        for command, port in DEFAULT_PORTS.items():
            code = code.replace(f":{port}", f":{self.ports[command]}")
        for folder in ADAPTER_FOLDER.findall(code):
            write_adapter(Path(folder))

        if example.language == "python":
            exec(code, self.python_names)
            return
        for part in SERVER_LINE.split(code):
            if SERVER_LINE.fullmatch(part):
                self.start(part)
            elif part.strip():
                self.run(part)

    def run(self, commands):
        """Runs shell commands, and keeps the variables that they set."""
        variables = self.folder / "variables"
        script = f"set -a -e -o pipefail\n{commands}\nenv -0 > {variables}"
        result = subprocess.run(
            ["bash", "-c", script], stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=900
        )
        assert result.returncode == 0, f"{commands}\n{result.stdout}\n{result.stderr}"
        now = dict(entry.split("=", 1) for entry in variables.read_text().split("\0") if entry)
        for name in os.environ.keys() - now.keys():
            self.monkeypatch.delenv(name)
        for name, value in now.items():
            self.monkeypatch.setenv(name, value)

    def start(self, line):
        """Starts a server in place of the last of its kind, and waits until it answers."""
        command = re.search(r"tailrace (serve|local)", line)[1]
        self.stop(command)
        port = self.ports[command]
        log = self.folder / f"{command}.log"
        in_foreground = re.sub(r"\s&\s*(#.*)?$", "", line)
        with log.open("w") as output:
            server = self.servers[command] = subprocess.Popen(
                ["bash", "-c", f"exec env TAILRACE_PORT={port} {in_foreground}"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def is_ready():
            return "Try: " in log.read_text() if command == "serve" else is_listening(port)

        wait_for(lambda: is_ready() or server.poll() is not None, seconds=900)
        assert server.poll() is None, f"{line}\n{log.read_text()}"

    def stop(self, command):
        if server := self.servers.pop(command, None):
            with contextlib.suppress(ProcessLookupError):
                server.send_signal(signal.SIGTERM)
            server.wait(timeout=60)
