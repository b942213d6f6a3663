"""Real models of each kind, against transformers."""

import json
import math
import subprocess
import sys

import pytest
from fake_hub import WEIGHTS, write_tiny
from harness import MODEL, ROOT, Server, assert_fails, folder_of, reference, tailrace

sys.path.append(str(ROOT / "bench"))
from to_gguf import convert  # noqa: E402

GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-70m"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def scores(server, name):
    text = (ROOT / f"tests/reference/texts/{name}.txt").read_text(encoding="utf-8")
    [choice] = server.openai().completions.create(model="any", prompt=text, echo=True, logprobs=0, max_tokens=0).choices
    first, *rest = choice.logprobs.token_logprobs
    assert (choice.text, first) == (text, None) and (name != "long" or len(rest) >= 1000)
    return rest


# The SmolLM2 limits are a tenth of the error that activations in bf16 would make.
@pytest.mark.parametrize(
    ("model", "shards", "limit"),
    [
        (MODEL, 1, 0.001),
        (MODEL, 3, 0.001),
        (MODEL.replace("135", "360"), 1, 0.0012),
        (GPT2, 1, 0.001),
        (PYTHIA, 1, 0.06),
    ],
)
def test_log_probabilities_are_closer_to_transformers_f32_than_its_own_bf16(model, shards, limit):
    with Server(model, "--device", "cpu", "--tensor-parallel", shards) as server:
        for name, expected in reference(model)["texts"].items():
            ours = scores(server, name)
            error = math.fsum(abs(a - b) for a, b in zip(ours, expected["logprobs"], strict=True)) / len(ours)
            print(f"{model} {name}: {len(ours)} tokens, {error:.5f}; transformers in bf16 {expected['bf16_error']}")
            assert error <= min(limit, expected["bf16_error"])


def test_a_vocabulary_and_its_merges_stand_in_for_tokenizer_json(tmp_path):
    # In a process of its own, since this one may reach only loopback.
    fetch = (
        f"import huggingface_hub as hub; [hub.hf_hub_download({GPT2!r}, name) for name in ('vocab.json', 'merges.txt')]"
    )
    subprocess.run([sys.executable, "-c", fetch], check=True)
    with Server(folder_of(GPT2, tmp_path, leave_out=["tokenizer.json"])) as assembled, Server(GPT2) as whole:
        for name in ("non_latin", "code"):
            assert scores(assembled, name) == scores(whole, name)
    expected = reference(GPT2)["completion"]
    assert tailrace("run", tmp_path, expected["prompt"], "--max-tokens", 100).stdout == expected["text"] + "\n"


def test_a_gguf_file_is_the_model_that_it_was_made_from(server, tmp_path):
    convert(folder_of(MODEL, tmp_path / "checkpoint"), tmp_path / "model.gguf")
    chat = reference()["chat"]
    with Server(tmp_path / "model.gguf") as converted:
        for name in ("non_latin", "code"):
            assert scores(converted, name) == scores(server, name)
        reply = converted.openai().chat.completions.create(model="any", messages=chat["messages"], temperature=0)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (chat["text"], len(chat["prompt_ids"]))


def classify(server, body):
    status, reply = server.call("POST", "/invocations", json.dumps(body))
    assert status == 200, reply
    return json.loads(reply)


def test_a_classifier_answers_with_the_labels_of_transformers():
    expected = reference(CLASSIFIER)
    with Server(CLASSIFIER) as server:
        runtime, results = server.runtime(), []
        for text, probabilities in expected.items():
            call = {"EndpointName": "any", "ContentType": "application/x-text", "Body": text.encode()}
            result = json.load(runtime.invoke_endpoint(**call, Accept="application/json;verbose")["Body"])
            assert result["labels"] == ["NEGATIVE", "POSITIVE"]
            assert result["probabilities"] == pytest.approx([probabilities[it] for it in result["labels"]], abs=1e-3)
            assert result["predicted_label"] == max(probabilities, key=probabilities.get)
            [part] = runtime.invoke_endpoint_with_response_stream(**call)["Body"]
            assert json.loads(part["PayloadPart"]["Bytes"]) == result
            results.append(result)
        assert json.loads(server.call("POST", "/invocations", {"inputs": list(expected)})[1]) == results

        best = classify(server, {"inputs": next(iter(expected)), "parameters": {"top_k": 1}})
        assert (best["labels"], best["probabilities"]) == (["POSITIVE"], results[0]["probabilities"][1:])

        status, error = server.call("POST", "/invocations", {"inputs": "good " * 511})
        assert status == 400 and "513 tokens" in error
        cut = server.call(
            "POST", "/invocations", {"inputs": "good " * 510 + "bad " * 99999, "parameters": {"truncation": True}}
        )
        assert cut == server.call("POST", "/invocations", {"inputs": "good " * 510}) and cut[0] == 200
        status, error = server.call("POST", "/v1/chat/completions", {"messages": reference()["chat"]["messages"]})
        assert status == 400 and "classifies" in error
    assert tailrace("run", CLASSIFIER, "I loved it", "--weights", "int8").stdout == "POSITIVE\n"


