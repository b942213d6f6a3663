"""`tailrace image`, with a real registry, skopeo and umoci."""

import base64
import hashlib
import json
import os
import shutil
import struct
import subprocess
import tarfile
import threading
import urllib.request

import pytest
from cloud import Moto, Service
from harness import BINARY, MODEL, assert_fails, environment, folder_of, reference, tailrace, wait_for
from recorder import Recorder

# For the password `secret`.
USER = "user:$2b$04$/C1etummF.2gJKCNdtwvTenBBVuZz6OnqXA8iQ7Z71b.d9EE0RkMy"
SMALL = shutil.which("true")


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    with Service(folder / "log") as registry:
        registry.host = f"127.0.0.1:{registry.port}"
        (folder / "users").write_text(USER)
        auth = {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
        config = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(folder)}}, "auth": auth}
        (folder / "registry.yml").write_text(json.dumps(config | {"http": {"addr": registry.host}}))
        (folder / "config.json").write_text(
            json.dumps({"auths": {registry.host: {"auth": base64.b64encode(b"user:secret").decode()}}})
        )
        registry.env = {"DOCKER_CONFIG": str(folder)}
        registry.launch("docker-registry", "serve", folder / "registry.yml")
        yield registry


def image(*flags, env=None):
    result = tailrace("image", *flags, "--json", env=env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def copy(source, target):
    login = ["--src-tls-verify=false", "--src-creds=user:secret", "--dest-tls-verify=false", "--dest-creds=user:secret"]
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", *login, source, target], check=True)


def unpack(source, folder):
    """The root, and how its process is to be run."""
    copy(source, f"oci:{folder}-layout:it")
    subprocess.run(["umoci", "unpack", "--rootless", "--image", f"{folder}-layout:it", folder], check=True)
    return folder / "rootfs", json.loads((folder / "config.json").read_text())["process"]


def inside(root, process, *variables):
    as_root = [] if os.geteuid() == 0 else [shutil.which("unshare"), "--map-root-user"]
    chroot = shutil.which("chroot", path=f"{os.environ['PATH']}:/usr/sbin")
    return ["env", "-i", *process["env"], *variables, *as_root, chroot, root, *process["args"]]


def test_the_pushed_image_serves_from_inside_its_root(registry, tmp_path):
    pushed = image("--push", f"{registry.host}/team/tailrace:1", env=registry.env)
    root, process = unpack(f"docker://{registry.host}/team/tailrace@{pushed['digest']}", tmp_path / "bundle")
    assert (
        pushed["bytes"] < sum(path.stat().st_size for path in root.rglob("*")) < 60e6 and process["args"][-1] == "serve"
    )
    assert "TAILRACE_IN_CONTAINER=1" in process["env"]
    shutil.copytree(folder_of(MODEL, tmp_path / "model"), root / "opt/ml/model", dirs_exist_ok=True)
    with Service(tmp_path / "log") as container:
        container.launch(*inside(root, process, f"SAGEMAKER_BIND_TO_PORT={container.port}", "TAILRACE_HOST=127.0.0.1"))
        wait_for(lambda: "Try: " in container.log)
        assert urllib.request.urlopen(f"{container.url}/ping").status == 200
        completion = reference()["completion"]
        body = {"inputs": completion["prompt"], "parameters": {"max_new_tokens": 8, "return_full_text": False}}
        request = urllib.request.Request(
            f"{container.url}/invocations", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        [answer] = json.load(urllib.request.urlopen(request))
        assert len(answer["generated_text"]) > 20 and completion["text"].startswith(answer["generated_text"])

    # A download needs the certificates, and a look-up of the host.
    (root / "etc/hosts").write_text("127.0.0.1 hub.test\n")
    process["args"][-1:] = ["run", "some/model", "Hi"]
    fetching = subprocess.run(
        inside(root, process, f"HF_ENDPOINT=https://hub.test:{container.port}"), capture_output=True, text=True
    )
    assert "Connection refused" in fetching.stderr, fetching.stderr


def test_a_cuda_image_loads_its_libraries_and_the_driver_that_is_mounted(emulator, tiny, tmp_path):
    libraries = emulator(2000)
    env = {"TAILRACE_CUDA_LIBRARIES": str(libraries)}
    image("--cuda", "-o", tmp_path / "cuda.tar", env=env)
    root, process = unpack(f"oci-archive:{tmp_path}/cuda.tar", tmp_path / "bundle")
    names = {path.name for path in (root / "opt/tailrace/lib").iterdir()}
    assert names >= {"libnvrtc.so.12", "libcublas.so.12", "libnccl.so.2"} and "libcuda.so.1" not in names
    assert "NVIDIA_VISIBLE_DEVICES=all" in process["env"]
    shutil.copytree(tiny, root / "model")
    process["args"][-1:] = ["run", "/model", "a"]
    assert_fails(subprocess.run(inside(root, process), capture_output=True, text=True), "no NVIDIA driver")
    # The emulated NVRTC, which is the last thing that it needs, finds no g++ in there.
    shutil.copytree(libraries, root / "usr/lib64", ignore=lambda _, all: set(all) - {"libcuda.so.1", "gpus"})
    assert_fails(subprocess.run(inside(root, process), capture_output=True, text=True), "NVRTC 12.0 cannot compile")

    (libraries / "libnccl.so.2").unlink()
    assert_fails(tailrace("image", "--cuda", "-o", tmp_path / "cuda.tar", env=env), "has no libnccl.so.2")


def test_the_same_input_gives_the_same_bytes(registry, tmp_path):
    other = shutil.copy(BINARY, tmp_path / "another name")
    os.utime(other, (1, 1))
    first = image("-o", tmp_path / "a.tar", "--push", f"{registry.host}/same", env=registry.env)
    assert image("-o", tmp_path / "b.tar", "--binary", other)["digest"] == first["digest"]
    assert (tmp_path / "a.tar").read_bytes() == (tmp_path / "b.tar").read_bytes()
    assert image("-o", tmp_path / "b.tar", "--binary", SMALL)["digest"] != first["digest"]
    for transport in ("oci-archive", "docker-archive"):
        root, _ = unpack(f"{transport}:{tmp_path}/a.tar", tmp_path / transport)
        assert (root / "opt/tailrace/bin/tailrace").read_bytes() == other.read_bytes()


def arm_program(path):
    """The header of a static program for arm64."""
    path.write_bytes(
        b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + struct.pack("<HHIQQQI6H", 2, 183, 1, 0, 0, 0, 0, 64, 56, 0, 64, 0, 0)
    )
    return path


def test_a_base_keeps_its_files_and_variables(registry, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/marker").write_text("from the base")
    name, base = f"{tmp_path}/layout:it", f"{registry.host}/base:1"
    steps = [
        ("init", "--layout", tmp_path / "layout"),
        ("new", "--image", name),
        ("insert", "--rootless", "--image", name, tmp_path / "files", "/etc"),
    ]
    for step in [*steps, ("config", "--image", name, "--config.env", "KEPT=yes", "--config.entrypoint", "theirs")]:
        subprocess.run(["umoci", *step], check=True)
    copy(f"oci:{name}", f"docker://{base}")
    image("--base", base, "--push", f"{registry.host}/built", "-o", tmp_path / "built.tar", env=registry.env)
    for index, source in enumerate([f"docker://{registry.host}/built", f"oci-archive:{tmp_path}/built.tar"]):
        root, process = unpack(source, tmp_path / str(index))
        assert (root / "etc/marker").read_text() == "from the base" and "KEPT=yes" in process["env"]
        assert "container" in subprocess.check_output([*inside(root, process), "--help"], text=True)

    arm, output = arm_program(tmp_path / "arm"), ["-o", tmp_path / "arm.tar"]
    assert image("--binary", arm, *output)["architecture"] == "arm64"
    config = json.loads(subprocess.check_output(["skopeo", "inspect", "--config", f"oci-archive:{tmp_path}/arm.tar"]))
    assert (config["architecture"], config["config"]["Entrypoint"]) == ("arm64", ["/opt/tailrace/bin/tailrace"])
    if os.uname().machine == "x86_64":
        assert_fails(
            tailrace("image", "--binary", arm, "--base", base, *output, env=registry.env), "is for amd64, not arm64"
        )


def test_ecr_gets_a_repository_and_gives_a_base(tmp_path):
    name = "123456789012.dkr.ecr.eu-west-1.amazonaws.com/team/serving:v1"
    with Moto(tmp_path) as moto, Recorder(moto) as aws:
        pushed = image("--push", name, "--binary", SMALL, "-o", tmp_path / "first.tar", env=aws.env)
        calls = aws.changes()
        assert calls[0].action == "ecr:CreateRepository" and calls[0].input["repositoryName"] == "team/serving"
        assert pushed["digest"] == "sha256:" + hashlib.sha256(calls[-1].input["imageManifest"].encode()).hexdigest()
        image("--push", name, "--binary", SMALL, env=aws.env)
        assert aws.changes() == []

        # moto keeps no layers to give back.
        with tarfile.open(tmp_path / "first.tar") as archive:
            aws.presigned = {
                f"/presigned/sha256:{it.name.split('/')[-1]}": archive.extractfile(it).read() for it in archive
            }
        aws.before = lambda call: (
            {"downloadUrl": f"{aws.url}/presigned/{call.input['layerDigest']}"} if "layerDigest" in call.input else None
        )
        image("--base", name, "-o", tmp_path / "second.tar", env=aws.env)
        unpack(f"oci-archive:{tmp_path}/second.tar", tmp_path / "bundle")
        aws.presigned = dict.fromkeys(aws.presigned, b"{}")
        assert_fails(tailrace("image", "--base", name, "-o", tmp_path / "second.tar", env=aws.env), "other bytes")


def test_a_rerun_clears_away_what_a_kill_has_left(tmp_path):
    command = ["--binary", SMALL, "-o", tmp_path / "a.tar"]
    name = "123456789012.dkr.ecr.us-east-1.amazonaws.com/base:1"
    (services := tmp_path / "services").mkdir()
    with Moto(services) as moto, Recorder(moto) as aws:
        image(*command, "--push", name, env=aws.env)
        before = (tmp_path / "a.tar").read_bytes()
        with tarfile.open(tmp_path / "a.tar") as archive:
            blobs = {f"sha256:{it.name.split('/')[-1]}": archive.extractfile(it).read() for it in archive}
        aws.presigned = {f"/presigned/{digest}": blob for digest, blob in blobs.items()}
        is_writing, may_go_on = threading.Event(), threading.Event()

        def hold_back_the_layers(call):
            """A base's layers are fetched while the archive is written."""
            if digest := call.input.get("layerDigest"):
                if blobs[digest].startswith(b"\x1f\x8b"):
                    is_writing.set()
                    may_go_on.wait(60)
                return {"downloadUrl": f"{aws.url}/presigned/{digest}"}

        aws.before = hold_back_the_layers
        with subprocess.Popen([BINARY, "image", *command, "--base", name], env=environment(aws.env)) as writer:
            assert is_writing.wait(60)
            [partial] = tmp_path.glob(".*")
            image(*command)
            assert partial.exists()
            writer.kill()
        may_go_on.set()
    assert (tmp_path / "a.tar").read_bytes() == before and partial.exists()
    image(*command)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "services"]


def test_only_a_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_fails(tailrace("image", "--binary", SMALL, "-o", tmp_path / "pipe"), "name a file")
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("file")
    image("--binary", SMALL, "-o", tmp_path / "link")
    assert (tmp_path / "pipe").is_fifo() and (tmp_path / "link").is_symlink() and tarfile.is_tarfile(tmp_path / "file")


def test_a_file_of_the_users_is_not_replaced(tmp_path):
    program = shutil.copy(SMALL, tmp_path / "program")
    with tarfile.open(tmp_path / "model.tar", "w") as archive:
        archive.add(program, "weights")
    for path in (program, tmp_path / "model.tar"):
        before = path.read_bytes()
        assert_fails(tailrace("image", "--binary", program, "-o", path), path.name, "no archive of `tailrace image`")
        assert path.read_bytes() == before


def test_a_failure_names_its_cause(registry, tmp_path):
    small, output = ["image", "--binary", SMALL], ["-o", tmp_path / "a.tar"]
    no_login = {"DOCKER_CONFIG": str(tmp_path)}
    assert_fails(tailrace(*small, "--push", f"{registry.host}/a", env=no_login), f"docker login {registry.host}")
    assert_fails(tailrace(*small, "--push", "127.0.0.1:9/a", env=no_login), "cannot reach 127.0.0.1:9")
    assert_fails(tailrace(*small, "--push", "127.0.0.1:9/Not A Name"), "REGISTRY/REPOSITORY:TAG")
    assert_fails(tailrace(*small, "--base", f"{registry.host}/absent", *output, env=registry.env), "there is no image")
    assert_fails(tailrace("image", "--binary", __file__, *output), "not a Linux program")
    assert_fails(tailrace(*small, "-o", tmp_path / "absent/a.tar"), "absent/a.tar")
    assert list(tmp_path.iterdir()) == []
