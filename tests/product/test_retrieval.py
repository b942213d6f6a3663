"""Embeddings and rerank on every route, against sentence-transformers, through real clients and through the gateway."""

import json
import math
import subprocess

import numpy as np
import pytest
from fake_sagemaker import FakeSageMaker, Whole
from harness import MODEL, ROOT, Server, assert_fails, reference, tailrace
from huggingface_hub import InferenceClient
from test_clients import GUARDED_PYTHON, call, run

REFERENCE = json.loads((ROOT / "tests/reference/retrieval.json").read_text())
EMBEDDER, *OTHER_EMBEDDERS = REFERENCE["embedders"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY, TEXTS, LOGITS = REFERENCE["query"], REFERENCE["texts"], REFERENCE["logits"]
LONG = "".join(sentence * count for sentence, count in REFERENCE["long_parts"])
# The last vector and the last score are those of LONG.
IDS, VECTORS = REFERENCE["embedders"][EMBEDDER]["ids"], REFERENCE["embedders"][EMBEDDER]["vectors"]
SCORES = [1 / (1 + math.exp(-logit)) for logit in LOGITS]
TINY = ROOT / "crates/model/tests/embedders"


@pytest.fixture(scope="module")
def three():
    with Server(f"embedder={EMBEDDER}", f"reranker={RERANKER}", f"writer={MODEL}", "--max-queue", 4) as server:
        yield server


def assert_near(actual, expected, within=0.001):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=within)


def assert_ranked(results, expected, key):
    assert [it["index"] for it in results] == sorted(range(len(expected)), key=lambda index: -expected[index])
    assert_near([it[key] for it in results], sorted(expected, reverse=True))


def vectors(reply):
    return [it["embedding"] for it in reply["data"]]


def test_openais_client_gets_sentence_transformers_vectors(three):
    create = three.openai().embeddings.create
    packed, plain = (create(model="embedder", input=TEXTS, **it) for it in ({}, {"encoding_format": "float"}))
    assert_near([it.embedding for it in packed.data], VECTORS[:3])
    assert np.array_equal(*(np.float32([it.embedding for it in reply.data]) for reply in (packed, plain)))
    assert (packed.model, [it.index for it in packed.data]) == ("embedder", [0, 1, 2])
    assert packed.usage.prompt_tokens == packed.usage.total_tokens == sum(map(len, IDS))
    for given in (TEXTS[0], IDS[0], IDS[:2]):
        assert create(model="embedder", input=given).data[0].embedding == packed.data[0].embedding
    start = np.array(VECTORS[1][:32])
    assert_near(
        create(model="embedder", input=TEXTS[1], dimensions=32).data[0].embedding, start / np.linalg.norm(start)
    )
    assert "is unknown" not in three.log


@pytest.mark.parametrize("model", OTHER_EMBEDDERS)
def test_other_embedders_match_on_teis_route(model):
    with Server(model) as server:
        assert_near(server.post("/embed", {"inputs": [*TEXTS, LONG]}), REFERENCE["embedders"][model]["vectors"])
        tried = subprocess.check_output(server.log.split("Try: ")[1].splitlines()[0], shell=True)
        assert json.loads(tried)["data"][0]["object"] == "embedding"
        for path, body in [
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
            ("/invocations", {"inputs": "Hi", "parameters": {"max_new_tokens": 5}}),
            ("/rerank", {"query": "a", "texts": ["b"]}),
            ("/predict", {"inputs": "a"}),
        ]:
            status, message = server.refusal(path, body)
            assert status in (400, 422) and "embed" in message, message


def test_a_long_text_is_cut_only_where_the_dialect_or_the_caller_asks(three):
    assert_near(three.post("/embed", {"inputs": LONG}), VECTORS[3:])
    assert_near(vectors(three.post("/v1/embeddings", {"input": LONG, "truncate_prompt_tokens": -1})), VECTORS[3:])
    [from_the_end] = three.post("/embed", {"inputs": LONG, "truncation_direction": "Left"})
    assert np.dot(from_the_end, VECTORS[3]) < 0.9
    pair = {"query": QUERY, "documents": [LONG]}
    assert_near(three.post("/v2/rerank", pair | {"raw_scores": True})["results"][0]["relevance_score"], LOGITS[3])
    kept = three.post("/v2/rerank", {"query": "a", "documents": [LONG], "max_tokens_per_doc": 7})
    assert kept["usage"]["total_tokens"] == len(["[CLS]", "a", "[SEP]", *range(7), "[SEP]"])
    for path, body, status, limit in [
        ("/v1/embeddings", {"input": ["a", LONG]}, 400, "256"),
        ("/embed", {"inputs": LONG, "truncate": False}, 422, "256"),
        ("/v1/rerank", pair, 400, "512"),
    ]:
        actual, message = three.refusal(path, body)
        assert actual == status and limit in message, message


