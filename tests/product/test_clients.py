"""Unmodified outside clients, each in its own environment, and the examples."""

import json
import os
import subprocess
import sys

import pytest
from fake_sagemaker import ROLE, FakeSageMaker, part
from harness import MODEL, ROOT, Server, reference
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

COMPLETION, CHAT = reference()["completion"], reference()["chat"]
PROMPT, QUESTION = COMPLETION["prompt"], CHAT["messages"][0]["content"]
CLIENTS = ROOT / "tests/clients"
NODE = ["node", "--require", CLIENTS / "loopback.cjs"]
GUARDED_PYTHON = [
    sys.executable,
    "-c",
    "import loopback, runpy, sys; runpy.run_path(sys.argv.pop(1), None, '__main__')",
]
EXAMPLES = {
    "python": [*GUARDED_PYTHON, ROOT / "examples/stream.py", "any"],
    "javascript": [*NODE, ROOT / "examples/stream.mjs", "any"],
    # scripts/test builds it with the Rust tests.
    "rust": [ROOT / "target/checked/release/examples/stream", "sagemaker://any"],
}


def run(url, *command, **variables):
    paths = {"PYTHONPATH": str(CLIENTS), "NODE_PATH": str(ROOT / "examples/node_modules")}
    environment = os.environ | paths | {"AWS_ENDPOINT_URL": url} | variables
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, timeout=300)


def call(url, venv, script, *arguments, **variables):
    result = run(url, ROOT / f"target/clients/{venv}/bin/python", CLIENTS / script, *arguments, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def assert_all_are_the_completion(texts):
    assert len(set(texts)) == 1 and len(texts[0]) > 30 and COMPLETION["text"].startswith(texts[0]), texts


@pytest.mark.parametrize("venv", ["litellm", "litellm-1.83"])
def test_litellm(server, venv):
    texts = call(server.url, venv, "call_litellm.py", server.url, PROMPT)
    # It trims the start of a stream.
    assert_all_are_the_completion([" " + text.lstrip() for text in texts["sagemaker"]])
    expected = server.openai().chat.completions.create(
        model="any", messages=[{"role": "user", "content": PROMPT}], max_tokens=12, temperature=0
    )
    assert texts["sagemaker_chat"] == [expected.choices[0].message.content] * 4


def test_langchain():
    with Server(MODEL, "--dialect", "lmi") as server:
        assert_all_are_the_completion(call(server.url, "litellm", "call_langchain.py", PROMPT))


def test_the_sagemaker_sdk(server, tmp_path):
    settings = tmp_path / "sagemaker.yaml"
    settings.write_text('{SchemaVersion: "1.0", SageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}}')
    texts = call(server.url, "sagemaker", "call_sagemaker.py", PROMPT, SAGEMAKER_USER_CONFIG_OVERRIDE=str(settings))
    assert_all_are_the_completion(texts)


def test_the_javascript_sdk_unstreamed(server):
    result = run(server.url, *NODE, CLIENTS / "call_sdk.cjs", QUESTION)
    assert result.stdout == CHAT["text"] + "\n", result.stderr


def test_inference_client(server):
    client = InferenceClient(server.url, token="unused")
    whole = client.text_generation(PROMPT, max_new_tokens=12, details=True, return_full_text=False)
    streamed = list(client.text_generation(PROMPT, max_new_tokens=12, details=True, stream=True))
    assert_all_are_the_completion([whole.generated_text, "".join(it.token.text for it in streamed)])
    assert [it.token.id for it in streamed] == [it.id for it in whole.details.tokens] == COMPLETION["ids"][:12]
    assert client.chat_completion(CHAT["messages"], temperature=0).choices[0].message.content == CHAT["text"]
    chunks = client.chat_completion(CHAT["messages"], temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == CHAT["text"]
    own = InferenceClient(server.url, provider="hf-inference", token="hf_unused")
    assert own.get_endpoint_info()["max_total_tokens"] == 8192 and own.health_check()
    with pytest.raises(ValidationError, match="top_p"):
        client.text_generation(PROMPT, top_p=7)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_streams_and_survives_any_cut(server, example):
    result = run(server.url, *EXAMPLES[example], QUESTION)
    assert (result.returncode, result.stdout) == (0, CHAT["text"] + "\n"), result.stderr
    first = 'data: {"choices": [{"delta": {"content": "café"}}]}\n\n'.encode()
    last = b'data: {"choices": [{"delta": {"content": "!"}, "finish_reason": "stop"}]}'
    with FakeSageMaker([part(bytes([byte])) for byte in first + last], [part(first)]) as far:
        assert run(far.url, *EXAMPLES[example], "Hi").stdout == "café!\n"
        cut = run(far.url, *EXAMPLES[example], "Hi")
        assert cut.returncode != 0 and cut.stdout.strip() == "café"


def test_the_javascript_example_assumes_a_role():
    with FakeSageMaker([part('{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}]}')]) as far:
        result = run(far.url, *EXAMPLES["javascript"], "Hi", ROLE)
        assert result.stdout == "Hi\n", result.stderr
        assert "Credential=ASSUMED/" in far.calls[0].headers["Authorization"]


def test_the_guards_refuse_any_other_host():
    # Another address of the loopback interface, so that nothing leaves the machine if a guard fails.
    for example in ("python", "javascript"):
        result = run("http://127.0.0.2:9", *EXAMPLES[example], "Hi", AWS_MAX_ATTEMPTS="1", NO_PROXY="*", no_proxy="*")
        assert "a client tried to reach 127.0.0.2" in result.stderr
