"""Responses, Messages and Converse, through their own clients: from a model, and through the gateway."""

import base64
import json
from collections import Counter
from functools import partial

import anthropic
import jsonschema
import numpy as np
import openai
import pytest
from agent_model import CITY, REPORT, TEMPLATE, THOUGHT, write_agent_model
from botocore.exceptions import ClientError
from harness import Server, wait_for
from scripted_server import ScriptedServer
from test_clients import call
from test_pictures import CASES, PICTURES, SEEING

KEY = "sk-agents-key"
QUESTION = [{"role": "user", "content": "Q"}]
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
ANTHROPIC_TOOL = {"name": "weather", "input_schema": CITY}
BEDROCK_TOOLS = {"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": CITY}}}]}
GREEDY = {"temperature": 0}


def cue(name):
    return {"extra_body": GREEDY | {"chat_template_kwargs": {"cue": f"<|{name}|>"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def model(folder):
    with Server(folder, "--log-format", "json") as server:
        yield server


@pytest.fixture(scope="module")
def gateways(model, folder):
    env = {"AWS_ENDPOINT_URL": model.url}
    with (
        Server("sagemaker://any", "--dialect", "openai", "--tokenizer", folder, env=env) as sagemaker,
        Server("sagemaker://any", "--dialect", "tgi", "--tokenizer", folder, env=env) as prompted,
        Server("bedrock://vendor.model-v1:0", env=env) as bedrock,
    ):
        yield {"sagemaker": sagemaker, "prompted": prompted, "bedrock": bedrock}


@pytest.fixture(params=["model", "sagemaker", "bedrock"])
def anywhere(request, model, gateways):
    return gateways.get(request.param, model)


@pytest.mark.parametrize("dialect", ["tgi", "lmi"])
@pytest.mark.parametrize("flags", [[], ["--no-stream"]])
def test_an_endpoint_that_only_continues_prompts_gains_tools(model, folder, dialect, flags):
    env = {"AWS_ENDPOINT_URL": model.url}
    with Server("sagemaker://any", "--dialect", dialect, "--tokenizer", folder, *flags, env=env) as gateway:
        ask = partial(gateway.openai().responses.create, model="m", tools=[FUNCTION], **GREEDY)
        thought, asked = ask(input=QUESTION).output
        assert (thought.content[0].text, asked.name, json.loads(asked.arguments)) == (
            THOUGHT,
            "weather",
            {"city": "Oslo"},
        )
        result = {"type": "function_call_output", "call_id": asked.call_id, "output": "sunny"}
        assert ask(input=[*QUESTION, thought, asked, result]).output_text == REPORT
        with pytest.raises(openai.BadRequestError, match="`tool_choice`.*--dialect openai"):
            ask(input=QUESTION, tool_choice="required")
        with pytest.raises(openai.BadRequestError, match="could call no tool"):
            ask(input=QUESTION, text={"format": {"type": "json_object"}})
        with pytest.raises(openai.BadRequestError, match="there are no `tools`"):
            ask(input=QUESTION, tools=[], tool_choice="required")
        with pytest.raises(openai.BadRequestError, match="at most 512 `tools`"):
            ask(input=QUESTION, tools=[FUNCTION | {"name": f"f{index}"} for index in range(513)])
        assert ask(input=QUESTION, tools=[]).output[0].content[0].text == THOUGHT


def test_answers_that_special_tokens_mark_are_refused_where_only_text_comes_back(model, tmp_path):
    marked = write_agent_model(tmp_path, special=["<think>", "</think>"])
    with Server(f"{model.url}/generate", "--tokenizer", marked) as gateway:
        status, message = gateway.refusal("/v1/responses", {"input": "Q", "tools": [FUNCTION]})
    assert status == 400 and "special tokens" in message and "--dialect openai" in message


def test_each_agent_library_finishes_a_streamed_tool_loop(model, gateways):
    keys = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    seen = call(
        model.url,
        "agents",
        "call_agents.py",
        model.url,
        *(gateways[it].url for it in ["sagemaker", "prompted"]),
        **keys,
    )
    assert [(loop["text"], loop["asked"]) for loop in seen] == [(REPORT, ["Oslo"])] * 15, seen
    # One more request asks for a thread, and is refused.
    paths = lambda: Counter(record["path"] for record in model.records())  # noqa: E731
    wait_for(lambda: (paths()["/v1/responses"], paths()["/v1/messages"]) == (6, 5))
    assert "is unknown" not in model.log


def test_boto3_finishes_a_streamed_tool_loop(anywhere):
    def ask(messages):
        stream = anywhere.bedrock().converse_stream(modelId="a.b-v1:0", messages=messages, toolConfig=BEDROCK_TOOLS)
        events = list(stream["stream"])
        starts = [event["contentBlockStart"]["start"] for event in events if "contentBlockStart" in event]
        deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
        return starts, deltas, events[-2]["messageStop"]["stopReason"], events[-1]["metadata"]["usage"]

    history = [{"role": "user", "content": [{"text": "Q"}]}]
    [start], deltas, reason, usage = ask(history)
    use = start["toolUse"] | {"input": json.loads("".join(it.get("toolUse", {}).get("input", "") for it in deltas))}
    assert "".join(it.get("reasoningContent", {}).get("text", "") for it in deltas) == THOUGHT
    assert (use["name"], use["input"], reason, usage["outputTokens"]) == ("weather", {"city": "Oslo"}, "tool_use", 9)

    result = {"toolUseId": use["toolUseId"], "content": [{"json": {"sky": "sunny"}}]}
    history += [
        {"role": "assistant", "content": [{"toolUse": use}]},
        {"role": "user", "content": [{"toolResult": result}]},
    ]
    _, deltas, reason, _ = ask(history)
    assert ("".join(delta["text"] for delta in deltas), reason) == (REPORT, "end_turn")


def test_one_conversation_is_one_prompt_in_every_api(model):
    """The model has a token for each character, and one for each word of its script."""
    function = {"name": "weather", "arguments": '{"city": "Rome"}'}
    chat = [
        {"role": "system", "content": "S"},
        *QUESTION,
        {"role": "assistant", "content": "T", "reasoning": "R", "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": "cold"},
        {"role": "user", "content": "U"},
    ]
    salt = {"cache_salt": "one prompt"} | GREEDY
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    count = model.post("/v1/chat/completions", {"messages": chat, "tools": tools} | salt)["usage"]["prompt_tokens"]
    # Only the same tokens are found in the cache, in blocks of 16.
    expected = (count, (count - 1) // 16 * 16)

    items = [
        *QUESTION,
        {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "T"}]},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "cold"}]},
        {"role": "user", "content": "U"},
    ]
    asked = {"model": "m", "instructions": "S", "input": items, "tools": [FUNCTION, {"type": "web_search"}]}
    usage = model.openai().responses.create(**asked, extra_body=salt).usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == expected
    assert model.openai().responses.input_tokens.count(**asked).input_tokens == count

    use = {"name": "weather", "input": {"city": "Rome"}}
    said = [{"type": "thinking", "thinking": "R", "signature": "x"}, {"type": "text", "text": "T"}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "cold", "cache_control": {"type": "ephemeral"}}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": [*said, {"type": "tool_use", "id": "c", **use}]},
        {"role": "user", "content": [result, {"type": "text", "text": "U"}]},
    ]
    asked = {"model": "m", "system": "S", "messages": messages, "tools": [ANTHROPIC_TOOL]}
    usage = model.anthropic().messages.create(**asked, max_tokens=1, extra_body=salt).usage
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens) == expected
    assert model.anthropic().messages.count_tokens(**asked).input_tokens == count

    said = [
        {"reasoningContent": {"reasoningText": {"text": "R"}}},
        {"text": "T"},
        {"toolUse": {"toolUseId": "c", **use}},
    ]
    messages = [
        {"role": "user", "content": [{"text": "Q"}]},
        {"role": "assistant", "content": said},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"text": "cold"}]}}, {"text": "U"}]},
    ]
    system = [{"text": "S"}, {"cachePoint": {"type": "default"}}]
    usage = model.bedrock().converse(
        modelId="m", system=system, messages=messages, toolConfig=BEDROCK_TOOLS, additionalModelRequestFields=salt
    )["usage"]
    assert (usage["inputTokens"] + usage["cacheReadInputTokens"], usage["cacheReadInputTokens"]) == expected


