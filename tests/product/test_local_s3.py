"""The S3 of `tailrace local`, through boto3 and the AWS CLI."""

import base64
import json
import os
import subprocess
import zlib
from itertools import product

import boto3
import pytest
from cloud import Local, refused
from harness import ROOT, environment


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with Local(tmp_path_factory.mktemp("local")) as local:
        local.client("s3").create_bucket(Bucket="things")
        yield local


def test_objects_come_back_as_they_were_put(local, tmp_path):
    s3, large = local.client("s3"), os.urandom(20 << 20)
    keys = ["../../escape", "/rooted", "a b+c&d=é%41", "dir/", "dir/one", "dir/sub/two", "line\nbreak"]
    for key in keys:
        s3.put_object(Bucket="things", Key=key, Body=key.encode())
    assert [s3.get_object(Bucket="things", Key=key)["Body"].read().decode() for key in keys] == keys
    assert [
        path.resolve().is_relative_to(local.state / "s3/things") for path in local.state.parent.rglob("escape")
    ] == [True]
    for operation in ("list_objects_v2", "list_objects"):
        pages = s3.get_paginator(operation).paginate(Bucket="things", PaginationConfig={"PageSize": 2})
        assert [it["Key"] for page in pages for it in page["Contents"]] == keys
    level = s3.list_objects_v2(Bucket="things", Prefix="dir/", Delimiter="/")
    assert ([it["Key"] for it in level["Contents"]], level["CommonPrefixes"]) == (
        ["dir/", "dir/one"],
        [{"Prefix": "dir/sub/"}],
    )

    (tmp_path / "up").write_bytes(large)
    s3.upload_file(tmp_path / "up", "things", "large")
    s3.download_file("things", "large", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == large
    assert s3.get_object(Bucket="things", Key="large", Range="bytes=-3")["Body"].read() == large[-3:]
    for code, call in [
        ("NoSuchKey", lambda: s3.get_object(Bucket="things", Key="dir")),
        ("NoSuchBucket", lambda: s3.put_object(Bucket="absent", Key="a", Body=large)),
        ("BadDigest", lambda: s3.put_object(Bucket="things", Key="a", Body=b"a", ChecksumCRC32="AAAAAA==")),
        ("NoSuchUpload", lambda: s3.list_parts(Bucket="things", Key="a", UploadId="../s3")),
        ("BucketNotEmpty", lambda: s3.delete_bucket(Bucket="things")),
    ]:
        with refused(code):
            call()
    boto3.resource("s3", endpoint_url=local.url).Bucket("things").objects.all().delete()
    assert list((local.state / "s3/things").iterdir()) == []


def copy_in(local, bucket, keys):
    for key in keys:
        path = local.state / "s3" / bucket / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def listed(page):
    return sorted(
        [it["Key"] for it in page.get("Contents", [])] + [it["Prefix"] for it in page.get("CommonPrefixes", [])]
    )


def test_pages_of_any_size_make_up_the_listing(local):
    # `-` sorts before `/`, and `0` after it.
    keys = ["a-b", "a/b", "a/c/d", "a/c/e-f", "a/c-", "a0", "b/a-1", "b/a-2/x", "b/a-3", "b/c/d/e", "c"]
    copy_in(local, "paged", keys)
    (local.state / "s3/paged/b/empty").mkdir()

    def shortened(key, prefix, delimiter):
        start, found, _ = key.removeprefix(prefix).partition(delimiter or "no delimiter")
        return prefix + start + found

    for prefix, delimiter, after, size in product(["", "a", "a/", "b/a"], ["", "/", "-"], ["", "a/c/d"], [1, 2, 99]):
        names = {shortened(key, prefix, delimiter) for key in keys if key.startswith(prefix)}
        expected = sorted(name for name in names if name > after)
        asked = {"Bucket": "paged", "Prefix": prefix, "Delimiter": delimiter, "PaginationConfig": {"PageSize": size}}
        for operation, start in [("list_objects_v2", "StartAfter"), ("list_objects", "Marker")]:
            pages = local.client("s3").get_paginator(operation).paginate(**asked, **{start: after})
            in_pages = [expected[at : at + size] for at in range(0, len(expected) or 1, size)]
            assert list(map(listed, pages)) == in_pages, (operation, asked, after)


def test_a_later_page_has_what_was_put_and_lacks_what_was_deleted(local):
    s3 = local.client("s3")
    copy_in(local, "changing", "abce")
    first = s3.list_objects_v2(Bucket="changing", MaxKeys=1)
    s3.delete_object(Bucket="changing", Key="b")
    second = s3.list_objects_v2(Bucket="changing", MaxKeys=1, ContinuationToken=first["NextContinuationToken"])
    s3.put_object(Bucket="changing", Key="d", Body=b"")
    rest = s3.list_objects_v2(Bucket="changing", ContinuationToken=second["NextContinuationToken"])
    assert list(map(listed, [first, second, rest])) == [["a"], ["c"], ["d", "e"]]


def test_folders_without_files_are_in_nothings_way(local, tmp_path):
    s3, bucket = local.client("s3"), local.state / "s3/hollow"
    for folder in (bucket / "a/b/c", bucket / "d/e", tmp_path / "inner"):
        folder.mkdir(parents=True)
    s3.put_object(Bucket="hollow", Key="a", Body=b"1")
    assert s3.get_object(Bucket="hollow", Key="a")["Body"].read() == b"1"
    s3.delete_object(Bucket="hollow", Key="a")
    (bucket / "link").symlink_to(tmp_path)
    with refused("BucketNotEmpty"):
        s3.delete_bucket(Bucket="hollow")
    (bucket / "link").unlink()
    (bucket / "f/g").mkdir(parents=True)
    s3.delete_bucket(Bucket="hollow")
    assert not bucket.exists() and (tmp_path / "inner").is_dir()


def test_a_body_in_aws_chunks_is_decoded_whole_or_refused(local):
    checksum = base64.b64encode(zlib.crc32(b"hello world").to_bytes(4, "big"))
    body = b"6;chunk-signature=0\r\nhello \r\n5\r\nworld\r\n0\r\nx-amz-checksum-crc32:%s\r\n\r\n" % checksum
    headers = {"x_amz_content_sha256": "STREAMING-UNSIGNED-PAYLOAD-TRAILER", "x_amz_decoded_content_length": "11"}
    local.client("s3").create_bucket(Bucket="chunks")
    assert local.send("PUT", "/chunks/a", body, **headers)[0] == 200
    for damaged in (body[:36], body.replace(b"world", b"wOrld")):
        assert local.send("PUT", "/chunks/a", damaged, **headers)[0] == 400
    assert local.send("GET", "/chunks/a") == (200, "hello world")


def test_the_aws_cli(local, tmp_path):
    def aws(*arguments):
        script = "import loopback, sys; from awscli.clidriver import main; sys.exit(main())"
        env = environment({"AWS_ENDPOINT_URL": local.url, "PYTHONPATH": str(ROOT / "tests/clients")})
        command = [ROOT / "target/clients/moto/bin/python", "-c", script, *arguments]
        return subprocess.run(command, env=env, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_bytes(os.urandom(9 << 20))
    aws("s3", "mb", "s3://cli")
    aws("s3", "sync", "model", "s3://cli/model")
    assert aws("s3", "sync", "model", "s3://cli/model") == ""
    local.endpoint("cli", data="s3://cli/model/")
    assert (
        aws("sagemaker", "describe-endpoint", "--endpoint-name", "cli", "--query", "EndpointStatus") == '"InService"\n'
    )
    aws("sagemaker-runtime", "invoke-endpoint", "--endpoint-name", "cli", "--body", "{}", "reply")
    assert json.loads((tmp_path / "reply").read_text())["files"] == {"weights": 9 << 20}
