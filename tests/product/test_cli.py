import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess

import pytest
from harness import BINARY, MODEL, Server, assert_fails, reference, tailrace

COMPLETION, CHAT = reference()["completion"], reference()["chat"]


def test_run_prints_the_answer_then_the_rates():
    result = tailrace("run", MODEL, COMPLETION["prompt"], "--max-tokens", 100)
    assert result.stdout == COMPLETION["text"] + "\n"
    assert re.search(r"prompt: 11 tokens at [\d.]+ tokens/s; answer: \d+ tokens at [\d.]+ tokens/s", result.stderr)
    assert "answer: 1 token," in tailrace("run", MODEL, COMPLETION["prompt"], "--max-tokens", 1).stderr


def test_chat_from_standard_input_as_windows_writes_it():
    question = f"\ufeff{CHAT['messages'][0]['content']}\r\n"
    reply = json.loads(tailrace("run", MODEL, "-", "--chat", "--json", input=question).stdout)
    assert (reply["text"], reply["prompt_tokens"]) == (CHAT["text"], len(CHAT["prompt_ids"]))


@pytest.mark.parametrize("context", [8, 8192])
def test_the_line_to_try_works_and_an_interrupt_ends_the_server(context):
    with Server(MODEL, "--context", context) as server:
        words = shlex.split(server.log.split("Try: ")[1])
        status, reply = server.call("POST", words[1].removeprefix(server.url), words[-1])
        assert status == 200 and json.loads(reply)["usage"]["completion_tokens"] > 0
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(timeout=60) == 0


def test_bash_completes_a_flag():
    script = tailrace("completions", "bash").stdout
    typed = 'COMP_WORDS=(tailrace serve --tens); COMP_CWORD=2; _tailrace tailrace --tens serve; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash"], input=f"{script}\n{typed}", text=True) == "--tensor-parallel\n"


def test_bad_settings_fail_in_one_line(server):
    assert_fails(tailrace("serve", MODEL, "--port", server.port), "cannot listen", "--port")
    assert_fails(tailrace("run", MODEL, "a", env={"TAILRACE_ISA": "mmx"}), "`mmx`", "portable")
    assert_fails(tailrace("run", MODEL, "a", "--context", 9000), "--context 9000", "8192")
    assert_fails(tailrace("run", MODEL, "a", "--temperature", -1), "temperature")


def test_a_chat_has_line_editing_and_outlives_an_interrupt():
    pid, terminal = pty.fork()
    if pid == 0:
        os.execve(BINARY, [BINARY, "run", MODEL], os.environ | {"TERM": "xterm"})

    def exchange(keys, until):
        os.write(terminal, keys.encode())
        seen = b""
        while not re.search(until, seen.decode(errors="ignore"), re.DOTALL):
            assert select.select([terminal], [], [], 120)[0], seen
            seen += os.read(terminal, 4096)
        return seen.decode(errors="ignore")

    try:
        exchange("", ">>> ")
        exchange("Write a story of 2000 words.\r", r"\n.*( \w+){8}")
        assert len(exchange("\x03", ">>> ")) < 300
        exchange("half a line\x03", r"\n.*>>> ")
        exchange("/clear\r", r"\n.*>>> ")
        # Ctrl-A goes to the start of the line.
        question = CHAT["messages"][0]["content"]
        assert CHAT["text"] in exchange(f"{question[4:]}\x01{question[:4]}\r", r"\n.*\n.*>>> ")
        os.write(terminal, b"\x04")
        assert os.waitpid(pid, 0)[1] == 0
    finally:
        os.close(terminal)


def test_a_chat_forgets_its_first_turns_when_the_context_is_full():
    result = tailrace("run", MODEL, "--context", 96, "--max-tokens", 20, input="Name a colour.\n" * 5 + "word " * 99)
    assert result.returncode == 0 and "first turns are forgotten" in result.stderr and "shorten" in result.stderr