@pytest.fixture(scope="module")
def reranker():
    with Server(RERANKER) as server:
        yield server


def test_a_pair_gets_the_score_of_transformers_pipeline_under_each_parameter(reranker):
    expected = reference(RERANKER)
    for case in expected["cases"]:
        body = {"inputs": expected["query"], "text_pair": case["document"], "parameters": case["parameters"]}
        [score] = classify(reranker, body)["probabilities"]
        are_logits = case["parameters"].get("function_to_apply") == "none"
        assert score == pytest.approx(case["score"], abs=0.01 if are_logits else 1e-5), case["parameters"]


def test_every_shape_of_pair_gives_the_same_scores_also_compiled_and_through_a_gateway(reranker, tmp_path):
    expected = reference(RERANKER)
    query, documents = expected["query"], [case["document"] for case in expected["cases"][:2]]
    objects = [{"text": query, "text_pair": document} for document in documents]
    lists = [[query, document] for document in documents]
    results = [classify(reranker, {"inputs": query, "text_pair": document}) for document in documents]
    for body in (
        {"inputs": objects[0]},
        {"inputs": query, "parameters": {"text_pair": documents[0], "batch_size": 8, "top_k": None}},
        objects[0],
    ):
        assert classify(reranker, body) == results[0], body
    for body in (
        {"inputs": objects},
        {"inputs": lists},
        {"inputs": [[pair] for pair in lists]},
        {"inputs": query, "text_pair": documents},
        {"inputs": {"text": [query, query], "text_pair": documents}},
        objects,
        lists,
    ):
        assert classify(reranker, body) == results, body

    assert tailrace("compile", RERANKER, "-o", tmp_path / "compiled").returncode == 0
    cut = {"inputs": lists, "parameters": {"function_to_apply": "none", "truncation": "only_second", "max_length": 14}}
    with (
        Server(tmp_path / "compiled") as compiled,
        Server(f"{reranker.url}/invocations", "--dialect", "labels") as front,
    ):
        for server in (compiled, front):
            assert classify(server, {"inputs": lists}) == results
            assert classify(server, cut) == classify(reranker, cut)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"parameters": {"candidate_labels": ["a", "b"]}}, "`candidate_labels`"),
        ({"inputs": {"text": "a", "is_split_into_words": True}}, "`is_split_into_words`"),
        ({"parameters": {"return_token_type_ids": False}}, "`return_token_type_ids`"),
        ({"parameters": {"function_to_apply": "tanh"}}, "`function_to_apply`"),
        ({"documents": ["b"]}, "`documents`"),
        ({"text_pair": 5}, "`text_pair`"),
        ({"inputs": ["a", "b"], "text_pair": ["c"]}, "`text_pair`"),
        ({"inputs": [["a", "b"]], "text_pair": "c"}, "`text_pair`"),
        ({"inputs": [["a", "b", "c"]]}, "`inputs`"),
        ({"inputs": []}, "`inputs`"),
        ({"text_pair": "good " * 509}, "513 tokens"),
        ({"text_pair": "good " * 600, "parameters": {"truncation": "only_first"}}, "`truncation`"),
    ],
)
def test_what_a_classifier_cannot_honour_is_refused_by_name(reranker, fields, cause):
    status, error = reranker.call("POST", "/invocations", {"inputs": "a"} | fields)
    assert status == 400 and cause in error, error


def tiny_with(folder, files):
    """`files` has the keys to add to config.json, and the whole of any other file."""
    write_tiny(folder, **files.get("config.json", {}))
    for name in files.keys() - {"config.json"}:
        (folder / name).write_text(json.dumps(files[name]))
    return folder


def complete(server, prompt="abc", **settings):
    status, reply = server.call("POST", "/v1/completions", {"prompt": prompt} | settings)
    assert status == 200, reply
    return json.loads(reply)


def text_of(server, **settings):
    return complete(server, **settings)["choices"][0]["text"]


GENERATION_CASES = json.loads((ROOT / "tests/reference/generation.json").read_text())


@pytest.mark.parametrize("case", GENERATION_CASES, ids=lambda case: case["name"])
def test_generation_config_gives_the_tokens_that_it_does_in_transformers(case, tmp_path):
    ends = case["files"].get("generation_config.json", {}).get("eos_token_id", [2])
    with Server(tiny_with(tmp_path, case["files"])) as server:
        reply = complete(server, case["prompt"], temperature=0)
    assert reply["choices"][0]["text"] == "".join(chr(ord("0") + token) for token in case["ids"] if token not in ends)
    assert reply["usage"]["completion_tokens"] == len(case["ids"])


