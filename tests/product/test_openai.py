"""The unmodified openai package."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import MODEL, Server, reference

COMPLETION, CHAT = reference()["completion"], reference()["chat"]
PROMPT = COMPLETION["prompt"]


def complete(server, prompt=PROMPT, **options):
    return server.openai().completions.create(model=MODEL, prompt=prompt, **{"temperature": 0} | options)


def test_chat_streams_transformers_answer_with_usage(server):
    request = {"model": "any", "messages": CHAT["messages"], "temperature": 0, "max_tokens": 100}
    create = server.openai().chat.completions.create
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == CHAT["text"]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(CHAT["prompt_ids"]), len(CHAT["ids"]))

    [choice] = create(**request, logprobs=True, top_logprobs=3).choices
    assert choice.message.content == CHAT["text"]
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 3 and bytes(entry.bytes).decode() == entry.token
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)


def test_prompts_as_ids_and_in_lists(server):
    reply = complete(server, [COMPLETION["prompt_ids"], CHAT["prompt_ids"]], max_tokens=100)
    assert [choice.text for choice in reply.choices] == [COMPLETION["text"], CHAT["text"]]
    assert reply.usage.completion_tokens == len(COMPLETION["ids"]) + len(CHAT["ids"])


def test_ignore_eos_runs_to_the_limit(server):
    reply = complete(server, CHAT["prompt_ids"], max_tokens=len(CHAT["ids"]) + 5, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (len(CHAT["ids"]) + 5, "length")


def test_a_stop_string_is_cut(server):
    stop = COMPLETION["text"][9:14]
    assert (
        "".join(chunk.choices[0].text for chunk in complete(server, stop=stop, stream=True)) == COMPLETION["text"][:9]
    )


def test_streamed_text_equals_whole_text_wherever_the_limit_cuts_a_character(server):
    prompt = "🙂水🙂水🙂水🙂水🙂水🙂水"
    texts = [complete(server, prompt, max_tokens=limit).choices[0].text for limit in range(1, 9)]
    for limit, whole in enumerate(texts, 1):
        chunks = complete(server, prompt, max_tokens=limit, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole
        assert "\ufffd" not in whole[:-1]
    assert any(text.endswith("\ufffd") for text in texts) and texts[-1].startswith("🙂")


def test_a_seed_repeats_a_sample(server):
    first, again, other = (complete(server, temperature=1, top_p=0.9, seed=seed).choices[0].text for seed in (1, 1, 2))
    assert first == again != other
    assert complete(server, temperature=2, extra_body={"top_k": 1}).choices[0].text == complete(server).choices[0].text


def test_echo_lines_tokens_up_with_the_text(server):
    [choice] = complete(server, "<|im_start|>café au lait", echo=True, logprobs=1, max_tokens=3).choices
    tokens, offsets = choice.logprobs.tokens, choice.logprobs.text_offset
    assert "".join(tokens) == choice.text and choice.text.startswith("<|im_start|>café au lait")
    assert all(choice.text.startswith(token, offset) for token, offset in zip(tokens, offsets, strict=True))


def test_models_and_errors(server):
    assert [model.id for model in server.openai().models.list()] == [MODEL]
    for options, cause in [({"prompt": [5] * 8192}, "8192"), ({"prompt": [49152]}, "49152"), ({"top_p": 2}, "top_p")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            complete(server, **options)


def test_answers_are_the_same_bits_whatever_else_the_engine_does(server):
    def ask(server, length):
        prompt = [1000 + 7 * index for index in range(length)]
        options = {"temperature": length % 2, "seed": 3, "extra_body": {"ignore_eos": True}}
        reply = complete(server, prompt, max_tokens=30, logprobs=2, **options)
        return reply.choices[0], reply.usage.prompt_tokens_details.cached_tokens

    lengths = [31, 32, 33, 5, 64, 100, 201, 270]
    with Server(MODEL, "--prefix-cache", "off", "--threads", 1) as plain:
        alone = [ask(plain, length) for length in lengths]
    assert {cached for _, cached in alone} == {0}
    # Room for about 370 tokens, so that sequences are pre-empted.
    with Server(MODEL, "--kv-cache", "8.3MiB", "--threads", 3) as cramped, ThreadPoolExecutor(8) as pool:
        for crowded in (cramped, server):
            together = list(pool.map(ask, [crowded] * 8, lengths))
            assert [choice for choice, _ in together] == [choice for choice, _ in alone]
    assert ask(server, 33) == (alone[2][0], 32)
