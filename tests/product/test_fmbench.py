"""FMBench's configs, as they are."""

import json

import pytest
from bench_folder import bench, rows
from cloud import Local
from harness import MODEL, Server, assert_fails, folder_of, tailrace
from scripted_server import Script, ScriptedServer

CONFIG = """\
general:
  name: {title}   # a {{brace}} stays
  model_name: unused
aws:
  region: {region}
  sagemaker_execution_role: {role_arn}
s3_read_data:
  read_bucket: {read_bucket}
  scripts_prefix: once
  scripts_prefix: twice
  source_data_prefix: source_data
  source_data_files:
  - questions.jsonl
  - absent.jsonl
  prompt_template_dir: prompt_template
  prompt_template_file: template.txt
datasets:
  prompt_template_keys: [input, context]
  ground_truth_col_key: answers
  min_iters_per_combination: 9
  min_iters_per_combination: 2
  filters:
  - language: en
    min_length_in_tokens: 1
    max_length_in_tokens: 30
    payload_file: payload_en_1-30.jsonl
  - language: en
    min_length_in_tokens: 30
    max_length_in_tokens: 99
    payload_file: payload_en_30-99.jsonl
metrics:
  dataset_of_interest: en_1-30
pricing: pricing.yml
inference_parameters:
  common:
    do_sample: yes
    max_new_tokens: 3
    n: 1
  unused:
    a: 1
experiments:
  - name: first
    model_id: a model
    ep_name: {endpoint}
    instance_type: {instance_type}
    instance_count:
    deploy: no
    inference_script: {script}
    inference_spec:
      parameter_set: common
    payload_files:
    - payload_en_1-30.jsonl
    - payload_en_30-99.jsonl
    concurrency_levels:
    - 1
    - 2
    env:
report:
  latency_budget: 60
  cost_per_10k_txn_budget: 5000
  error_rate_budget: 0
  per_inference_request_file: each.csv
"""
PRICES = """\
pricing:
  instance_based:
    my.instance: 7.2
  token_based:
    vendor.model-v1:0:
      input-per-1k-tokens: 0.003
      output-per-1k-tokens: 0.015
"""
QUESTIONS = [
    {"input": "Who?", "context": "Cafe\u0301 {x}", "answers": ["=1+1"], "language": "en"},
    {"input": "Why?", "context": "Because.", "answers": ["b"], "language": "en"},
    {"input": "When?", "context": "Now.", "answers": ["c"], "language": "en"},
    {"input": "Wer?", "context": "Niemand.", "answers": ["d"], "language": "de"},
    {"input": "What?", "context": "A long story. " * 10, "answers": ["e"], "language": "en"},
]
FIRST_PROMPT = "{Café {x}}\nWho?"
PARAMETERS = {"do_sample": True, "max_new_tokens": 3, "n": 1}


@pytest.fixture
def data(tmp_path):
    files = {
        "source_data/questions.jsonl": "\n".join(map(json.dumps, QUESTIONS)),
        "prompt_template/template.txt": "{{{context}}}\n{input}\n\n",
        "configs/pricing.yml": PRICES,
    }
    for name, text in files.items():
        (tmp_path / "fmbench-read" / name).parent.mkdir(parents=True)
        (tmp_path / "fmbench-read" / name).write_text(text)
    return tmp_path / "fmbench-read"


def flags(data, endpoint, config=CONFIG, script="ec2_predictor.py", instance_type="my.instance"):
    (data.parent / "config.yml").write_bytes(config.encode())
    values = {"title": "trial", "endpoint": endpoint, "instance_type": instance_type, "script": script}
    return [
        "--config",
        data.parent / "config.yml",
        "--tmp-dir",
        data.parent,
        *(f"-A{key}={value}" for key, value in values.items()),
    ]


def with_spec(*lines):
    return CONFIG.replace("      parameter_set: common\n", "".join(f"      {line}\n" for line in lines))


