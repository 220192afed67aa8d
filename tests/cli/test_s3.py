"""Reading from S3, on a real server on loopback."""

import itertools
import json
import shutil
import subprocess
import time
import zipfile

import checkpoints
import pytest
import s3
import torch
import torch.distributed.checkpoint as dcp
from harness import BUILD, DEMO, digests, fixture, refusal, report, run, snapshot
from steps import flip, places, two_part_step

DEMO_SUMMARY = "32 tensors of 14.8 KiB in 104 chunks, 13 objects"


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


def test_latest_reads_s3(port, demo):
    found = run("latest", "s3://runs/a run+é/", "--deep", env=s3.environment(port))
    assert found.stdout == demo + "\n"


def test_a_step_of_several_parts_is_covered_whole_on_s3(tmp_path, port):
    step, env = two_part_step(tmp_path / "step"), s3.environment(port)
    remote = s3.upload(port, step, "parts/step-1")
    run("reshard", step, tmp_path / "local", "--world-size", 3)
    written = report("reshard", remote, tmp_path / "out", "--world-size", 3, env=env)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "local")
    assert places(written["warnings"], "dropped") == []

    flip(step / "rng_state_1.pth")
    s3.upload(port, step, "parts/step-2")
    listed = report("list", "s3://runs/parts", "--deep", status=1, env=env)["steps"]
    assert listed[0]["ok"]
    assert listed[1]["finding"]["file"] == "rng_state_1.pth"


def test_get_reads_s3(port, demo):
    assert run("get", demo, "step", env=s3.environment(port)).stdout == "1000\n"


def test_plan_reads_s3(port, demo):
    remote = report("plan", demo, "--world-size", 3, env=s3.environment(port))
    assert remote == report("plan", DEMO, "--world-size", 3)


def test_diff_reads_s3(port, demo):
    done = run("diff", demo, DEMO, "--values", env=s3.environment(port))
    assert done.stdout == "equal: 45 keys, by value\n"


@pytest.mark.parametrize("case", ["good/zstd", "good/hf_index", "good/verl_small"])
def test_reshard_writes_the_same_bytes_from_s3_as_from_a_folder(tmp_path, port, case):
    url = s3.upload(port, fixture(case), case)
    run("reshard", url, tmp_path / "remote", "--world-size", 3, env=s3.environment(port))
    run("reshard", fixture(case), tmp_path / "local", "--world-size", 3)
    assert snapshot(tmp_path / "remote") == snapshot(tmp_path / "local")


def test_inspect_reads_a_single_file_on_s3(port):
    file = fixture("good/torch_nested")
    url = s3.upload(port, file.parent, "single") + "/model.pt"
    assert digests(url, env=s3.environment(port)) == digests(file)


def delayed(port):
    return s3.Proxy(port, lambda request: time.sleep(0.02))


@pytest.fixture(scope="module")
def many_tensors(tmp_path_factory):
    """Too large for one request to bring several of their headers."""
    folder = tmp_path_factory.mktemp("many")
    state = {f"w{n}": torch.rand(10_000 + n) for n in range(1000)} | {"none": torch.ones(0)}
    torch.save(state, folder / "model.pt")
    return folder / "model.pt"


def test_a_file_of_many_tensors_opens_in_a_few_requests(port, many_tensors):
    url = s3.upload(port, many_tensors.parent, "many") + "/model.pt"
    with delayed(port) as proxy:
        assert "1,001 tensors" in run("inspect", url, env=s3.environment(proxy.port)).stdout
    assert len(proxy.requests) <= 10
    assert digests(url, env=s3.environment(port)) == digests(many_tensors)


def test_validate_reads_the_zip_headers_that_opening_did_not(tmp_path, port, many_tensors):
    shutil.copy(many_tensors, tmp_path)
    with zipfile.ZipFile(many_tensors) as archive:
        flip(tmp_path / "model.pt", archive.getinfo("model/data/500").header_offset)
    url = s3.upload(port, tmp_path, "garbled") + "/model.pt"
    assert "zip header" in run("validate", url, status=1, env=s3.environment(port)).stdout


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_that_another_tool_laid_out_has_its_headers_read(tmp_path, port, method):
    plain, packed = tmp_path / "plain.pt", tmp_path / "packed.pt"
    torch.save({f"w{n}": torch.rand(n) for n in range(100)}, plain)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(packed, "w", method) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    url = s3.upload(port, tmp_path, "repacked") + "/packed.pt"
    assert digests(url, env=s3.environment(port)) == digests(plain)