def test_a_models_stop_strings_length_and_greediness_yield_to_a_request(tiny, tmp_path):
    with Server(tiny) as plain:
        greedy, sampled = text_of(plain, temperature=0, max_tokens=30), text_of(plain, seed=1, max_tokens=30)
    stop = next(character for character in greedy if character != greedy[0])
    settings = {"do_sample": False, "stop_strings": stop, "max_new_tokens": 12}
    with Server(tiny_with(tmp_path, {"generation_config.json": settings})) as server:
        assert text_of(server, seed=1) == greedy[: greedy.index(stop)]
        own = {"stop": "never", "max_tokens": 30, "seed": 1}
        assert text_of(server, **own) == greedy != sampled
        assert text_of(server, **own, temperature=1) == text_of(server, **own, top_p=1) == sampled
        assert text_of(server, **own, n=2) == sampled
        body = {"inputs": "abc", "parameters": {"do_sample": True, "seed": 1, "max_new_tokens": 30, "stop": ["never"]}}
        assert json.loads(server.call("POST", "/generate", body)[1])["generated_text"] == sampled


def test_a_token_that_only_tokenizer_config_adds_is_one_token_also_once_compiled(tmp_path):
    added = {"added_tokens_decoder": {"70": {"content": "<|note|>", "special": True}}}

    def ids(model):
        with Server(model) as server:
            return [token["id"] for token in json.loads(server.call("POST", "/tokenize", {"inputs": "a<|note|>b"})[1])]

    (model := tmp_path / "model").mkdir()
    tiny_with(model, {"tokenizer_config.json": added})
    assert tailrace("compile", model, "-o", tmp_path / "compiled").returncode == 0
    assert ids(model) == ids(tmp_path / "compiled") == [49, 70, 50]
    tiny_with(model, {"tokenizer_config.json": added | {"split_special_tokens": True}})
    assert ids(model) == [ord(character) - ord("0") for character in "a<note>b"]


def test_the_weights_are_those_that_the_config_names(tiny, tmp_path):
    tiny_with(tmp_path, {"config.json": {"transformers_weights": "tuned.safetensors"}})
    (tmp_path / WEIGHTS).rename(tmp_path / "tuned.safetensors")
    (tmp_path / WEIGHTS).write_text("not these")
    ours, expected = (tailrace("run", model, "abc", "--max-tokens", 9) for model in (tmp_path, tiny))
    assert (ours.returncode, ours.stdout) == (0, expected.stdout)


def test_generation_config_gives_the_defaults_and_a_request_overrides_them(server, tmp_path):
    folder_of(MODEL, tmp_path, leave_out=["generation_config.json"])
    suggested = {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.3}
    (tmp_path / "generation_config.json").write_text(json.dumps(suggested))

    def text(server, **settings):
        reply = server.openai().completions.create(
            model="any", prompt="Once", seed=1, max_tokens=30, extra_body=settings
        )
        return reply.choices[0].text

    with Server(tmp_path) as tuned:
        assert text(tuned) == text(server, **suggested) != text(server)
        assert text(tuned, temperature=1, top_k=0, repetition_penalty=1) == text(server)


def test_llama_2_chat_gets_its_format_and_a_broken_template_is_named(tmp_path):
    folder = folder_of(
        MODEL, tmp_path / "Llama-2-7b-chat-hf", leave_out=["tokenizer_config.json", "special_tokens_map.json"]
    )
    (tmp_path / "own.jinja").write_text("\ufeff<s>[INST] {{ messages[0].content }} [/INST]\r\n")
    known = tailrace("run", folder, "Hi", "--chat", "--max-tokens", 9)
    assert known.stdout == tailrace("run", MODEL, "<s>[INST] Hi [/INST]", "--max-tokens", 9).stdout
    own = tailrace("run", MODEL, "Hi", "--chat", "--max-tokens", 9, "--chat-template", tmp_path / "own.jinja")
    assert own.stdout == known.stdout and known.returncode == 0
    folder.rename(tmp_path / "base")
    assert_fails(tailrace("run", "base", "Hi", "--chat", cwd=tmp_path), "no chat template")
    for source, cause in [("{% if %}", "syntax"), ("", "template is empty"), ("\ufeff\r\n", "template is empty")]:
        (tmp_path / "own.jinja").write_text(source)
        refused = tailrace("serve", MODEL, "--port", 0, "--chat-template", tmp_path / "own.jinja")
        assert_fails(refused, "own.jinja", cause)
    (tmp_path / "base" / "chat_template.jinja").write_text("\n")
    assert_fails(tailrace("run", "base", "Hi", "--chat", cwd=tmp_path), "template is empty")