def test_each_rerank_dialect_gives_the_cross_encoders_scores(three):
    tei = three.post("/rerank", {"query": QUERY, "texts": [*TEXTS, LONG], "raw_scores": True, "return_text": True})
    assert_ranked(tei, LOGITS, "score")
    assert tei[0]["text"] == TEXTS[1] and "text" not in three.post("/rerank", {"query": QUERY, "texts": TEXTS})[0]
    for path in ("/rerank", "/v1/rerank"):
        jina = three.post(path, {"query": QUERY, "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]], "top_n": 0})
        assert_ranked(jina["results"], SCORES[:3], "relevance_score")
        assert (jina["model"], jina["results"][0]["document"]) == ("reranker", {"text": TEXTS[1]})
    [best] = three.post("/v2/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 1})["results"]
    assert best.keys() == {"index", "relevance_score"} and best["index"] == 1

    [one] = three.post("/predict", {"inputs": [QUERY, TEXTS[1]]})
    many = three.post("/predict", {"inputs": [[QUERY, text] for text in TEXTS], "raw_scores": True})
    assert_near([one["score"], *(it["score"] for [it] in many)], [SCORES[1], *LOGITS[:3]])


def test_a_score_is_a_rerankers_or_an_embedders_cosine(three):
    def scores(body):
        return [it["score"] for it in three.post("/v1/score", body)["data"]]

    assert_near(scores({"queries": QUERY, "documents": TEXTS}), SCORES[:3])
    assert_near(scores({"text_1": [QUERY, QUERY], "text_2": TEXTS[1:], "use_activation": False}), LOGITS[1:3])
    cosines = np.array(VECTORS) @ np.array(VECTORS).T
    assert_near(scores({"model": "embedder", "text_1": TEXTS[0], "text_2": TEXTS}), cosines[0, :3])
    assert_near(scores({"model": "embedder", "text_1": TEXTS[:2], "text_2": TEXTS[1:]}), cosines[[0, 1], [1, 2]])


def test_the_sagemaker_routes_take_the_same_bodies(three):
    def invoke(endpoint, body):
        reply = three.runtime().invoke_endpoint(EndpointName=endpoint, Body=json.dumps(body))
        return json.load(reply["Body"])

    for send in (invoke, lambda _, body: three.post("/invocations", body)):
        assert_near(send("embedder", {"inputs": TEXTS}), VECTORS[:3])
        assert_near(vectors(send("embedder", {"input": TEXTS})), VECTORS[:3])
        assert_ranked(send("reranker", {"query": QUERY, "texts": TEXTS}), SCORES[:3], "score")
        assert send("reranker", {"query": QUERY, "documents": TEXTS})["results"][0]["index"] == 1
        assert_near(send("reranker", {"text_1": QUERY, "text_2": TEXTS[1]})["data"][0]["score"], SCORES[1])
    assert_near(invoke("reranker", {"inputs": QUERY, "text_pair": TEXTS[1]})["probabilities"], SCORES[1:2])
    assert_near(three.post("/invocations", TEXTS[1], {"Content-Type": "text/plain"}), VECTORS[1:2])


def test_a_chat_that_names_no_model_finds_the_one_that_writes(three):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert {three.post(path, chat)["model"] for path in ("/v1/chat/completions", "/invocations")} == {"writer"}
    assert three.post("/invocations", {"inputs": "Hi", "parameters": {"max_new_tokens": 1}})[0]["generated_text"]


def test_vllms_tokenize_and_detokenize(three):
    completion, chat = reference()["completion"], reference()["chat"]
    reply = three.post("/tokenize", {"model": "embedder", "prompt": TEXTS[1], "return_token_strs": True})
    assert (reply["tokens"], reply["count"], reply["token_strs"][:2]) == (IDS[1], len(IDS[1]), ["[CLS]", "a"])
    assert three.post("/tokenize", {"prompt": TEXTS[1], "add_special_tokens": False})["tokens"] == IDS[1][1:-1]
    laid_out = three.post("/tokenize", {"messages": chat["messages"]})
    text = three.post("/detokenize", {"model": "writer", "tokens": laid_out["tokens"]})["prompt"]
    assert text.endswith(f"{chat['messages'][0]['content']}<|im_end|>\n<|im_start|>assistant\n")
    assert laid_out["max_model_len"] == 8192
    assert three.post("/detokenize", {"model": "writer", "tokens": completion["ids"]})["prompt"] == completion["text"]
    assert [three.refusal("/detokenize", {"tokens": it})[0] for it in ([10**9], [-1], "a")] == [400] * 3


def test_bad_input_is_named(three):
    for path, body, status, cause in [
        ("/v1/embeddings", {}, 400, "`input`"),
        ("/v1/embeddings", {"input": []}, 400, "`input` is empty"),
        ("/v1/embeddings", {"input": ["a", ""]}, 400, "text 1"),
        ("/v1/embeddings", {"input": ["a", 1]}, 400, "`input` is not valid"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, 400, "2048"),
        ("/v1/embeddings", {"input": [10**9]}, 400, "1000000000"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 400, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, 400, "384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "x" * 10**6}, 400, "`encoding_format`"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, 400, "`embed_dtype`"),
        ("/v1/embeddings", {"input": "a", "model": "writer"}, 400, "generat"),
        ("/v1/embeddings", {"input": "a", "model": "absent"}, 404, "`embedder`"),
        ("/embed", {"inputs": "a", "prompt_name": "absent"}, 422, "absent"),
        ("/embed", {"inputs": "a", "truncation_direction": "up"}, 422, "`truncation_direction`"),
        ("/rerank", {"query": "a", "texts": "b"}, 422, "`texts`"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "a pair"),
        ("/v2/rerank", {"documents": ["a"]}, 400, "`query`"),
        ("/v2/rerank", {"query": "a" * 10**6, "documents": ["a"] * 2000}, 400, "64 MiB"),
        ("/v2/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, 400, "`top_n`"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, 400, "one for each"),
    ]:
        actual, message = three.refusal(path, body)
        assert actual == status and cause in message and len(message) < 400, (path, message)
    assert three.post("/embed", {"inputs": ""}, status=400)["error_type"] == "Empty"
    assert three.post("/embed", {"inputs": ["a"] * 2049}, status=422)["error_type"] == "Validation"


def test_the_most_texts_pass_a_short_queue_in_order_and_are_counted():
    cases = json.loads((TINY / "mpnet/expected.json").read_text())
    texts, expected = ([cases[index % 3 % 2][key] for index in range(2048)] for key in ("text", "vector"))
    with Server(f"tiny={TINY / 'mpnet'}", "--max-queue", 1) as far, Server(far.url) as gateway:
        direct = far.post("/v1/embeddings", {"input": texts})
        assert_near(vectors(direct), expected)
        assert 'tailrace_requests_total{model="tiny",outcome="completed"} 2048' in far.call("GET", "/metrics")[1]
        assert gateway.post("/v1/embeddings", {"input": texts}) | {"model": "tiny"} == direct
        assert far.log.count("/v1/embeddings") < 20
        status, message = gateway.refusal("/v1/embeddings", {"input": ["a"] * 200 + ["a" * 5000]})
        assert status == 400 and "128" in message and "72" in message, message


def test_outside_clients(three):
    got = call(three.url, "rag", "call_retrieval.py", three.url, QUERY, *TEXTS, LONG)
    assert_ranked([{"index": index, "score": score} for index, score in got["cohere"]], SCORES, "score")
    assert got["cohere_v1"] == [got["found"]] == [TEXTS[1]]
    assert_near(got["langchain"], VECTORS[:3])
    for url in (three.url, f"{three.url}/embed"):
        assert_near(InferenceClient(url, token="unused").feature_extraction(LONG, truncate=True), VECTORS[3:])


def test_the_rag_example(three):
    result = run(three.url, *GUARDED_PYTHON, ROOT / "examples/rag.py", "When was the mill built?", three.url)
    assert result.returncode == 0, result.stderr
    source, answer = result.stdout.split("\n", 1)
    assert source.startswith("Source: The mill at Harrow Ford") and "1786" in answer, result.stdout


@pytest.mark.parametrize("dialect", ["openai", "tei"])
@pytest.mark.parametrize("is_on_sagemaker", [False, True])
def test_a_gateway_passes_texts_and_their_settings_on(three, dialect, is_on_sagemaker):
    places = [f"sagemaker://{it}" if is_on_sagemaker else three.url for it in ("embedder", "reranker")]
    targets = [f"e={places[0]}", f"r={places[1]}"]
    with Server(*targets, "--dialect", dialect, env={"AWS_ENDPOINT_URL": three.url}) as gateway:
        body = {"inputs": [*TEXTS, LONG], "dimensions": 8, "normalize": False, "truncation_direction": "left"}
        assert gateway.post("/embed", body) == three.post("/embed", body)
        assert gateway.refusal("/v1/embeddings", {"input": LONG})[0] == 400
        ranked = gateway.post("/rerank", {"model": "r", "query": QUERY, "texts": [*TEXTS, LONG], "raw_scores": True})
        assert_ranked(ranked, LOGITS, "score")


def test_a_far_side_is_sent_its_own_dialect_and_its_reply_is_checked():
    def entry(index, embedding):
        return {"index": index, "embedding": embedding}

    replies = [
        {"data": [entry(1, [2.0]), entry(0, "AACAPw==")], "usage": {"total_tokens": 7}},
        {"data": [entry(0, [1.0]), entry(0, [2.0])]},
        {"data": [entry(0, "AACA"), entry(1, [2.0])]},
        [[1.0], [2.0]],
    ]
    with FakeSageMaker(*(Whole(200, it) for it in replies)) as far, Server(far.url, "--remote-model", "m") as gateway:
        reply = gateway.post("/v1/embeddings", {"input": ["a", "b"]})
        assert (vectors(reply), reply["usage"]["prompt_tokens"]) == ([[1.0], [2.0]], 7)
        assert far.calls[0].path == "/v1/embeddings"
        assert json.loads(far.calls[0].body) == {"model": "m", "input": ["a", "b"], "encoding_format": "base64"}
        assert [gateway.refusal("/v1/embeddings", {"input": ["a", "b"]})[0] for _ in replies[1:]] == [502] * 3
    with FakeSageMaker(Whole(200, [[1.0]] * 32)) as far, Server(f"{far.url}/embed") as gateway:
        assert gateway.post("/invocations", {"inputs": ["a"] * 64}) == [[1.0]] * 64
        sent = {"inputs": ["a"] * 32, "normalize": True, "truncate": True}
        assert [json.loads(it.body) for it in far.calls] == [sent] * 2


def test_run_prints_a_vector_or_a_ranking(three):
    assert_near(json.loads(tailrace("run", EMBEDDER, TEXTS[0]).stdout), VECTORS[0])
    assert json.loads(tailrace("run", three.url, TEXTS[0], "--embed", "--json").stdout)["prompt_tokens"] == len(IDS[0])
    lines = tailrace("run", three.url, QUERY, "--document", TEXTS[0], "--document", TEXTS[1]).stdout.splitlines()
    assert [line.split("\t")[1] for line in lines] == [TEXTS[1], TEXTS[0]]
    assert_near([float(line.split("\t")[0]) for line in lines], [SCORES[1], SCORES[0]])
    assert_fails(tailrace("run", TINY / "mpnet"), "embeds", "PROMPT")


def test_bench_embeds_and_reranks(three, tmp_path):
    # Each made word is one token, and BERT adds two marks to a text and three to a pair. The query has eight words.
    for task, tokens in [("embed", 3 * (10 + 2)), ("rerank", 3 * (8 + 10 + 3))]:
        flags = ["--task", task, "--texts", 3, "--prompt-tokens", 10, "--requests", 4, "-o", tmp_path / task]
        result = tailrace("bench", three.url, *flags)
        assert result.returncode == 0 and "Tokens in/s" in result.stdout, result
        # Whether the load generator keeps up depends on what else the machine runs.
        assert not [line for line in result.stderr.splitlines() if "warning" in line and "load generator" not in line]
        [measured] = json.loads((tmp_path / task / "summary.json").read_text())["runs"]
        assert (measured["requests"], measured["errors"], measured["prompt_tokens"]["mean"]) == (4, 0, tokens)
    assert_fails(tailrace("bench", three.url, "--task", "embed", "--chat"), "--task generate")
