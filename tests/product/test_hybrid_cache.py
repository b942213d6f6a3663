"""The prefix cache of a model with recurrent state, in the chats and agent loops that people run."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, Server

# Like Qwen3.5's, it opens the answer's reasoning, and shows reasoning only for the answers since the last user message.
TEMPLATE = """
{%- set chat = namespace(query=0) %}
{%- for message in messages %}{% if message.role == "user" %}{% set chat.query = loop.index0 %}{% endif %}{% endfor %}
{%- for message in messages %}
    {{- "<open>" + message.role[0] + ":" }}
    {%- if message.role == "assistant" and loop.index0 > chat.query %}[{{ message.reasoning_content }}]{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}@{{ call.function.name }}{% endfor %}
    {{- "<close>" }}
{%- endfor %}
{{- "<open>a:[" if add_generation_prompt }}
"""
SLACK = 64


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A tiny Qwen3.5 with a token for each character."""
    folder = tmp_path_factory.mktemp("hybrid")
    shutil.copytree(ROOT / "crates/model/tests/tiny/qwen3_5", folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 20_000
    (folder / "config.json").write_text(json.dumps(config))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    specials = [{"id": index, "content": content, **flags} for index, content in [(1, "<open>"), (2, "<close>")]]
    vocabulary = {chr(ord("0") + index): index for index in range(3, 70)} | {"<unk>": 0, "<open>": 1, "<close>": 2}
    decoder = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    bpe = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": "<unk>"}
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": specials, "decoder": decoder, "model": bpe}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def servers(model):
    with (
        Server(model, "--threads", "1") as cached,
        Server(model, "--threads", "1", "--prefix-cache", "off") as uncached,
    ):
        yield cached, uncached


def words(rng, length):
    return "".join(rng.choices("abcdefghijklmnopqrst", k=length))


def ask(servers, messages):
    """Returns the prompt's tokens, and how many of them were read. The answer must be the one without a cache."""
    settings = {"max_tokens": 6, "temperature": 0, "logprobs": True, "extra_body": {"ignore_eos": True}}
    with_cache, without = (
        it.openai().chat.completions.create(model="", messages=messages, **settings) for it in servers
    )
    assert with_cache.choices == without.choices
    usage = with_cache.usage
    return usage.prompt_tokens, usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("calls_per_turn", [0, 3])
def test_no_turn_reads_again_more_than_the_last_exchange(servers, calls_per_turn):
    rng = random.Random(calls_per_turn)
    messages = [{"role": "system", "content": words(rng, 300)}]
    previous_query = 0
    for turn in range(20):
        messages.append({"role": "user", "content": words(rng, rng.randrange(10, 90))})
        total, read = ask(servers, messages)
        assert read <= total - previous_query + SLACK
        previous_query = total
        for step in range(calls_per_turn):
            call = {"id": f"{turn}-{step}", "type": "function", "function": {"name": "look", "arguments": "{}"}}
            messages.append(
                {"role": "assistant", "content": "", "reasoning_content": words(rng, 80), "tool_calls": [call]}
            )
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(rng, 40)})
            previous_step = total
            total, read = ask(servers, messages)
            assert read <= total - previous_step + SLACK
        messages.append({"role": "assistant", "content": words(rng, 50), "reasoning_content": words(rng, 80)})


@pytest.mark.parametrize("at_once", [1, 8])
def test_eight_chats_read_their_system_prompt_once(servers, at_once):
    rng = random.Random(100 + at_once)
    system = {"role": "system", "content": words(rng, 3000)}
    chats = [[system, {"role": "user", "content": words(rng, 200 - 20 * index)}] for index in range(8)]
    with ThreadPoolExecutor(at_once) as pool:
        counts = list(pool.map(lambda messages: ask(servers, messages), chats))
    assert sum(read > total - 3000 + SLACK for total, read in counts) == 1
