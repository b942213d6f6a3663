import json
import re
import shlex
import signal

import pytest
from harness import MODEL, Server, assert_fails, reference, tailrace

COMPLETION, CHAT = reference()["completion"], reference()["chat"]


def test_run_prints_the_answer_then_the_rates():
    result = tailrace("run", MODEL, COMPLETION["prompt"], "--max-tokens", 100)
    assert result.stdout == COMPLETION["text"] + "\n"
    assert re.search(r"prompt: 11 tokens at [\d.]+ tokens/s; answer: \d+ tokens at [\d.]+ tokens/s", result.stderr)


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


def test_bad_settings_fail_in_one_line(server):
    assert_fails(tailrace("serve", MODEL, "--port", server.port), "cannot listen", "--port")
    assert_fails(tailrace("run", MODEL, "a", env={"TAILRACE_ISA": "mmx"}), "`mmx`", "portable")
    assert_fails(tailrace("run", MODEL, "a", "--context", 9000), "--context 9000", "8192")
    assert_fails(tailrace("run", MODEL, "a", "--temperature", -1), "temperature")