def test_a_config_runs_on_sagemaker_with_its_data_in_s3(data, tmp_path):
    with Local(tmp_path) as local:
        env, s3, bucket = (
            {"AWS_ENDPOINT_URL": local.url},
            local.client("s3"),
            "sagemaker-fmbench-read-us-east-1-000000000000",
        )
        folder_of(MODEL, data / "tokenizer", leave_out=["model.safetensors", "config.json"])
        s3.create_bucket(Bucket=bucket)
        for path in filter(lambda path: path.is_file(), data.rglob("*")):
            s3.upload_file(path, bucket, str(path.relative_to(data)))
        command = flags(data, "smol", with_spec("parameter_set: common", "stream: True"), "sagemaker_predictor.py")
        data.rename(tmp_path / "elsewhere")
        env["TAILRACE_CACHE"] = str(tmp_path / "cache")
        missing = tailrace("bench", *command, "-o", tmp_path / "out", env=env)
        assert "tailrace deploy 'a model' --name smol --instance-type my.instance" in missing.stderr.splitlines()[-1]
        assert missing.stderr.endswith(" --region us-east-1\n")
        [unused] = [line for line in missing.stderr.splitlines() if "no effect" in line]
        assert unused.split(": ")[1].split(", ") == [
            "general.model_name",
            "aws.sagemaker_execution_role",
            "s3_read_data.scripts_prefix",
            "inference_parameters.unused",
            "experiments[].deploy",
            "experiments[].env",
        ]

        local.endpoint("smol", image="tailrace", HF_MODEL_ID=MODEL)
        runs = bench(tmp_path / "out", *command, "--slo", "latency=60s", env=env)
    assert [(run["workload"][8:-6], run["concurrency"], run["requests"], run["errors"]) for run in runs] == [
        ("en_1-30", 1, 3, 0),
        ("en_1-30", 2, 4, 0),
        ("en_30-99", 1, 2, 0),
        ("en_30-99", 2, 4, 0),
    ]
    assert runs[0]["ttft_ms"]["count"] == 3 and runs[0]["endpoint_metrics"]["Invocations"] >= 3
    each = rows(tmp_path / "out/each.csv")
    assert " ".join(each[0]) == (
        "endpoint_name prompt question ground_truth base64_img payload_file do_sample max_new_tokens n completion "
        "prompt_tokens completion_tokens latency time_to_first_token time_per_output_token time_to_last_token uuid "
        "experiment_name concurrency instance_type instance_count EndpointName ModelName Image S3Uri"
    )
    assert (len(each), each[0]["prompt"], each[0]["ground_truth"], each[0]["endpoint_name"]) == (
        13,
        FIRST_PROMPT,
        '["=1+1"]',
        "smol",
    )
    summary = rows(tmp_path / "out/all_metrics_summary.csv")
    assert float(summary[1]["latency_p95"]) == runs[1]["latency_ms"]["p95"] / 1e3
    [best] = rows(tmp_path / "out/summary_metrics_for_dataset_best_option.csv")
    # The config's instance type is only pretended.
    assert (best["instance_type"], best["price_per_txn"]) == ("", "")


def test_a_config_prices_the_instances_behind_its_url(data, tmp_path):
    with ScriptedServer(lambda _: Script(whole={"generated_text": "a"})) as server:
        runs = bench(tmp_path / "out", *flags(data, server.url))
    [best] = rows(tmp_path / "out/summary_metrics_for_dataset_best_option.csv")
    assert float(best["price_per_txn"]) == pytest.approx(
        min(7.2 / 3600 / run["requests_per_second"] for run in runs[:2])
    )


