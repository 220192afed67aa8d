"""Reading from S3, on a real server on loopback."""

import itertools
import json
import subprocess
import time

import checkpoints
import pytest
import s3
import torch
from harness import BUILD, DEMO, digests, fixture, report, run, snapshot


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with s3.server(tmp_path_factory.mktemp("server")) as listening:
        yield listening


@pytest.fixture(scope="module")
def demo(port):
    return s3.upload(port, DEMO, "a run+é/step-1000")


def test_the_store_suite_passes_on_a_folder_and_on_s3(tmp_path, port):
    files = {"a b+c&d=%20.bin": b"0123456789", "empty": b"", "é重 dir/ü+.txt": b"inner"}
    files["large"] = b"".join(bytes([n]) * 100_000 for n in range(30))
    files |= {f"many/f {n:04}+": b"x" for n in range(1010)}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    for path in (str(tmp_path), s3.upload(port, tmp_path, "suite")):
        command = [BUILD / "shardkit-tests", "--test-suite=store"]
        done = subprocess.run(
            command, env=s3.environment(port, SHARDKIT_STORE=path), capture_output=True, text=True
        )
        assert done.returncode == 0 and "5 passed" in done.stdout, done.stdout


def test_every_command_reads_s3(tmp_path, port, demo):
    env = s3.environment(port)
    assert run("latest", "s3://runs/a run+é/", "--deep", env=env).stdout == demo + "\n"
    assert run("get", demo, "step", env=env).stdout == "1000\n"
    assert report("plan", demo, "--world-size", 3, env=env) == report(
        "plan", DEMO, "--world-size", 3
    )
    run("diff", demo, DEMO, "--values", env=env)
    for case in ("good/zstd", "good/hf_index", "good/verl_small"):
        run(
            "reshard",
            s3.upload(port, fixture(case), case),
            tmp_path / "a",
            "--world-size",
            3,
            "--force",
            env=env,
        )
        run("reshard", fixture(case), tmp_path / "b", "--world-size", 3, "--force")
        assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    single = s3.upload(port, fixture("good/torch_nested").parent, "single") + "/model.pt"
    assert digests(single, env=env) == digests(fixture("good/torch_nested"))


def test_inspect_fetches_a_listing_and_the_index_over_one_connection(port, demo):
    with s3.Proxy(port) as proxy:
        run("inspect", demo, env=s3.environment(proxy.port))
    listing, index = proxy.requests
    assert "list-type=2" in listing and "/.metadata " in index
    assert proxy.connections == 1 or not s3.MINIO  # moto closes each connection


def test_include_fetches_little_more_than_its_records(tmp_path, port):
    source = checkpoints.save(
        {f"w{n}": torch.rand(1000, 1000) for n in range(5)}, tmp_path / "in", 4
    )
    url = s3.upload(port, source, "five")
    with s3.Proxy(port) as proxy:
        run(
            "convert",
            url,
            tmp_path / "out",
            "--to",
            "safetensors",
            "--include",
            "w3",
            env=s3.environment(proxy.port),
        )
    assert 4_000_000 < sum(proxy.received) < 4_100_000


def test_errors_cut_replies_and_delay_are_ridden_out(port, demo):
    faults = itertools.chain([s3.reply(503), "cut", None] * 5, itertools.repeat(None))
    with s3.Proxy(port, lambda request: time.sleep(0.005) or next(faults)) as proxy:
        assert digests(demo, "--threads", 1, env=s3.environment(proxy.port)) == digests(DEMO)
    with s3.Proxy(port, lambda request: s3.reply(503)) as proxy:
        done = run("inspect", demo, status=2, env=s3.environment(proxy.port, AWS_MAX_ATTEMPTS="3"))
    assert "after 3 attempts: HTTP 503" in done.stderr and len(proxy.requests) == 3


def test_an_object_that_changes_in_mid_read_is_an_error(port):
    url = s3.upload(port, DEMO, "changing")

    def overwrite(request):
        if "/.metadata " in request:
            s3.client(port).put_object(
                Bucket="runs", Key="changing/__1_0.distcp", Body=bytes(100_000)
            )

    with s3.Proxy(port, overwrite) as proxy:
        done = run("validate", url, "--deep", status=2, env=s3.environment(proxy.port))
    assert "__1_0.distcp changed while it was read" in done.stderr


def test_missing_things_and_a_redirect_get_their_own_messages(port):
    assert (
        "no such bucket"
        in run("inspect", "s3://absent/x", status=2, env=s3.environment(port)).stderr
    )
    assert (
        "no such file"
        in run("inspect", "s3://runs/absent", status=2, env=s3.environment(port)).stderr
    )
    with s3.Proxy(
        port, lambda request: s3.reply(301, "<Error><Region>us-west-2</Region></Error>")
    ) as proxy:
        assert (
            "region us-west-2"
            in run("inspect", "s3://runs/x", status=2, env=s3.environment(proxy.port)).stderr
        )


@pytest.mark.skipif(not s3.MINIO, reason="needs MinIO, which ./dev installs if micromamba is there")
def test_credentials_are_checked_and_never_printed(tmp_path, port, demo):
    def attempt(status, **changes):
        return run("inspect", demo, "-v", status=status, env=s3.environment(port, **changes)).stderr

    denied = attempt(2, AWS_SECRET_ACCESS_KEY="hunter2hunter2", AWS_SESSION_TOKEN="hunter2")
    assert "denied" in denied and "hunter2" not in denied
    assert "set AWS_REGION" in attempt(2, AWS_REGION="us-west-2")
    nobody = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    assert "no credentials" in attempt(2, **nobody)
    file = tmp_path / "credentials"
    file.write_text(
        f"[ci]\r\naws_access_key_id = {s3.ACCESS_KEY}\r\naws_secret_access_key={s3.SECRET_KEY}\r\n"
    )
    attempt(0, **nobody, AWS_PROFILE="ci", AWS_SHARED_CREDENTIALS_FILE=str(file))
    public = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject", "s3:ListBucket"],
    }
    public["Resource"] = ["arn:aws:s3:::runs", "arn:aws:s3:::runs/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [public]})
    s3.client(port).put_bucket_policy(Bucket="runs", Policy=policy)
    attempt(0, **nobody)
