"""However an answer is cut, each API's stream and whole reply are what that API's own client says they must be.

A scripted endpoint sends one answer to the gateway, cut at seeded places, with its calls' parts in any order.
"""

import json
import random

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from botocore.eventstream import EventStreamBuffer
from botocore.exceptions import EventStreamError
from botocore.validate import validate_parameters
from harness import Server
from openai.types.responses import Response, ResponseStreamEvent
from scripted_server import Script, ScriptedServer

SEEDS = range(25)
REASONING, TEXT = 'Hm, "é" \\ 🙂\n\n', "data: [DONE]\r\n\r\n\u2028{ok}"
CALLS = [("weather", {"city": 'O"s}lo', "at": {"day": [1, 2]}}), ("clock", {}), ("shell", {"input": "ls 🙂\n"})]
USAGE = {"prompt_tokens": 40, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 32}}
QUESTION = [{"role": "user", "content": "Q"}]
TOOLS = [
    {"type": "function", "name": "weather"},
    {"type": "function", "name": "clock"},
    {"type": "custom", "name": "shell"},
]


def cut(rng, text):
    ends = sorted(rng.sample(range(1, len(text)), rng.randrange(len(text) - 1 or 1)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def deltas(rng):
    yield from ({"reasoning": part} for part in cut(rng, REASONING))
    yield from ({"content": part} for part in cut(rng, TEXT))
    left = {index: cut(rng, json.dumps(arguments)) for index, (_, arguments) in enumerate(CALLS)}
    num_begun = 0
    while left:
        index = rng.choice([it for it in left if it <= num_begun])
        if index == num_begun:
            num_begun += 1
            yield {"tool_calls": [{"index": index, "id": f"id{index}", "function": {"name": CALLS[index][0]}}]}
            continue
        yield {"tool_calls": [{"index": index, "function": {"arguments": left[index].pop(0)}}]}
        left = {index: parts for index, parts in left.items() if parts}


def answer(seed, ending=None):
    records = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas(random.Random(seed))]
    ending = ending or {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}], "usage": USAGE}
    return Script(records=[(0, record) for record in [*records, ending]])


@pytest.fixture(scope="module")
def far():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(far):
    with Server(far.url) as server:
        yield server


def each_seed(far):
    for seed in SEEDS:
        far.script = lambda _, seed=seed: answer(seed)
        yield seed


def events_of(server, path, body):
    """Each of which must be named after its type."""
    records = server.call("POST", path, body | {"stream": True})[1].removesuffix("\n\n").split("\n\n")
    named = [record.removeprefix("event: ").split("\ndata: ") for record in records]
    assert all(json.loads(data)["type"] == name for name, data in named)
    return [json.loads(data) for _, data in named]


def test_responses(far, gateway):
    def summary(response):
        thought, message, *calls = response.output
        said = [
            (it.call_id, it.name, json.loads(it.arguments) if it.name != "shell" else {"input": it.input})
            for it in calls
        ]
        usage = response.usage
        counts = (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens, usage.total_tokens)
        return thought.content[0].text, message.content[0].text, said, counts, response.status

    calls = [(f"id{index}", *call) for index, call in enumerate(CALLS)]
    expected, asked = (
        (REASONING, TEXT, calls, (40, 32, 9, 49), "completed"),
        {"model": "m", "input": "Q", "tools": TOOLS},
    )
    adapter, client = pydantic.TypeAdapter(ResponseStreamEvent), gateway.openai()
    for seed in each_seed(far):
        assert summary(Response.model_validate(gateway.post("/v1/responses", asked))) == expected, seed
        with client.responses.stream(**asked) as stream:
            assert summary(stream.get_final_response()) == expected, seed

        events = [adapter.validate_python(event) for event in events_of(gateway, "/v1/responses", asked)]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        # Items come one after the other, and each one's deltas add up to it.
        order = [event.output_index for event in events if hasattr(event, "output_index")]
        joined = [
            "".join(it.delta for it in events if hasattr(it, "delta") and it.output_index == at) for at in range(5)
        ]
        assert order == sorted(order) and joined == [REASONING, TEXT, json.dumps(CALLS[0][1]), "{}", "ls 🙂\n"], seed
        assert [event.item for event in events if event.type == "response.output_item.done"] == events[
            -1
        ].response.output


