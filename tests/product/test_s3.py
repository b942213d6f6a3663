"""Models in S3 and in archives."""

import io
import json
import tarfile
import time

import pytest
from fake_s3 import FakeS3
from harness import MODEL, assert_fails, folder_of, reference, tailrace

COMPLETION = reference()["completion"]
PART = 8 << 20


@pytest.fixture
def s3(tmp_path, monkeypatch):
    with FakeS3() as s3:
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        monkeypatch.setenv("TAILRACE_CACHE", str(tmp_path / "cache"))
        yield s3
        s3.shutdown()


def run(model, **env):
    return tailrace("run", model, COMPLETION["prompt"], "--max-tokens", 5, env=env)


def assert_runs(model):
    result = run(model)
    assert result.stdout.strip() and COMPLETION["text"].startswith(result.stdout[:-1]), result


def test_a_prefix_is_resumed_cached_and_kept_up_to_date(s3, tmp_path):
    s3.put_folder("my models/é+1", folder_of(MODEL, tmp_path / "model"))
    url, weights = "s3://bucket/my models/é+1/", "my models/é+1/model.safetensors"
    s3.fault = lambda key, first: first == 20 * PART and (time.sleep(1) or 400)
    assert_fails_last(run(url), "400", "model.safetensors")
    s3.served.clear()
    hiccups = iter([503, 500])
    s3.fault = lambda key, first: next(hiccups, None)
    assert_runs(url)
    assert (weights, 20 * PART) in s3.served and (weights, 0) not in s3.served

    s3.served.clear()
    assert_runs(url.rstrip("/"))
    assert s3.served == []
    s3.put("my models/é+1/config.json", b'{"model_type": "mamba"}')
    assert_fails(run(url), "mamba")
    assert_fails(run(url, AWS_SECRET_ACCESS_KEY="wrong"), "config.json", "credentials")


def assert_fails_last(result, *causes):
    """After any lines of progress."""
    result.stderr = result.stderr.splitlines()[-1]
    assert_fails(result, *causes)


def test_a_compiled_model_and_an_archive(s3, tmp_path):
    assert tailrace("compile", MODEL, "-o", tmp_path / "compiled").returncode == 0
    s3.put_folder("compiled", tmp_path / "compiled")
    assert_runs("s3://bucket/compiled")

    with tarfile.open(tmp_path / "model.tar.gz", "w:gz", compresslevel=0) as archive:
        archive.add(tmp_path / "compiled", "./inner")
    s3.put("output/model.tar.gz", (tmp_path / "model.tar.gz").read_bytes())
    assert_runs("s3://bucket/output/model.tar.gz")
    assert_runs(tmp_path / "model.tar.gz")
    assert "Unpacking" not in run(tmp_path / "model.tar.gz").stderr

    # It frees the archive and what was unpacked from it, and not the archive's neighbour.
    s3.put("output/other.tar.gz", (tmp_path / "model.tar.gz").read_bytes())
    assert tailrace("pull", "s3://bucket/output/other.tar.gz").returncode == 0
    [removed] = json.loads(tailrace("rm", "s3://bucket/output/model.tar.gz", "--json").stdout)
    assert removed["bytes"] == pytest.approx(2 * (tmp_path / "model.tar.gz").stat().st_size, rel=0.01)
    assert [path.name for path in tmp_path.rglob("files/*.tar.gz")] == ["other.tar.gz"]


@pytest.mark.parametrize(
    ("name", "kind", "cause"),
    [
        ("../../../outside", tarfile.REGTYPE, "would leave"),
        ("{}/outside", tarfile.REGTYPE, "would leave"),
        ("config.json", tarfile.SYMTYPE, "is a link"),
    ],
)
def test_an_archive_cannot_reach_outside_its_folder(tmp_path, name, kind, cause):
    entry = tarfile.TarInfo(name.format(tmp_path))
    entry.type, entry.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.addfile(entry, io.BytesIO())
    assert_fails(run(tmp_path / "model.tar.gz", TAILRACE_CACHE=str(tmp_path / "cache")), entry.name, cause)
    assert not list(tmp_path.rglob("outside"))


def test_a_cut_off_archive_is_named(tmp_path):
    with tarfile.open(path := tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(__file__, "config.json")
    path.write_bytes(path.read_bytes()[:-5])
    assert_fails(run(path, TAILRACE_CACHE=str(tmp_path / "cache")), "model.tar.gz", "cannot unpack")
