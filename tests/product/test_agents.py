"""What agent clients send, through the openai package, to a model that follows a script."""

import datetime
import enum
import json
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from harness import Server, wait_for
from parrot import write_parrot

# Like Llama 3.2's, it takes one call a turn. Like Qwen3's, it drops the roles that it does not know.
TEMPLATE = """{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}
{%- for m in messages if m.role in ["system", "user", "assistant", "tool"] %}({{ m.role }} {{ m.content }}
{%- for call in m.tool_calls or [] %}{{ raise_exception("one call") if loop.length > 1 }}
{{- "<tool_call>" ~ call.function | tojson ~ "</tool_call>" }}{% endfor %}){% endfor %}
{{- "<think></think>" if enable_thinking is false else cue }}"""
SCRIPTS = [
    ["<|sum|>", "<think>", "Two and two.", "</think>", "Four.", " And two more."],
    ["<|wrong|>", "Well.\n<tool_call>", '\n{"name": "weather", "arguments": ', '{"town": 7}', "}\n</tool_call>"],
    ["<|right|>", '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'],
    ["<|shell|>", '<tool_call>\n{"name": "shell", "arguments": {"input": "ls ', '\\"a\\""}}\n</tool_call>'],
    ["<|twice|>", "[1, 1]"],
]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = [{"role": "user", "content": "Q"}]


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with Server(write_parrot(tmp_path_factory.mktemp("parrot"), TEMPLATE, SCRIPTS), "--name", "parrot") as server:
        yield server


def chat(server, cue, messages=QUESTION, extra=(), **options):
    options = {"model": "parrot", "temperature": 0, "max_tokens": 500} | options
    body = {"chat_template_kwargs": {"cue": f"<|{cue}|>"}, **dict(extra)}
    return server.openai().chat.completions.create(messages=messages, extra_body=body, **options)


def say(server, cue, **options):
    return chat(server, cue, **options).choices[0].message


def prompt(server, messages, **options):
    """What the model was given, but for its first character."""
    scores = chat(server, "sum", messages, {"prompt_logprobs": 0}, max_tokens=1, **options).prompt_logprobs
    return "".join(token["decoded_token"] for position in scores[1:] for token in position.values())


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_a_developer_reaches_the_model_and_an_unknown_role_is_refused(parrot):
    assert prompt(parrot, [{"role": "developer", "content": "D"}, *QUESTION]) == "system D)(user Q)<|sum|>"
    with pytest.raises(openai.BadRequestError, match="`wizard`"):
        prompt(parrot, [{"role": "wizard", "content": "W"}, *QUESTION])


def test_a_cut_off_call_and_two_calls_can_be_sent_back(parrot):
    def call(id, arguments):
        return {"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}}

    history = [
        {"role": "assistant", "content": None, "tool_calls": [call("a", "{}"), call("b", '{"city": "Os')]},
        {"role": "tool", "tool_call_id": "a", "content": "A"},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "B"}]},
    ]
    assert prompt(parrot, QUESTION + history, tools=TOOLS) == (
        'weather)(user Q)(assistant <tool_call>{"name": "f", "arguments": {}}</tool_call>)(tool A)'
        r'(assistant <tool_call>{"name": "f", "arguments": "{\"city\": \"Os"}</tool_call>)(tool B)<|sum|>'
    )


def test_a_strict_call_fits_its_schema(parrot):
    assert say(parrot, "wrong", tools=TOOLS).tool_calls[0].function.arguments == '{"town": 7}'
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    message = say(parrot, "wrong", tools=strict)
    assert message.content == "Well."
    jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), CITY)
    assert say(parrot, "sum", tools=strict).content == "Four. And two more."


def test_strict_may_stand_on_the_tool_and_holds_that_tool_alone(parrot):
    [call] = say(parrot, "wrong", tools=[TOOLS[0] | {"strict": True}]).tool_calls
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    other = {"type": "function", "function": {"name": "shell"}, "strict": True}
    assert say(parrot, "wrong", tools=[*TOOLS, other]).tool_calls[0].function.arguments == '{"town": 7}'


def both_ways(server, cue, **options):
    """The reasoning, the text and the calls of an answer, which must be the same when it is streamed."""
    [choice] = chat(server, cue, **options).choices
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
    whole = (getattr(choice.message, "reasoning", None) or "", choice.message.content or "", calls)
    deltas = [chunk.choices[0].delta for chunk in chat(server, cue, stream=True, **options)]
    parts = [part.function for delta in deltas for part in delta.tool_calls or []]
    joined = [("".join(part.name or "" for part in parts), "".join(part.arguments for part in parts))]
    reasoning = "".join(getattr(delta, "reasoning", "") for delta in deltas)
    assert whole == (reasoning, "".join(delta.content or "" for delta in deltas), joined if parts else [])
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    return whole


