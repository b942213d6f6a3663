"""Real models of each kind, against transformers."""

import json
import math
import subprocess
import sys

import pytest
from harness import MODEL, ROOT, Server, assert_fails, folder_of, reference, tailrace

sys.path.append(str(ROOT / "bench"))
from to_gguf import convert  # noqa: E402

GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-70m"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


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

        status, error = server.call("POST", "/invocations", {"inputs": "good " * 511})
        assert status == 400 and "513 tokens" in error
        cut = server.call(
            "POST", "/invocations", {"inputs": "good " * 510 + "bad " * 99999, "parameters": {"truncation": True}}
        )
        assert cut == server.call("POST", "/invocations", {"inputs": "good " * 510}) and cut[0] == 200
        status, error = server.call("POST", "/v1/chat/completions", {"messages": reference()["chat"]["messages"]})
        assert status == 400 and "classifies" in error
    assert tailrace("run", CLASSIFIER, "I loved it", "--weights", "int8").stdout == "POSITIVE\n"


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
    (tmp_path / "own.jinja").write_text("{% if %}")
    assert_fails(
        tailrace("serve", MODEL, "--port", 0, "--chat-template", tmp_path / "own.jinja"), "own.jinja", "syntax"
    )