@pytest.mark.parametrize("case", ["ranks/own-names-tp", "good/verl_small", "zero/stage2-sgd"])
def test_the_files_of_many_ranks_are_opened_together(tmp_path, port, case):
    size = ("--mesh", "dp=12,tp=2") if case.endswith("tp") else ("--world-size", 24)
    run("reshard", fixture(case), tmp_path / "wide", *size)
    url = s3.upload(port, tmp_path / "wide", f"wide/{case}")
    with delayed(port) as proxy:
        run("inspect", url, env=s3.environment(proxy.port))
    assert len(proxy.requests) <= 5 * len(snapshot(tmp_path / "wide"))
    assert proxy.round_trips < 24


def test_objects_for_one_torch_file_are_fetched_together(tmp_path, port):
    dcp.save({f"n{n}": n for n in range(200)}, checkpoint_id=tmp_path / "in", no_dist=True)
    url = s3.upload(port, tmp_path / "in", "objects")
    with delayed(port) as proxy:
        run("convert", url, tmp_path / "out.pt", "--to", "torch", env=s3.environment(proxy.port))
    assert torch.load(tmp_path / "out.pt") == {f"n{n}": n for n in range(200)}
    assert proxy.round_trips < 50


def test_inspect_fetches_a_listing_and_the_index_over_one_connection(port, demo):
    with s3.Proxy(port) as proxy:
        shown = run("inspect", demo, env=s3.environment(proxy.port)).stdout
    assert DEMO_SUMMARY in shown
    listing, index = proxy.requests
    assert "list-type=2" in listing and "/.metadata " in index
    assert proxy.connections == 1 or not s3.MINIO  # moto closes each connection


def test_include_fetches_little_more_than_its_records(tmp_path, port):
    source = checkpoints.save(
        {f"w{n}": torch.rand(1000, 1000) for n in range(5)}, tmp_path / "in", 4
    )
    url = s3.upload(port, source, "five")
    with s3.Proxy(port) as proxy:
        flags = "--to", "safetensors", "--include", "w3"
        run("convert", url, tmp_path / "out", *flags, env=s3.environment(proxy.port))
    assert digests(tmp_path / "out") == digests(source, "--include", "w3")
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
    assert "no such bucket" in refusal("inspect", "s3://absent/x", env=s3.environment(port))
    assert "no such file" in refusal("inspect", "s3://runs/absent", env=s3.environment(port))
    redirect = s3.reply(301, "<Error><Region>us-west-2</Region></Error>")
    with s3.Proxy(port, lambda request: redirect) as proxy:
        reason = refusal("inspect", "s3://runs/x", env=s3.environment(proxy.port))
    assert "region us-west-2" in reason


@s3.needs_minio
def test_credentials_are_checked_and_never_printed(tmp_path, port, demo):
    def refused(**changes):
        return refusal("inspect", demo, "-v", env=s3.environment(port, **changes))

    def shown(**changes):
        done = run("inspect", demo, "-v", env=s3.environment(port, **changes))
        return done.stdout + done.stderr

    denied = refused(AWS_SECRET_ACCESS_KEY="hunter2hunter2", AWS_SESSION_TOKEN="hunter2")
    assert "denied" in denied and "hunter2" not in denied
    assert "set AWS_REGION" in refused(AWS_REGION="us-west-2")
    nobody = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    assert "no credentials" in refused(**nobody) and "credential_process =" in refused(**nobody)
    file = tmp_path / "credentials"
    file.write_text(
        f"[ci]\r\naws_access_key_id = {s3.ACCESS_KEY}\r\naws_secret_access_key={s3.SECRET_KEY}\r\n"
    )
    with_profile = shown(**nobody, AWS_PROFILE="ci", AWS_SHARED_CREDENTIALS_FILE=str(file))
    assert DEMO_SUMMARY in with_profile and s3.SECRET_KEY not in with_profile
    public = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject", "s3:ListBucket"],
    }
    public["Resource"] = ["arn:aws:s3:::runs", "arn:aws:s3:::runs/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [public]})
    s3.client(port).put_bucket_policy(Bucket="runs", Policy=policy)
    assert DEMO_SUMMARY in shown(**nobody)
    s3.client(port).delete_bucket_policy(Bucket="runs")
