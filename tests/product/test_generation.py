"""Several answers, structured output, tool calls and reasoning, through the openai package."""

import json
import re

import jsonschema
import openai
import pytest
from harness import MODEL, Server

QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TRIP = {
    "$defs": {"place": PLACE},
    "type": "object",
    "properties": {
        "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
        "by": {"anyOf": [{"enum": ["rail", "café"]}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[A-Z]{2}[0-9]$"},
    },
    "required": ["stops", "by"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "plan", "parameters": TRIP}},
    {"type": "function", "function": {"name": "now"}},
]
TEMPLATE = """{{ tools | map(attribute="function.name") | join(" ") if tools }}
{%- for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{{ opening }}{# </think> #}"""
# How each form writes out an earlier call.
FORMS = {
    "hermes": "<tool_call>{{ call.function | tojson }}</tool_call>",
    "llama": '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}',
    "mistral": "[TOOL_CALLS] [{{ call.function | tojson }}]",
    "mistral-named": "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}",
    "tags": "<tool_call><function={{ call.function.name }}>{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>{{ value if value is string else value | tojson }}</parameter>"
    "{% endfor %}</function></tool_call>",
    "python": "<repo_name>[{{ call.function.name }}({% for key, value in call.function.arguments | items %}"
    "{{ key }}={{ value | tojson }}, {% endfor %})]<file_sep>",
    # This template writes no calls, so the model is taught a syntax.
    "taught": "",
}


def chat(server, messages=QUESTION, **options):
    return server.openai().chat.completions.create(model="any", messages=messages, **{"max_tokens": 200} | options)


def with_form(form, tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE.replace("CALL", FORMS[form], 1))
    return Server(MODEL, "--chat-template", tmp_path / "chat.jinja")


def test_n_and_best_of(server):
    create = server.openai().completions.create
    request = {"model": "any", "prompt": ["Once", "My dog is"], "seed": 5, "max_tokens": 8, "logprobs": 0}
    reply = create(**request, n=3)
    texts = [choice.text for choice in reply.choices]
    assert len(set(texts)) == 6 and (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 48)
    streamed = [""] * 6
    for chunk in create(**request, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts

    best = [
        max(group, key=lambda it: sum(it.logprobs.token_logprobs)) for group in (reply.choices[:3], reply.choices[3:])
    ]
    assert [choice.text for choice in create(**request, best_of=3).choices] == [choice.text for choice in best]
    parameters = {"best_of": 3, "do_sample": True, "seed": 5, "max_new_tokens": 8, "details": True}
    [document] = json.loads(server.call("POST", "/invocations", {"inputs": "Once", "parameters": parameters})[1])
    assert document["generated_text"] == "Once" + best[0].text and len(document["details"]["best_of_sequences"]) == 2


def test_bias_and_a_least_length(server):
    end = {"2": 100}
    assert chat(server, logit_bias=end).usage.completion_tokens == 1
    assert chat(server, logit_bias=end, extra_body={"min_tokens": 7}).usage.completion_tokens == 8
    with pytest.raises(openai.BadRequestError, match="49152"):
        chat(server, logit_bias={"49152": 1})


def test_200_sampled_replies_fit_a_nested_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}
    replies = [
        it for seed in (1, 2) for it in chat(server, n=100, seed=seed, temperature=1.2, response_format=wanted).choices
    ]
    for reply in replies:
        jsonschema.validate(json.loads(reply.message.content), TRIP)
    assert {reply.finish_reason for reply in replies} == {"stop"}
    assert len(replies) == 200 and len({reply.message.content for reply in replies}) > 100


def test_patterns_and_choices(server):
    def answers(**constraint):
        return {it.message.content for it in chat(server, n=16, seed=1, temperature=2, extra_body=constraint).choices}

    assert all(re.fullmatch(r"\d{2}°[CF] 🙂", text) for text in answers(guided_regex=r"[0-9]{2}°[CF] 🙂"))
    assert answers(structured_outputs={"choice": ["The", "The sun", 'A "storm"']}) <= {"The", "The sun", 'A "storm"'}
    parameters = {"grammar": {"type": "json", "value": json.dumps(PLACE)}, "return_full_text": False}
    [document] = json.loads(server.call("POST", "/invocations", {"inputs": "Paris:", "parameters": parameters})[1])
    jsonschema.validate(json.loads(document["generated_text"]), PLACE)


def test_other_servers_spellings_are_honoured(server):
    def complete(**fields):
        body = {"prompt": "1, 2, 3, 4, 5,", "temperature": 0} | fields
        return json.loads(server.call("POST", "/v1/completions", body)[1])["choices"][0]["text"]

    def generate(**parameters):
        body = {"inputs": "1, 2, 3, 4, 5,", "parameters": parameters}
        return json.loads(server.call("POST", "/generate", body)[1])["generated_text"]

    assert complete(n_predict=3) == complete(max_new_tokens=3) == " 6,"
    assert complete(repeat_penalty=2) == complete(repetition_penalty=2) != complete()
    assert complete(grammar='root ::= " " [7-9] "!"') == generate(guided_regex=" [7-9]!") == " 7!"
    assert complete(json_schema={"const": "six"}) == '"six"'
    assert complete(stop=["6, 7"], min_tokens=2) == " "
    comma = 28
    assert generate(eos_token_id=comma) == " 6"


def test_prompt_logprobs_are_those_of_an_echo(server):
    create = server.openai().completions.create
    request = {"model": "any", "prompt": "The capital of France is cheese", "max_tokens": 1, "temperature": 0}
    [echoed] = create(**request, echo=True, logprobs=2).choices
    [choice] = create(**request, extra_body={"prompt_logprobs": 2}).choices
    assert choice.logprobs is None and request["prompt"] + choice.text == echoed.text
    first, *positions = choice.prompt_logprobs
    by_text = [{it["decoded_token"]: it["logprob"] for it in position.values()} for position in positions]
    assert [first, *by_text] == echoed.logprobs.top_logprobs[:-1]
    cheese, *likeliest = (it["rank"] for it in positions[-1].values())
    assert cheese > 2 and likeliest == [1, 2]


def test_a_costly_pattern_works_or_is_refused_before_its_first_token(server):
    options = {"guided_regex": r"(\w+\s?){1,200}", "min_tokens": 150}
    [choice] = chat(server, max_tokens=150, seed=1, extra_body=options).choices
    assert choice.finish_reason == "length" and re.fullmatch(r"[\w\s]+", choice.message.content)
    with pytest.raises(openai.BadRequestError, match="the limit of"):
        chat(server, stream=True, extra_body={"guided_regex": r"[a-z ]*[aeiou][a-z ]{60}!"})


@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_regex": "(a"},
        {"guided_choice": []},
        {"guided_json": {"type": "wobbly"}},
        {"guided_json": {"$ref": "#/nowhere"}},
        {"guided_json": {"$ref": "http://127.0.0.1:9/schema.json"}},
        {"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"guided_grammar": 'root ::= "a" b'},
    ],
)
def test_what_cannot_be_enforced_is_refused(server, constraint):
    with pytest.raises(openai.BadRequestError):
        chat(server, extra_body=constraint)


def test_a_long_chain_of_references_does_not_end_the_server(server):
    links = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(20_000)}
    schema = {"$ref": "#/$defs/a0", "$defs": links | {"a20000": {"const": 7}}}
    status, reply = server.call("POST", "/v1/completions", {"prompt": "a", "guided_json": schema})
    assert status == 400 or json.loads(reply)["choices"][0]["text"] == "7"