# Like DeepSeek's, it gathers all system messages at the start.
HOISTING = '{% for m in messages if m.role == "system" %}[{{ m.content }}]{% endfor %}' + TEMPLATE.replace(
    "for m in messages %}", 'for m in messages if m.role != "system" %}'
)


def messages_turn(server, history, turn):
    """As Claude Code asks: with a hash that changes in its system prompt, and with system messages in mid-chat."""
    system = [{"type": "text", "text": text} for text in [f"x-anthropic-billing-header: cch={turn:05x};", "Be brief."]]
    history.append({"role": "system", "content": f"Note {turn}."})
    options = {"max_tokens": 32_000, "tools": [ANTHROPIC_TOOL], "thinking": {"type": "adaptive", "display": "omitted"}}
    with server.anthropic().messages.stream(model="m", system=system, messages=history, **options) as stream:
        message = stream.get_final_message()
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": f"{turn} degrees"}
    history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    return message.usage.input_tokens + message.usage.cache_read_input_tokens, message.usage.cache_read_input_tokens


def responses_turn(server, history, turn):
    history.append({"role": "developer", "content": f"Note {turn}."})
    response = server.openai().responses.create(model="m", instructions="Be brief.", input=history, tools=[FUNCTION])
    result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": f"{turn} degrees"}
    history += [*response.output, result]
    return response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens


def assert_reads_only_new_tokens(server, take_turn, opening):
    history = [{"role": "user", "content": opening}]
    prompts, cached = zip(*(take_turn(server, history, turn) for turn in range(20)), strict=True)
    # A prompt's last token is the cue, which the next prompt lacks.
    assert list(cached[1:]) == [(count - 1) // 16 * 16 for count in prompts[:-1]]


@pytest.mark.parametrize("take_turn", [messages_turn, responses_turn])
def test_a_loop_of_20_turns_reads_only_each_turns_new_tokens(model, gateways, tmp_path, take_turn):
    assert_reads_only_new_tokens(model, take_turn, f"{take_turn.__name__} to the model")
    assert_reads_only_new_tokens(gateways["sagemaker"], take_turn, f"{take_turn.__name__} to the gateway")
    with Server(write_agent_model(tmp_path, HOISTING)) as hoisting:
        assert_reads_only_new_tokens(hoisting, take_turn, "Q")
        with Server(hoisting.url, "--tokenizer", tmp_path) as gateway:
            assert_reads_only_new_tokens(gateway, take_turn, "To the gateway")


def test_custom_and_namespace_tools_are_called_as_they_were_declared(model):
    responses = model.openai().responses
    patch = {
        "type": "custom",
        "name": "shell",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    [called] = responses.create(model="m", input="Q", tools=[patch], **cue("shell")).output
    assert (called.type, called.name, called.input) == ("custom_tool_call", "shell", 'ls "a"')

    def in_namespace(name):
        return {"type": "namespace", "name": name, "description": "About.", "tools": [FUNCTION]}

    more = {"type": "additional_tools", "role": "developer", "tools": [in_namespace("sky")]}
    [called] = responses.create(model="m", input=[more, *QUESTION], **cue("call")).output
    assert (called.name, called.namespace, called.arguments) == ("weather", "sky", '{"city": "Oslo"}')
    # Two namespaces have a tool of one name.
    choice = {"type": "function", "name": "weather", "namespace": "sea"}
    tools = [in_namespace("sky"), in_namespace("sea")]
    [called] = responses.create(model="m", input="Q", tools=tools, tool_choice=choice, **cue("call")).output
    assert (called.name, called.namespace) == ("weather", "sea")


def test_structured_output_in_every_api(anywhere):
    schema = {
        "type": "object",
        "properties": {"sky": {"enum": ["blue"]}},
        "required": ["sky"],
        "additionalProperties": False,
    }
    form, opening = {"type": "json_schema", "schema": schema}, {"model": "m", "extra_body": GREEDY}
    structure = {"type": "json_schema", "structure": {"jsonSchema": {"schema": json.dumps(schema)}}}
    texts = [
        anywhere.openai().responses.create(input="Q", text={"format": form | {"name": "a"}}, **opening).output_text,
        anywhere.anthropic()
        .messages.create(messages=QUESTION, max_tokens=99, output_config={"format": form}, **opening)
        .content[-1]
        .text,
        anywhere.bedrock().converse(
            modelId="m",
            messages=[{"role": "user", "content": [{"text": "Q"}]}],
            inferenceConfig=GREEDY,
            outputConfig={"textFormat": structure},
        )["output"]["message"]["content"][-1]["text"],
    ]
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


def test_a_picture_gets_the_prompt_that_transformers_makes_in_every_api():
    case = CASES[0]

    def content(text, image):
        encoded = lambda name: base64.b64encode((PICTURES / name).read_bytes()).decode()  # noqa: E731
        return [{"role": "user", "content": [image(encoded(it)) if "." in it else text(it) for it in case["parts"]]}]

    with Server(SEEING, "--prefix-cache", "off") as server:
        items = content(
            lambda text: {"type": "input_text", "text": text},
            lambda data: {"type": "input_image", "image_url": f"data:image/png;base64,{data}"},
        )
        asked = {"input": items, "max_output_tokens": 1, "top_logprobs": 2} | GREEDY
        reply = server.post("/v1/responses", asked)
        assert reply["usage"]["input_tokens"] == server.post("/v1/responses/input_tokens", asked)["input_tokens"]
        counts = [reply["usage"]["input_tokens"]]

        messages = content(
            lambda text: {"type": "text", "text": text},
            lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        )
        counts += [server.post("/v1/messages", {"messages": messages, "max_tokens": 1})["usage"]["input_tokens"]]
        with Server("bedrock://m", env={"AWS_ENDPOINT_URL": server.url}) as gateway:
            counts += [gateway.post("/v1/messages", {"messages": messages, "max_tokens": 1})["usage"]["input_tokens"]]
    assert counts == [len(case["prompt"])] * 3


def test_responses_gives_the_log_probabilities_of_a_chat(model):
    asked = {"top_logprobs": 2} | cue("report")["extra_body"]
    chat = model.post("/v1/chat/completions", {"messages": QUESTION, "logprobs": True} | asked)["choices"][0]
    [part] = model.post("/v1/responses", {"input": "Q"} | asked)["output"][0]["content"]
    # One is written with the digits of an f32, the other with those of an f64.
    ours, chats = (
        json.loads(json.dumps(scores), parse_float=np.float32)
        for scores in [part["logprobs"], chat["logprobs"]["content"][:3]]
    )
    assert ours == chats and part["text"] == REPORT


def test_thinking_comes_only_when_it_is_asked_for(model):
    def kinds(**options):
        asked = {"model": "m", "messages": QUESTION, "tools": [ANTHROPIC_TOOL], "max_tokens": 2000}
        return [
            getattr(block, "thinking", block.type)
            for block in model.anthropic().messages.create(**asked, **options).content
        ]

    assert kinds() == kinds(thinking={"type": "disabled"}) == ["tool_use"]
    assert kinds(thinking={"type": "enabled", "budget_tokens": 1024}) == [THOUGHT, "tool_use"]
    assert kinds(thinking={"type": "adaptive", "display": "omitted"}) == ["", "tool_use"]


def test_each_ending_has_its_name(model, folder):
    def ending(server, **options):
        message = server.anthropic().messages.create(model="m", messages=QUESTION, **{"max_tokens": 99} | options)
        return message.content[0].text, message.stop_reason, message.stop_sequence

    assert ending(model) == (REPORT, "end_turn", None)
    assert ending(model, max_tokens=1) == ("It is", "max_tokens", None)
    assert ending(model, stop_sequences=["nny"]) == ("It is su", "stop_sequence", "nny")
    with Server(folder, "--context", 11) as small:
        assert ending(small) == ("It is sunny", "model_context_window_exceeded", None)
    response = model.openai().responses.create(model="m", input="Q", max_output_tokens=2, **cue("report"))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.output_text) == ("incomplete", "It is sunny")


def test_arguments_that_are_no_json_do_not_break_the_anthropic_stream(model):
    asked = {"model": "m", "messages": QUESTION, "tools": [ANTHROPIC_TOOL], "max_tokens": 99} | cue("broken")
    with model.anthropic().messages.stream(**asked) as stream:
        assert stream.get_final_message().content[0].input == {"INVALID_JSON": '{"city": Oslo}'}


def test_a_chat_that_is_too_long_is_refused_as_agents_expect_or_truncated(anywhere):
    long = [{"role": "user", "content": "a" * 9000}]
    with pytest.raises(openai.BadRequestError) as refusal:
        anywhere.openai().responses.create(model="m", input=long)
    assert refusal.value.code == "context_length_exceeded"
    _, stream = anywhere.call("POST", "/v1/responses", {"input": long, "stream": True})
    assert json.loads(stream.split("data: ")[-1])["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="shorten the prompt"):
        list(anywhere.openai().responses.create(model="m", input=long, stream=True))
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        anywhere.anthropic().messages.create(model="m", messages=long, max_tokens=5)

    history = [*long, {"role": "assistant", "content": "A"}, *QUESTION]
    kept = anywhere.openai().responses.create(model="m", instructions="S", input=history, truncation="auto")
    assert kept.usage.input_tokens == len("(system S)(user Q)") + 1

    def step(output):
        called = {"type": "function_call", "call_id": output[0], "name": "weather", "arguments": "{}"}
        return [called, {"type": "function_call_output", "call_id": output[0], "output": output}]

    ask = partial(anywhere.openai().responses.create, model="m", tools=[FUNCTION], truncation="auto")
    loop, its_end = ask(input=QUESTION + step("a" * 9000) + step("b")), ask(input=QUESTION + step("b"))
    assert loop.usage.input_tokens == its_end.usage.input_tokens


def test_a_limit_counts_in_every_spelling_and_place(model):
    for path, chat in [("/v1/responses", {"input": "Q"}), ("/v1/messages", {"messages": QUESTION})]:
        for limit in [{"max_completion_tokens": 2}, {"n_predict": 2}, {"parameters": {"max_new_tokens": 2}}]:
            assert model.post(path, chat | limit)["usage"]["output_tokens"] == 2


def test_a_system_message_may_expire_or_set_the_effort_of_its_turn(model):
    def count(*messages):
        return model.post("/v1/messages/count_tokens", {"messages": messages})["input_tokens"]

    note, answer = {"role": "system", "content": "Note."}, {"role": "assistant", "content": "A"}
    passing = note | {"clear_at": "next_user_message"}
    assert count(*QUESTION, passing) == count(*QUESTION, note) > count(*QUESTION)
    assert count(*QUESTION, passing, answer, *QUESTION) == count(*QUESTION, answer, *QUESTION)
    effort = {"role": "system", "output_config": {"effort": "high"}}
    reply = model.post("/v1/messages", {"messages": [*QUESTION, effort], "max_tokens": 9})
    assert reply["content"][0]["thinking"] == THOUGHT


def test_bedrock_is_sent_no_call_without_tools_and_no_wish_that_it_would_drop():
    called = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    history = [*QUESTION, called, {"type": "function_call_output", "call_id": "c", "output": "sunny"}]
    with ScriptedServer() as far, Server("bedrock://m", env={"AWS_ENDPOINT_URL": far.url}) as gateway:
        gateway.call("POST", "/v1/responses", {"input": history, "tools": [FUNCTION], "tool_choice": "none"})
        blocks = [block for message in far.seen[0]["body"]["messages"] for block in message["content"]]
        assert all(list(block) == ["text"] for block in blocks) and blocks[-1] == {"text": "sunny"}
        thinking = {"messages": QUESTION, "max_tokens": 9, "thinking": {"type": "enabled", "budget_tokens": 1024}}
        assert gateway.refusal("/v1/messages", thinking)[0] == 400 and len(far.seen) == 1


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/responses", {"input": "Q", "previous_response_id": "resp_1"}, "`previous_response_id` is not supported"),
        ("/v1/responses", {"input": "Q", "conversation": "c"}, "`conversation`"),
        ("/v1/responses", {"prompt": {"id": "p"}}, "`prompt`"),
        ("/v1/responses", {"input": "Q", "background": True}, "`background`"),
        ("/v1/responses", {"input": [{"type": "item_reference", "id": "a"}]}, "`item_reference`"),
        ("/v1/responses", {"input": [*QUESTION, {"type": "function_call", "name": "f"}]}, "`input[1]`"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "`input_file`"),
        ("/v1/responses", {"input": []}, "empty"),
        ("/v1/responses", {"input": "Q", "tools": [{"type": "apply_patch"}]}, "`apply_patch`"),
        ("/v1/responses", {"input": "Q", "tools": [{"type": "namespace", "name": "a" * 999, "tools": []}]}, "256"),
        ("/v1/messages", {"messages": [{"role": "user"}], "max_tokens": 1}, "`content`"),
        ("/v1/responses", {"input": "Q", "tool_choice": {"type": "web_search"}}, "`tool_choice`"),
        ("/v1/responses", "{", "not valid JSON"),
        ("/v1/messages", {"messages": QUESTION}, "`max_tokens` is required"),
        ("/v1/messages", {"messages": [{"role": "robot", "content": "Q"}], "max_tokens": 1}, "`messages[0].role`"),
        (
            "/v1/messages",
            {"messages": QUESTION, "max_tokens": 1, "tools": [{"type": "bash_20250124"}]},
            "`bash_20250124`",
        ),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 1, "container": "c"}, "`container`"),
        ("/v1/messages", {"messages": QUESTION, "max_tokens": 1, "thread": {"type": "create"}}, "`thread`"),
        ("/v1/messages/count_tokens", {"messages": []}, "at least one message"),
        ("/v1/messages", "[]", "body"),
        ("/model/m/converse", {"messages": [{"role": "user", "content": [{"video": {}}]}]}, "`video`"),
        ("/model/m/converse-stream", {"messages": [], "guardrailConfig": {"a": "b"}}, "`guardrailConfig`"),
    ],
)
def test_a_bad_request_is_refused_by_name_in_the_shape_of_its_api(model, path, body, cause):
    reply = model.send("POST", path, body).getresponse()
    error = json.loads(reply.read())
    if path.startswith("/model/"):
        assert reply.headers["x-amzn-errortype"] == "ValidationException" and cause in error["message"]
    else:
        assert error.get("type") == ("error" if "messages" in path else None)
        assert error["error"]["type"] == "invalid_request_error" and cause in error["error"]["message"]
    assert reply.status == 400