@pytest.mark.parametrize(
    "spec,script,body,reply",
    [
        ([], "ec2", {"inputs": FIRST_PROMPT, "parameters": PARAMETERS}, {"generated_text": "a b c"}),
        (
            ["container_type: vllm_gpu"],
            "ec2",
            {"prompt": FIRST_PROMPT} | PARAMETERS,
            {"choices": [{"text": "a b c", "finish_reason": "stop"}]},
        ),
        (["container_type: ollama"], "ec2", {"prompt": FIRST_PROMPT} | PARAMETERS, {"model": "m", "response": "a b c"}),
        (["container_type: triton"], "ec2", {"text_input": FIRST_PROMPT} | PARAMETERS, {"text_output": "a b c"}),
        (
            ["headers: {{X-Key: hunter22}}"],
            "custom_rest",
            {"model_id": "a model", "prompt": FIRST_PROMPT} | PARAMETERS,
            {"completions": [{"text": "a b c"}]},
        ),
    ],
)
def test_a_url_gets_the_body_that_fmbench_sends(data, tmp_path, spec, script, body, reply):
    with ScriptedServer(lambda _: Script(whole=reply)) as server:
        config = with_spec("parameter_set: common", *spec)
        runs = bench(
            tmp_path / "out",
            *flags(data, f"{server.url}/x", config, f"{script}_predictor.py", "vendor.model-v1:0"),
            "--warmup",
            0,
        )
    assert (server.seen[0]["body"], server.seen[0]["path"]) == (body, "/x")
    assert server.seen[0]["headers"]["X-Key"] == ("hunter22" if script == "custom_rest" else None)
    assert runs[0]["output_tokens"] == {"total": 12, "mean": 4, "counted_by": "estimate"}
    assert runs[0]["cost"]["run"] == pytest.approx((runs[0]["prompt_tokens"]["total"] * 0.003 + 12 * 0.015) / 1e3)
    assert rows(tmp_path / "out/each.csv")[0]["completion"] == "a b c"


def test_split_parameters_are_fields_of_the_call(data, tmp_path):
    config = with_spec(
        "split_input_and_parameters: yes",
        "parameters:",
        "  ContentType: application/x-text",
        "  Accept: application/json;verbose",
    )
    with ScriptedServer(
        lambda _: Script(whole={"predicted_label": "YES", "probabilities": [1], "labels": ["YES"]})
    ) as server:
        env = {"AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME": server.url}
        bench(tmp_path / "out", *flags(data, "bert", config, "sagemaker_predictor.py"), "--warmup", 0, env=env)
    seen = server.seen[0]
    assert (seen["path"], seen["body"]) == ("/endpoints/bert/invocations", FIRST_PROMPT)
    assert (seen["headers"].get_all("Content-Type"), seen["headers"]["Accept"]) == (
        ["application/x-text"],
        "application/json;verbose",
    )
    assert rows(tmp_path / "out/each.csv")[0]["completion"] == "YES"


def test_a_parameter_that_is_a_credential_is_sent_and_not_stored(data, tmp_path):
    config = with_spec("parameters:", "  auth:", "    hf_token: hunter22", "  vaults:", "  - password: hunter33")
    with ScriptedServer(lambda _: Script(whole={"generated_text": "hunter22 hunter33"})) as server:
        bench(tmp_path / "out", *flags(data, server.url, config))
    sent = {"auth": {"hf_token": "hunter22"}, "vaults": [{"password": "hunter33"}]}
    assert server.seen[0]["body"]["parameters"] == sent
    assert not any("hunter" in path.read_text() for path in (tmp_path / "out").iterdir())


def test_a_config_is_resumed_with_a_new_credential_and_not_with_another_body(data, tmp_path):
    def resume(container, key):
        config = with_spec(f"container_type: {container}", "parameters:", f"  api_key: {key}")
        return tailrace("bench", *flags(data, server.url, config), "--resume", "-o", tmp_path / "out")

    with ScriptedServer(lambda _: Script(whole={"generated_text": "a"})) as server:
        assert [resume("djl", key).returncode for key in ("hunter22", "hunter33")] == [0, 0]
        assert "another benchmark" in resume("vllm", "hunter22").stderr


def test_files_read_alike_however_they_were_saved(data, tmp_path):
    def outcome(name, config):
        with ScriptedServer(lambda _: Script(whole={"generated_text": "a"})) as server:
            runs = bench(tmp_path / name, *flags(data, server.url, config), "--concurrency", 1)
        return [seen["body"] for seen in server.seen], [run["cost"]["price"] for run in runs]

    clean = outcome("clean", CONFIG)
    for path in filter(lambda path: path.is_file(), data.rglob("*")):
        text = (
            path.read_text()
            if path.suffix == ".txt"
            else path.read_text().replace("\n", "\n\n").replace("pricing:", "Pricing:")
        )
        text = text.replace('"language": "en"', '"language": " EN "')
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert outcome("saved", "\ufeff" + CONFIG.replace("ep_name", "EP_Name").replace("\n", "  \r\n\r\n")) == clean