CHANNELS = """{{ tools }}{% for m in messages %}<|start|>{{ m.role }}
{%- if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}
{%- for call in m.tool_calls or [] %} to=functions.{{ call.function.name }}<|channel|>commentary json<|message|>
{{- call.function.arguments | tojson }}<|call|>{% break %}
{%- else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}
{%- endfor %}{{ "<|start|>assistant" if add_generation_prompt }}{{ cue }}"""


def test_a_turn_of_channels_goes_on_past_a_message_and_ends_at_a_call(tmp_path):
    thought = ["<|think|>", "<|channel|>analysis<|message|>", "Hm.", "<|end|>", "<|start|>", "assistant"]
    call = ["<|channel|>commentary to=functions.weather json<|message|>", '{"city": "Oslo"}', "<|call|>", "More"]
    folder = write_parrot(tmp_path, CHANNELS, [thought + call], ["<|end|>", "<|start|>", "<|call|>"], ["<|end|>"])
    with Server(folder, "--name", "parrot") as server:
        assert both_ways(server, "think", tools=TOOLS) == ("Hm.", "", [("weather", '{"city": "Oslo"}')])
        message = say(server, "think", tools=TOOLS)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
        assert "analysis<|message|>Hm.<|end|>" in prompt(server, [*QUESTION, message, result], tools=TOOLS)


TAGS = """{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}<|run|>
{{- call.function.name }}{% for key, value in call.function.arguments | items %}<key>{{ key }}</key><value>
{{- value if value is string else value | tojson }}</value>{% endfor %}<|ran|>{% endfor %}{% endfor %}{{ cue }}"""


def test_a_special_marker_goes_by_its_id_and_the_schema_types_a_bare_value(tmp_path):
    call = ["<|real|>", "<|run|>", "weather<key>city</key><value>", "101", "</value>", "<|ran|>"]
    quoted = ["<|quoted|>", "Write <|ru", "n|>weather<|ran|>."]
    with Server(write_parrot(tmp_path, TAGS, [call, quoted], ["<|run|>", "<|ran|>"]), "--name", "parrot") as server:
        assert both_ways(server, "real", tools=TOOLS) == ("", "", [("weather", '{"city": "101"}')])
        assert both_ways(server, "quoted", tools=TOOLS) == ("", "Write <|run|>weather<|ran|>.", [])


def test_a_template_without_tools_gets_them_in_a_prompt_and_under_a_grammar(tmp_path):
    template = """{% for m in messages if m.role in ["user", "assistant"] %}({{ m.content }}){% endfor %}{{ cue }}"""
    with Server(write_parrot(tmp_path, template, SCRIPTS), "--name", "parrot") as server:
        assert both_ways(server, "right", tools=TOOLS) == ("", "", [("weather", '{"city": "Oslo"}')])
        message = say(server, "wrong", tools=TOOLS)
        jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), CITY)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain"}
        shown = prompt(server, [*QUESTION, message, result], tools=TOOLS)
        assert json.dumps(WEATHER, separators=(",", ":")) in shown and "Rain" in shown
        assert '(Well.\n\n<tool_call>\n{"name": "weather"' in shown


def test_tools_beside_a_schema_give_a_call_or_an_answer_that_fits(parrot):
    options = {"tools": TOOLS, "response_format": fitting({"type": "array"})}
    called, answered = say(parrot, "right", **options), say(parrot, "twice", **options)
    assert (called.content, called.tool_calls[0].function.arguments) == (None, '{"city": "Oslo"}')
    assert (answered.content, answered.tool_calls) == ("[1, 1]", None)


