"""TGI's and TorchServe's routes, other containers' settings, several models, and metrics."""

import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from fake_hub import write_tiny
from harness import MODEL, Server, assert_fails, folder_of, reference, tailrace
from prometheus_client.parser import text_string_to_metric_families

COMPLETION, CHAT = reference()["completion"], reference()["chat"]
PROMPT, TEXT = COMPLETION["prompt"], COMPLETION["text"]
CONFIG = """
minWorkers: 1
maxBatchDelay: 100
responseTimeout: 900
batchSize: 3
handler:
    model_checkpoint_dir: "split"
    amp: "bf16"
    max_length: 9
"""


def ask(server, path, body, method="POST"):
    status, reply = server.call(method, path, None if body is None else json.dumps(body))
    assert status == 200, reply
    return json.loads(reply)


def test_tgis_routes(server):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 100, "temperature": 0}}
    reply = server.send("POST", "/generate", body).getresponse()
    assert json.load(reply) == {"generated_text": TEXT}
    assert [int(reply.getheader(f"x-{name}-tokens")) for name in ("prompt", "generated")] == [11, 100]
    assert int(reply.getheader("x-total-time")) >= int(reply.getheader("x-inference-time")) > 0
    assert ask(server, "/", body) == [{"generated_text": PROMPT + TEXT}]
    records = [json.loads(line[5:]) for line in server.call("POST", "/generate_stream", body)[1].splitlines() if line]
    assert "".join(record["token"]["text"] for record in records) == records[-1]["generated_text"] == TEXT

    tokens = ask(server, "/tokenize", {"inputs": PROMPT})
    assert [token["id"] for token in tokens] == COMPLETION["prompt_ids"]
    assert ask(server, "/tokenize", {"inputs": "é now"})[-1] | {"id": 0} == {
        "id": 0,
        "text": " now",
        "start": 2,
        "stop": 6,
    }
    assert ask(server, "/info", None, "GET")["model_id"] == MODEL
    status, error = server.call("POST", "/generate", {"inputs": ""})
    assert (status, json.loads(error)["error_type"]) == (422, "validation")


def test_bodies_that_tell_their_own_dialect(server):
    greedy = {"do_sample": False, "max_new_tokens": 100}
    dialog = ask(server, "/invocations", {"inputs": [CHAT["messages"]], "parameters": greedy})
    assert dialog == [{"generation": {"role": "assistant", "content": CHAT["text"]}}]
    assert ask(server, "/invocations", {"inputs": [PROMPT] * 2, "parameters": greedy}) == [{"generated_text": TEXT}] * 2
    assert ask(server, "/invocations", {"text_inputs": PROMPT, "max_length": 100}) == {"generated_texts": [TEXT]}

    first, second, cut = ask(server, "/", [{"text": [PROMPT, "Once"]}, {"text": PROMPT, "temperature": 0}])
    assert first["responses"].startswith(PROMPT) and second["responses"].startswith("Once")
    [rest] = server.openai().completions.create(model="any", prompt=PROMPT, temperature=0, max_tokens=100 - 11).choices
    assert cut["responses"] == PROMPT + rest.text
    status, error = server.call("POST", "/", json.dumps([{"text": "word " * 100}]))
    assert status == 400 and "`max_length`" in error


def write_package(folder, config=CONFIG):
    (folder / "MAR-INF").mkdir(parents=True)
    manifest = {"model": {"modelName": "mill", "modelVersion": "2.0", "configFile": "model-config.yaml"}}
    (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))
    (folder / "model-config.yaml").write_text(config)
    (folder / "split").mkdir()
    return folder


def test_a_torchserve_folder(tmp_path):
    folder_of(MODEL, write_package(tmp_path / "mill") / "split")
    with Server(tmp_path / "mill") as server:
        assert all(word in server.log for word in ("Python handler is not run", "`maxBatchDelay`", "`minWorkers`"))
        [nine] = server.openai().completions.create(model="any", prompt=PROMPT, temperature=0, max_tokens=9).choices
        reply = server.send("PUT", "/predictions/mill/2.0", PROMPT).getresponse()
        assert reply.chunked and reply.read().decode() == PROMPT + nine.text
        form = f'--x\r\nContent-Disposition: form-data; name="data"\r\n\r\n{PROMPT}\r\n--x--\r\n'
        for body, kind in [
            (form, "multipart/form-data; boundary=x"),
            ("data=" + PROMPT.replace(" ", "+"), "application/x-www-form-urlencoded"),
        ]:
            assert server.call("POST", "/predictions/mill", body, {"Content-Type": kind}) == (200, PROMPT + nine.text)
        chat = ask(
            server, "/predictions/mill/2.0/v1/chat/completions", {"messages": CHAT["messages"], "temperature": 0}
        )
        assert chat["choices"][0]["message"]["content"] == CHAT["text"]

        assert [model["modelName"] for model in ask(server, "/models", None, "GET")["models"]] == ["mill"]
        [model] = ask(server, "/models/mill", None, "GET")
        assert (model["modelVersion"], model["batchSize"], model["responseTimeout"]) == ("2.0", 3, 900)
        for path in ("/predictions/other", "/predictions/mill/1.0"):
            status, error = server.call("POST", path, PROMPT)
            assert (status, json.loads(error)["type"]) == (404, "ModelNotFoundException")