def test_a_mistake_is_named_with_its_line_before_any_request(data, tmp_path):
    def line_of(text):
        return CONFIG[: CONFIG.index(text)].count("\n") + 1

    with ScriptedServer() as server:
        for old, new, cause in [
            ("{region}", "{place}", "-A place=VALUE"),
            ("{endpoint}", '"<your-endpoint-name>"', "`experiments[0].ep_name`"),
            ("    - 2\n", "    - many\n", "`experiments[0].concurrency_levels[1]`"),
            ("parameter_set: common", "parameter_set: other", "`experiments[0].inference_spec.parameter_set`"),
            ("    - payload_en_30-99.jsonl", "    - typo.jsonl", "`experiments[0].payload_files[1]`"),
            ("latency_budget: 60", "latency_budget: 1,5", "`report.latency_budget`"),
            ("error_rate_budget: 0", "error_rate_budget: 5", "`report.error_rate_budget` must be a share"),
            ("max_length_in_tokens: 99", "max_length_in_tokens: 2.000", "is 2.000, which may or may not be thousands"),
            ("dataset_of_interest: en", "dataset_of_interest:en", "`metrics` must have keys and values"),
            ("parameter_set: common", "parameter_set:\xa0common", "`experiments[0].inference_spec` must have keys"),
            ("each.csv", "../each.csv", "`report.per_inference_request_file`"),
            ("en_1-30\npricing", "none\npricing", "`metrics.dataset_of_interest`"),
            ("  - absent.jsonl", "  - hf:org/set", "`s3_read_data.source_data_files[1]`"),
            ("deploy: no", "deploy: no: yes", "not valid YAML"),
        ]:
            result = tailrace("bench", *flags(data, server.url, CONFIG.replace(old, new)), "-o", tmp_path / "out")
            last = result.stderr.splitlines()[-1]
            assert result.returncode == 1 and f"config.yml:{line_of(old)}: " in last and cause in last, last
        (data / "source_data/absent.jsonl").write_text('{"input": "a", "context": "b"}\n{"input": "a"}')
        result = tailrace("bench", *flags(data, server.url), "--tokenizer", MODEL, "-o", tmp_path / "out")
        assert_fails(result, "absent.jsonl:2: the row has no `context`")
        (data / "prompt_template/template.txt").write_text("\n")
        result = tailrace("bench", *flags(data, server.url), "--tokenizer", MODEL, "-o", tmp_path / "out")
        assert_fails(result, "template.txt:1: the template is empty")
        assert server.seen == []


def test_a_bedrock_experiment_calls_converse_and_is_priced_by_the_token(data, tmp_path):
    config = with_spec("parameters: {{max_tokens: 3, caching: no}}", "stream: True")
    with Server(MODEL, "--log-requests", "bodies", "--log-format", "json") as server:
        command = flags(data, "vendor.model-v1:0", config, "bedrock_predictor.py", "vendor.model-v1:0")
        bench(tmp_path / "out", *command, env={"AWS_ENDPOINT_URL": server.url})
    sent = server.records()[-1]
    assert sent["path"] == "/model/vendor.model-v1%3A0/converse-stream"
    assert json.loads(sent["request"])["inferenceConfig"] == {"maxTokens": 3, "temperature": 0.1, "topP": 0.9}
    run = rows(tmp_path / "out/summary.csv")[0]
    tokens = [float(run[f"{kind}_tokens_mean"]) for kind in ("prompt", "output")]
    assert float(run["cost_per_10k_transactions"]) == pytest.approx(
        10 * (0.003 * tokens[0] + 0.015 * tokens[1]), rel=1e-3
    )
