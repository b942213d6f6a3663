"""Unmodified boto3, and the container contract."""

import json

import pytest
from botocore.exceptions import ClientError
from harness import MODEL, Server, reference

COMPLETION, CHAT = reference()["completion"], reference()["chat"]
PROMPT = COMPLETION["prompt"]


def parts(server, body):
    body = body if isinstance(body, bytes) else json.dumps(body)
    reply = server.runtime().invoke_endpoint_with_response_stream(
        EndpointName="any", Body=body, ContentType="application/json"
    )
    assert reply["InvokedProductionVariant"] == "AllTraffic" and reply["ResponseMetadata"]["RequestId"]
    return reply["ContentType"], [event["PayloadPart"]["Bytes"].decode() for event in reply["Body"]]


def records(server, body):
    content_type, texts = parts(server, body)
    assert content_type == "text/event-stream"
    assert all(text.startswith("data: ") and text.index("\n") == len(text) - 2 for text in texts)
    return [json.loads(text[6:]) for text in texts if text != "data: [DONE]\n\n"]


def invoke(server, body, **options):
    body = body if isinstance(body, bytes) else json.dumps(body)
    return server.runtime().invoke_endpoint(**{"EndpointName": "any", "Body": body} | options)["Body"].read().decode()


def test_plain_text_streams_in_words_prompt_first(server):
    content_type, texts = parts(server, b"Today the weather is really nice and I am planning on")
    assert content_type.startswith("text/plain")
    assert "".join(texts) == PROMPT + COMPLETION["text"]
    assert len(texts) > 20 and all(text[-1].isspace() for text in texts[:-1])


def test_plain_text_is_the_same_on_every_route(server):
    assert invoke(server, PROMPT.encode(), ContentType="application/json") == PROMPT + COMPLETION["text"]
    reply = server.send("POST", "/invocations", PROMPT).getresponse()
    assert reply.chunked and reply.read().decode() == PROMPT + COMPLETION["text"]


def test_tgi_streams_unasked_and_agrees_with_its_whole_reply(server):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12, "details": True}}
    streamed, [whole] = records(server, body), json.loads(invoke(server, body))
    assert [record["token"]["id"] for record in streamed] == COMPLETION["ids"][:12]
    assert [record["token"] for record in streamed] == whole["details"]["tokens"]
    text = PROMPT + "".join(record["token"]["text"] for record in streamed)
    assert text == streamed[-1]["generated_text"] == whole["generated_text"]
    assert streamed[-1]["details"]["finish_reason"] == whole["details"]["finish_reason"] == "length"


def test_tgi_end_token_has_no_text(server):
    prompt = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"
    last = records(server, {"inputs": prompt, "parameters": {"max_new_tokens": 200, "details": True}})[-1]
    assert (last["token"]["id"], last["token"]["text"], last["token"]["special"]) == (2, "", True)
    assert last["details"]["finish_reason"] == "eos_token"


def test_tgi_keeps_its_stop_string(server):
    stop = COMPLETION["text"][9:14]
    [reply] = json.loads(invoke(server, {"inputs": PROMPT, "parameters": {"stop": [stop], "return_full_text": False}}))
    assert reply == {"generated_text": COMPLETION["text"][:14]}


def test_openai_bodies(server):
    body = {"messages": CHAT["messages"], "temperature": 0, "max_tokens": 100}
    assert "".join(record["choices"][0]["delta"]["content"] for record in records(server, body)) == CHAT["text"]
    assert json.loads(invoke(server, body))["choices"][0]["message"]["content"] == CHAT["text"]
    status, reply = server.call("POST", "/invocations", {"prompt": PROMPT, "temperature": 0})
    assert status == 200 and json.loads(reply)["usage"]["completion_tokens"] == 16
    assert COMPLETION["text"].startswith(json.loads(reply)["choices"][0]["text"])


@pytest.mark.parametrize("call", [invoke, parts])
@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"inputs": "cut', 400, "not valid JSON"),
        ({"inputs": "x", "parameters": {"top_p": 7}}, 422, "top_p"),
        ({"messages": CHAT["messages"], "temperature": -1}, 400, "temperature"),
        (b"word " * 9000, 400, "8192"),
    ],
    ids=["json", "tgi", "openai", "text"],
)
def test_a_refusal_arrives_as_a_model_error(server, call, body, status, cause):
    with pytest.raises(ClientError) as caught:
        call(server, body)
    error = caught.value.response
    assert (type(caught.value).__name__, error["ResponseMetadata"]["HTTPStatusCode"]) == ("ModelError", 424)
    assert error["OriginalStatusCode"] == status and cause in error["OriginalMessage"]


def test_a_named_endpoint_validates_as_aws_does():
    with Server(MODEL, "--name", "mill") as server:
        tiny = {"prompt": "a", "max_tokens": 1}
        assert json.loads(invoke(server, tiny, EndpointName="mill"))["model"] == "mill"
        for body, options, cause in [
            (tiny, {"EndpointName": "other"}, "Endpoint other of account"),
            (tiny, {"EndpointName": "mill", "CustomAttributes": "x" * 1025}, "1024"),
            (b"x" * 6_291_457, {"EndpointName": "mill"}, "6291456"),
        ]:
            with pytest.raises(ClientError, match=cause) as caught:
                invoke(server, body, **options)
            assert type(caught.value).__name__ == "ValidationError"
        assert server.call("POST", "/v1/completions", tiny | {"model": "other"})[0] == 404