def test_torchserve_archives(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILRACE_CACHE", str(tmp_path / "cache"))
    folder = write_package(tmp_path / "store/mill")
    expected = tailrace("run", write_tiny(folder / "split"), "01", "--max-tokens", 9).stdout
    deflated = shutil.move(shutil.make_archive(tmp_path / "mill", "zip", folder), tmp_path / "mill.mar")
    packed = shutil.make_archive(tmp_path / "mill", "gztar", folder.parent, "mill")
    for model in (deflated, packed, folder.parent, folder / "model-config.yaml"):
        result = tailrace("run", model, "01", "--max-tokens", 9)
        assert (result.returncode, result.stdout) == (0, expected), result
    with zipfile.ZipFile(deflated, "a") as archive:
        archive.writestr("../escaped", "")
    assert_fails(tailrace("run", deflated, "01"), "`../escaped` would leave")
    (tmp_path / "config.properties").write_text("load_models=all")
    assert_fails(tailrace("run", tmp_path / "config.properties", "01"), "TorchServe process", "model_store")


@pytest.mark.parametrize(
    ("variables", "reply"),
    [
        ({"HF_MODEL_ID": MODEL, "MAX_TOTAL_TOKENS": "512", "SM_NUM_GPUS": "4"}, '[{"generated_text":"Today'),
        ({"OPTION_MODEL_ID": MODEL, "OPTION_MAX_MODEL_LEN": "512"}, '{"generated_text": " going'),
        ({"HF_MODEL_ID": MODEL, "OPTION_N_POSITIONS": "512", "OPTION_OUTPUT_FORMATTER": "sse"}, 'data: {"token": {'),
        (
            {"HF_MODEL_ID": MODEL, "OPTION_N_POSITIONS": "512", "OPTION_TGI_COMPAT": "true"},
            '[{"generated_text": " going',
        ),
    ],
)
def test_a_container_reads_the_variables_of_other_images(variables, reply):
    with Server(env=variables) as server:
        assert ask(server, "/info", None, "GET")["max_total_tokens"] == 512
        assert server.call("POST", "/invocations", {"inputs": PROMPT, "parameters": {"max_new_tokens": 2}})[
            1
        ].startswith(reply)


def test_several_models_are_chosen_by_model_endpoint_or_path(tmp_path):
    with Server(MODEL, f"tiny={write_tiny(tmp_path)}") as server:
        client, body = server.openai(), {"prompt": "01", "max_tokens": 20, "temperature": 0}
        assert [model.id for model in client.models.list()] == [MODEL, "tiny"]

        def text(model):
            return client.completions.create(model=model, **body).choices[0].text

        alone = [text(MODEL), text("tiny")]
        assert list(ThreadPoolExecutor().map(text, [MODEL, "tiny"] * 3)) == alone * 3 and alone[0] != alone[1]
        for path, named, expected in [
            ("/invocations", {}, MODEL),
            ("/invocations", {"model": "tiny"}, "tiny"),
            ("/invocations?model_name=tiny", {}, "tiny"),
            ("/v1/completions?model_name=tiny", {}, "tiny"),
            ("/predictions/tiny", {}, "tiny"),
            ("/endpoints/tiny/invocations", {}, "tiny"),
            (f"/endpoints/{MODEL.split('/')[1]}/invocations", {}, MODEL),
        ]:
            assert ask(server, path, body | named)["model"] == expected
        assert server.call("POST", "/v1/completions", body | {"model": "other"})[0] == 404
        assert "NO_SUCH_ENDPOINT" in server.call("POST", "/endpoints/other/invocations", body)[1]
    assert "two models are called `a`" in tailrace("serve", f"a={tmp_path}", f"a={tmp_path}", "--port", 0).stderr


def test_metrics_add_up(tmp_path):
    with Server(write_tiny(tmp_path), "--name", 'a"b') as server:
        for _ in range(2):
            ask(server, "/v1/completions", {"prompt": "0" * 20, "max_tokens": 5, "ignore_eos": True})
        assert server.call("POST", "/v1/completions", {"prompt": ""})[0] == 400
        samples = [
            it for family in text_string_to_metric_families(server.call("GET", "/metrics")[1]) for it in family.samples
        ]
    assert {sample.labels["model"] for sample in samples} == {'a"b'}
    values = {
        (it.name.removeprefix("tailrace_"), it.labels.get("outcome") or it.labels.get("le")): it.value for it in samples
    }
    expected = {
        ("requests_total", "completed"): 2,
        ("requests_total", "refused"): 1,
        ("requests_total", "cancelled"): 0,
        ("requests_waiting", None): 0,
        ("prompt_tokens_total", None): 40,
        ("cached_tokens_total", None): 16,
        ("generated_tokens_total", None): 10,
        ("time_to_first_token_seconds_count", None): 2,
        ("time_between_tokens_seconds_bucket", "+Inf"): 8,
    }
    assert {key: values[key] for key in expected} == expected