def test_each_client_gives_the_key_in_its_own_way(folder, monkeypatch):
    body = {"model": "named", "messages": QUESTION, "max_tokens": 5}
    converse = {"modelId": "named", "messages": [{"role": "user", "content": [{"text": "Q"}]}]}
    with Server(folder, "--api-key", KEY, "--name", "named") as server:
        for headers in ({"x-api-key": KEY}, {"Authorization": f"Bearer {KEY}", "x-api-key": "unused"}):
            assert server.post("/v1/messages?beta=true", body, headers)["type"] == "message"
        assert server.anthropic(KEY).messages.create(**body).content[0].text == REPORT
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic("wrong").messages.create(**body)
        with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
            server.anthropic(KEY).messages.create(**body | {"model": "other"})
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            server.openai(KEY).responses.retrieve("resp_1")

        signed = server.bedrock(aws_access_key_id="any", aws_secret_access_key=KEY)
        assert signed.converse(**converse)["usage"]["totalTokens"] > 0
        # The signature covers a path with escaped characters.
        with pytest.raises(signed.exceptions.ResourceNotFoundException):
            signed.converse(**converse | {"modelId": "arn:aws:bedrock:us-east-1::foundation-model/a.b-v1:0"})
        with pytest.raises(ClientError, match="AccessDeniedException"):
            server.bedrock().converse(**converse)
        monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", KEY)
        with Server("bedrock://named", env={"AWS_ENDPOINT_URL": server.url}) as gateway:
            assert gateway.post("/v1/messages", body)["usage"]["output_tokens"] == 5