def test_messages(far, gateway):
    def summary(message):
        thought, text, *calls = message.content
        counts = (message.usage.input_tokens, message.usage.cache_read_input_tokens, message.usage.output_tokens)
        said = [(call.name, call.input) for call in calls]
        return thought.thinking, bool(thought.signature), text.text, said, counts, message.stop_reason

    expected = (REASONING, True, TEXT, CALLS, (8, 32, 9), "tool_use")
    asked = {"model": "m", "messages": QUESTION, "max_tokens": 99}
    adapter, client = pydantic.TypeAdapter(RawMessageStreamEvent), gateway.anthropic()
    for seed in each_seed(far):
        assert summary(Message.model_validate(gateway.post("/v1/messages", asked))) == expected, seed
        with client.messages.stream(**asked) as stream:
            assert summary(stream.get_final_message()) == expected, seed
        events = [adapter.validate_python(event) for event in events_of(gateway, "/v1/messages", asked)]
        order = [event.index for event in events if hasattr(event, "index")]
        assert order == sorted(order) and (events[0].type, events[-1].type) == ("message_start", "message_stop")


def test_converse(far, gateway):
    client, asked = gateway.bedrock(), {"messages": [{"role": "user", "content": [{"text": "Q"}]}]}
    shapes = client.meta.service_model
    uses = [{"toolUse": {"toolUseId": f"id{at}", "name": name, "input": it}} for at, (name, it) in enumerate(CALLS)]
    content = [{"reasoningContent": {"reasoningText": {"text": REASONING}}}, {"text": TEXT}, *uses]
    usage = {
        "inputTokens": 8,
        "outputTokens": 9,
        "totalTokens": 49,
        "cacheReadInputTokens": 32,
        "cacheWriteInputTokens": 0,
    }
    for seed in each_seed(far):
        validate_parameters(gateway.post("/model/m/converse", asked), shapes.operation_model("Converse").output_shape)
        whole = client.converse(modelId="m", **asked)
        assert (whole["output"]["message"]["content"], whole["stopReason"], whole["usage"]) == (
            content,
            "tool_use",
            usage,
        )

        reply, rng, frames, events = (
            gateway.send("POST", "/model/m/converse-stream", asked).getresponse(),
            random.Random(seed),
            EventStreamBuffer(),
            [],
        )
        while part := reply.read(rng.randrange(1, 200)):
            frames.add_data(part)
            events += [{frame.headers[":event-type"]: json.loads(frame.payload)} for frame in frames]
        for event in events:
            validate_parameters(event, shapes.shape_for("ConverseStreamOutput"))
        parts = [event["contentBlockDelta"] for event in events if "contentBlockDelta" in event]
        of_block = [[it["delta"] for it in parts if it["contentBlockIndex"] == at] for at in range(5)]
        assert "".join(it["reasoningContent"]["text"] for it in of_block[0]) == REASONING
        assert "".join(it["text"] for it in of_block[1]) == TEXT and events[-1]["metadata"]["usage"] == usage
        inputs = [json.loads("".join(it["toolUse"]["input"] for it in block)) for block in of_block[2:]]
        assert inputs == [arguments for _, arguments in CALLS], seed