def test_a_model_reasons_and_is_then_held(parrot):
    called = say(parrot, "sum", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    answered = say(parrot, "sum", response_format=fitting(CITY))
    assert called.reasoning == answered.reasoning == "Two and two."
    for text in called.tool_calls[0].function.arguments, answered.content:
        jsonschema.validate(json.loads(text), CITY)


def test_no_effort_is_no_reasoning(parrot):
    assert prompt(parrot, QUESTION, reasoning_effort="none") == "user Q)<think></think>"
    assert prompt(parrot, QUESTION, reasoning_effort="high") == "user Q)<|sum|>"


def test_stops_apply_to_the_answer(parrot):
    message = say(parrot, "sum", stop=["two"])
    assert (message.reasoning, message.content) == ("Two and two.", "Four. And ")


def test_the_older_functions_and_custom_tools_are_answered_in_kind(parrot):
    [choice] = chat(parrot, "right", functions=[WEATHER]).choices
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"city": "Oslo"}')
    result = {"role": "function", "name": "weather", "content": "Rain"}
    assert prompt(parrot, [*QUESTION, choice.message, result]).endswith("</tool_call>)(tool Rain)<|sum|>")

    shell = [{"type": "custom", "custom": {"name": "shell"}}]
    [call] = say(parrot, "shell", tools=shell).tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "shell", 'ls "a"')
    chunks = chat(parrot, "shell", tools=shell, stream=True)
    [part] = [part.to_dict() for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert part["custom"] == {"name": "shell", "input": 'ls "a"'}

    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": shell}}
    assert say(parrot, "right", tools=TOOLS + shell, tool_choice=allowed).tool_calls[0].custom.name == "shell"


@pytest.mark.parametrize(
    "options",
    [
        {"model": ""},
        {"n": 2},
        {"temperature": 2, "top_p": 0},
        {"stop": ""},
        {"tools": [], "tool_choice": "none"},
        {"modalities": ["text"], "store": False, "metadata": {"a": "b"}, "verbosity": "low", "user": "u"},
        {"prediction": {"type": "content", "content": "Five."}, "service_tier": "auto", "prompt_cache_key": "k"},
    ],
)
def test_what_the_openai_package_allows_is_taken(parrot, options):
    assert {it.message.content for it in chat(parrot, "sum", **options).choices} == {"Four. And two more."}


def test_a_completion_may_have_no_prompt_or_no_tokens(parrot):
    reply = parrot.openai().completions.create(model="parrot", prompt=None, max_tokens=0)
    assert (reply.choices[0].text, reply.usage.prompt_tokens) == ("", 1)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


def answers(server, schema):
    replies = chat(server, "none", temperature=1, seed=1, n=8, response_format=fitting(schema))
    assert {choice.finish_reason for choice in replies.choices} == {"stop"}
    return [choice.message.content for choice in replies.choices]


@pytest.mark.parametrize(
    "kind",
    [
        set[Colour],
        dict[Colour, int],
        pydantic.UUID4,
        Path,
        bytes,
        datetime.date,
        pydantic.IPvAnyAddress,
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantic_takes_what_its_schema_gives(parrot, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in answers(parrot, adapter.json_schema()):
        adapter.validate_json(text)


ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"


@pytest.mark.parametrize(
    "schema",
    [
        pydantic.TypeAdapter(Decimal).json_schema(),
        # As zod writes `record`, `email`, `base64`, `startsWith` and `duration`.
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}},
        {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]{1,9}@[a-z]{1,9}\.[a-z]{2,3}$"},
        {"type": "string", "format": "base64", "contentEncoding": "base64", "pattern": "^$|^(?:[0-9a-zA-Z+/]{4})*$"},
        {"type": "string", "format": "starts_with", "pattern": "^a-b.*"},
        {"type": "string", "format": "duration", "pattern": ZOD_DURATION},
    ],
)
def test_other_libraries_schemas_hold(parrot, schema):
    for text in answers(parrot, schema):
        jsonschema.validate(json.loads(text), schema)


def test_what_no_grammar_can_enforce_fails_with_a_typed_error(parrot):
    wanted = fitting(pydantic.TypeAdapter(set[int]).json_schema())
    with pytest.raises(openai.UnprocessableEntityError, match="non-unique") as whole:
        chat(parrot, "twice", response_format=wanted)
    with pytest.raises(openai.APIError) as streamed:
        list(chat(parrot, "twice", response_format=wanted, stream=True))
    assert whole.value.type == streamed.value.type == "InvalidOutputError"


def test_a_salt_keeps_a_prompt_from_other_callers(parrot):
    def cached(**salt):
        secret = [{"role": "user", "content": "The password is swordfish, and not herring."}]
        return chat(parrot, "sum", secret, salt).usage.prompt_tokens_details.cached_tokens

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached(), cached(cache_salt="a")] == [0, 0, 0, 48]


def test_an_unknown_field_passes_and_is_logged_once(parrot):
    for name in "made_up", "made_up", "line\nbreak":
        assert say(parrot, "twice", extra={name: "private"}).content == "[1, 1]"
    wait_for(lambda: r'"line\nbreak"' in parrot.log)
    assert parrot.log.count('"made_up"') == 1 and "private" not in parrot.log