@pytest.mark.parametrize("form", FORMS)
def test_a_demanded_call_is_valid_and_streams_as_it_comes_whole(form, tmp_path):
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in TOOLS}
    request = {
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "n": 6,
        "seed": 1,
        "temperature": 2,
    }
    with with_form(form, tmp_path) as server:
        whole = chat(server, **request).choices
        streamed = [["", ""] for _ in whole]
        for chunk in chat(server, **request, stream=True):
            [choice] = chunk.choices
            assert not choice.delta.content
            for part in choice.delta.tool_calls or []:
                streamed[choice.index][0] += part.function.name or ""
                streamed[choice.index][1] += part.function.arguments
        for choice, joined in zip(whole, streamed, strict=True):
            [call] = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            assert [call.function.name, call.function.arguments] == joined
            jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])

        history = [*QUESTION, whole[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        [named] = chat(
            server, history, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}}
        ).choices
        assert [(it.function.name, json.loads(it.function.arguments)) for it in named.message.tool_calls] == [
            ("now", {})
        ]
        assert chat(server, tools=TOOLS, tool_choice="none", max_tokens=5).choices[0].message.tool_calls is None


def test_reasoning_and_a_call_that_the_model_makes_by_itself(tmp_path):
    with with_form("hermes", tmp_path) as server:
        thinking = {"chat_template_kwargs": {"opening": "<think>\n"}}
        [choice] = chat(server, max_tokens=6, temperature=0, extra_body=thinking).choices
        assert choice.message.reasoning and not choice.message.content
        chunks = chat(server, max_tokens=6, temperature=0, extra_body=thinking, stream=True)
        assert "".join(getattr(chunk.choices[0].delta, "reasoning", "") for chunk in chunks) == choice.message.reasoning

        # So small a model makes no call unless it is given the words.
        words = 'Let me look.\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
        example = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": words}]
        [choice] = chat(server, [*example * 3, example[0]], tools=TOOLS, temperature=0).choices
        assert (choice.message.content, choice.message.tool_calls[0].function.name) == ("Let me look.", "now")
        [choice] = chat(server, tools=TOOLS, temperature=0, extra_body={"guided_choice": [words]}).choices
        assert (choice.message.content, choice.message.tool_calls) == (words, None)