def test_what_is_sent_to_bedrock_fits_its_service_model(far):
    function = {"name": "weather", "description": "", "parameters": {"type": "object"}}
    made = [{"id": f"id{at}", "function": {"name": "weather", "arguments": it}} for at, it in enumerate(["{}", '{"a'])]
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,R0lG"}}
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": [picture, {"type": "text", "text": "Q"}]},
        {"role": "assistant", "content": "\n", "tool_calls": made},
        *({"role": "tool", "tool_call_id": call["id"], "content": "R"} for call in made),
        {"role": "system", "content": "Later."},
    ]
    asked = {"messages": messages, "tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    said = {"role": "assistant", "content": [{"text": "A"}]}
    usage = {"inputTokens": 1, "outputTokens": 2, "totalTokens": 10, "cacheWriteInputTokens": 7}
    far.script = lambda _: Script(whole={"output": {"message": said}, "stopReason": "max_tokens", "usage": usage})
    with Server(
        "bedrock://arn:aws:bedrock:us-east-1::foundation-model/a.b", "--no-stream", env={"AWS_ENDPOINT_URL": far.url}
    ) as gateway:
        reply = gateway.post("/v1/chat/completions", asked | {"max_tokens": 2, "top_p": 0.9, "stop": "x"})
        assert gateway.refusal("/v1/chat/completions", asked | {"top_k": 3})[1].count("`top_k`") == 1
        shape = gateway.bedrock().meta.service_model.operation_model("Converse").input_shape
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["prompt_tokens"]) == ("length", 8)
    sent = far.seen[-1]
    validate_parameters(sent["body"] | {"modelId": "a.b"}, shape)
    assert sent["path"] == "/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A%3Afoundation-model%2Fa.b/converse"
    assert "/us-east-1/bedrock/aws4_request" in sent["headers"]["Authorization"]
    assert sent["body"]["inferenceConfig"] == {"maxTokens": 2, "topP": 0.9, "stopSequences": ["x"]}
    kinds = [(it["role"], [next(iter(block)) for block in it["content"]]) for it in sent["body"]["messages"]]
    assert kinds == [
        ("user", ["image", "text"]),
        ("assistant", ["toolUse"] * 2),
        ("user", ["toolResult", "toolResult", "text"]),
    ]


def test_a_stream_that_fails_raises_in_each_client(far, gateway):
    far.script = lambda _: answer(1, {"error": {"message": "the engine died"}})
    with pytest.raises(openai.APIError, match="the engine died"):
        list(gateway.openai().responses.create(model="m", input="Q", stream=True))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    *_, failed = map(adapter.validate_python, events_of(gateway, "/v1/responses", {"input": "Q"}))
    assert (failed.type, failed.response.error.code) == ("response.failed", "server_error")
    with pytest.raises(anthropic.APIStatusError, match="the engine died.*api_error"):
        list(gateway.anthropic().messages.create(model="m", messages=QUESTION, max_tokens=9, stream=True))
    with pytest.raises(EventStreamError, match="modelStreamErrorException.*the engine died"):
        list(
            gateway.bedrock().converse_stream(modelId="m", messages=[{"role": "user", "content": [{"text": "Q"}]}])[
                "stream"
            ]
        )


def test_a_stream_is_kept_alive_while_a_call_is_held_back(far, gateway):
    def part(function):
        return {"choices": [{"index": 0, "delta": {"tool_calls": [{"index": 0, "function": function}]}}]}

    parts = [part({"name": "shell", "arguments": '{"input": "'}), *[part({"arguments": "a"})] * 2]
    end = [part({"arguments": '"}'}), {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}]
    far.script = lambda _: Script(records=list(zip([0, 4, 8, 11, 11], parts + end, strict=True)))
    asked = {
        "/v1/responses": {"input": "Q", "tools": TOOLS, "stream": True},
        "/v1/messages": {"messages": QUESTION, "max_tokens": 9, "stream": True},
        "/model/m/converse-stream": {"messages": [{"role": "user", "content": [{"text": "Q"}]}]},
    }
    sent = [gateway.send("POST", path, body) for path, body in asked.items()]
    responses, messages, converse = (connection.getresponse().read().decode("latin-1") for connection in sent)
    assert responses.count("event: response.in_progress") == 2 and messages.count("event: ping") == 1
    assert converse.count('{"input":""}') == 1
