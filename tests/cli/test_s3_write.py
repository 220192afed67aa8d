"""Writing to S3, on a real server on loopback."""

import collections
import io
import itertools
import json
import signal
import subprocess
import threading
import time

import checkpoints
import pytest
import s3
import s3_reader
import torch
from harness import DEMO, SHARDKIT, fixture, refusal, report, run, snapshot, wait_for
from mpi import finish, mpirun
from steps import copy, flip, two_part_step

MiB = 2**20
WRITERS = {
    "dcp": ("reshard", "medium", "--world-size", 2, "--shard-dim", 1),
    "zstd": ("reshard", "medium", "--world-size", 3, "--compress", "zstd:1"),
    "safetensors": ("convert", "medium", "--to", "safetensors"),
    "torch": ("convert", "medium", "--to", "torch"),
    "hf": ("convert", "medium", "--to", "hf", "--max-shard-size", "10MB", "--dtype", "float16"),
    "from zstd": ("reshard", "good/zstd", "--world-size", 3),
    "rank files": ("reshard", "good/verl_small", "--world-size", 3),
    "zero": ("reshard", "zero/stage3-sub-groups", "--world-size", 3),
    "step": ("reshard", "step", "--world-size", 3),
    "export": ("convert", "megatron-qwen3/ckpt", "--to", "hf", "--model", "base"),
    "megatron": ("convert", "megatron-qwen3/hf", "--to", "megatron"),
}


@pytest.fixture(scope="module")
def medium(tmp_path_factory):
    """Large enough for files of several parts, with a record that crosses them."""
    tensors = {
        "large": torch.rand(2100, 2300),
        "small": torch.rand(7, 3),
        "next": torch.rand(900, 999),
    }
    return checkpoints.save(tensors, tmp_path_factory.mktemp("medium") / "in", 3)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_writer_uploads_its_local_bytes(tmp_path, port, key, medium, models, writer):
    command, name, *flags = WRITERS[writer]
    flags = [models / "megatron-qwen3/hf" if flag == "base" else flag for flag in flags]
    if name == "step":
        source = two_part_step(tmp_path / "step")
    else:
        source = {"medium": medium}.get(name) or (
            models / name if "megatron" in name else fixture(name)
        )
    local = report(command, source, tmp_path / "out", *flags)
    remote_source, env = s3.upload(port, source, f"{key}/in/{source.name}"), s3.environment(port)

    sources = {"local": source, "remote": remote_source}
    for (where, path), ranks in itertools.product(sources.items(), (1, 3)):
        target = f"{key}/{where}-{ranks}"
        words = command, path, f"s3://runs/{target}", *flags, "--json"
        printed = run(*words, env=env).stdout if ranks == 1 else finish(mpirun(3, *words, env=env))
        assert s3.snapshot(port, target) == snapshot(tmp_path / "out")
        document = json.JSONDecoder().raw_decode(printed)[0]
        assert (document["bytes"], document["warnings"]) == (local["bytes"], local["warnings"])


def test_an_upload_has_megatrons_optimizer_and_says_that_it_lacks_the_manifest(
    tmp_path, port, key, optimizers
):
    source = optimizers / "float32-tp2-pp2/run/iter_0000003"
    run("reshard", source, tmp_path / "out", "--world-size", 2)
    words = "reshard", s3.upload(port, source, f"{key}/in"), f"s3://runs/{key}/out"
    said = run(*words, "--world-size", 2, env=s3.environment(port)).stderr
    assert "warning[dropped] integrity.json" in said
    (tmp_path / "out/integrity.json").unlink()
    assert s3.snapshot(port, f"{key}/out") == snapshot(tmp_path / "out")


@pytest.mark.parametrize("flags", [[], ["--compress", "zstd"]], ids=["plain", "compressed"])
def test_pytorch_loads_from_the_bucket(port, key, medium, flags):
    run("reshard", medium, f"s3://runs/{key}", "--world-size", 2, *flags, env=s3.environment(port))
    wanted = checkpoints.load(medium)
    found = s3_reader.load({name: torch.empty_like(t) for name, t in wanted.items()}, port, key)
    assert all(torch.equal(found[name], wanted[name]) for name in wanted)


def test_one_file_is_replaced_only_with_force_and_only_if_it_is_a_checkpoint(port, key, medium):
    url, env = f"s3://runs/{key}.pt", s3.environment(port)
    run("convert", DEMO, url, "--to", "torch", env=env)
    words = "convert", medium, url, "--to", "torch"
    assert "pass --force" in refusal(*words, env=env)
    run(*words, "--force", env=env)
    found = torch.load(io.BytesIO(s3.read(port, f"{key}.pt")))
    assert torch.equal(found["large"], checkpoints.load(medium)["large"])
    assert "overlaps" in refusal("convert", url, url, "--to", "torch", "--force", env=env)
    assert "is no folder" in refusal("reshard", DEMO, url, "--world-size", 2, "--force", env=env)

    s3.client(port).put_object(Bucket="runs", Key=f"{key}.pt", Body=b"notes")
    assert "is no checkpoint" in refusal(*words, "--force", env=env)
    assert s3.read(port, f"{key}.pt") == b"notes"


def reshard(key, *flags, source=DEMO):
    return "reshard", source, f"s3://runs/{key}", "--world-size", 2, *flags


def start(words, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([SHARDKIT, *map(str, words)], env=env, text=True, **pipes)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole") / "out"
    run("reshard", DEMO, out, "--world-size", 2)
    return snapshot(out)


def test_a_prefix_that_is_not_empty_is_refused_without_a_write(port, key):
    s3.client(port).put_object(Bucket="runs", Key=f"{key}/deep/notes.txt", Body=b"x")
    with s3.Proxy(port) as proxy:
        env = s3.environment(proxy.port)
        for flags in ([], ["--force"], ["--dry-run"]):
            assert "holds 'deep/notes.txt'" in refusal(*reshard(key, *flags), env=env)
        assert "is a folder" in refusal(
            "convert", DEMO, f"s3://runs/{key}", "--to", "torch", env=env
        )
        assert "'..'" in refusal(*reshard(f"{key}2/../x"), env=env)
        run(*reshard(key + "2", "--dry-run"), env=env)
    assert {request.split()[0] for request in proxy.requests} == {"GET", "HEAD"}


def test_a_target_inside_its_source_and_a_missing_bucket_are_refused(port, key):
    source, env = s3.upload(port, DEMO, key), s3.environment(port)
    assert "overlaps the source" in refusal(*reshard(f"{key}/inner", source=source), env=env)
    assert "no such bucket" in refusal("reshard", DEMO, "s3://absent/x", "--world-size", 2, env=env)
    assert "only checkpoints go to S3" in refusal(
        "get", DEMO, "step", "-o", source + ".npy", env=env
    )


def test_nothing_is_seen_until_the_end_and_the_index_comes_last(port, key, medium):
    with s3.Proxy(port) as proxy:
        run(*reshard(key, source=medium), env=s3.environment(proxy.port))
    lines = [request.split("\r")[0] for request in proxy.requests]
    parts = [n for n, line in enumerate(lines) if s3.is_part(line)]
    completions = [n for n, line in enumerate(lines) if s3.is_completion(line)]
    assert max(parts) < min(completions) and "/.metadata?" in lines[completions[-1]]
    assert lines[-1].startswith("DELETE") and s3.LEASE in lines[-1]
    sizes = collections.defaultdict(dict)
    for n in parts:
        sizes[lines[n].split("?")[0]][lines[n]] = int(
            s3.header(proxy.requests[n], "content-length")
        )
    assert sorted(len(of_file) for of_file in sizes.values()) == [1, 2, 2]
    assert all(size == 8 * MiB for one in sizes.values() for _, size in sorted(one.items())[:-1])


@s3.needs_minio
@pytest.mark.parametrize("checksums", ["when_supported", "when_required"])
def test_the_server_verifies_each_part(port, key, whole, checksums):
    settings = {"AWS_REQUEST_CHECKSUM_CALCULATION": checksums, "AWS_MAX_ATTEMPTS": "2"}
    with s3.Proxy(port, lambda request: "garble" if s3.is_part(request) else None) as proxy:
        reason = refusal(*reshard(key), env=s3.environment(proxy.port, **settings))
    assert ("BadDigest" if checksums == "when_required" else "ChecksumMismatch") in reason
    assert s3.snapshot(port, key) == {}
    run(*reshard(key), env=s3.environment(port, **settings))
    assert s3.snapshot(port, key) == whole


def test_a_timed_out_part_and_an_error_behind_a_200_are_tried_again(port, key, whole):
    faults = {
        s3.is_part: s3.error(400, "RequestTimeout"),
        s3.is_completion: s3.error(200, "InternalError"),
    }

    def once_each(request):
        return next((faults.pop(kind) for kind in list(faults) if kind(request)), None)

    with s3.Proxy(port, once_each) as proxy:
        run(*reshard(key, "--threads", 1), env=s3.environment(proxy.port))
    assert not faults and s3.snapshot(port, key) == whole


def test_a_completion_that_says_nothing_is_not_taken_for_a_success(port, key, whole):
    replies = [s3.reply(200, "   ")]

    def break_off_once(request):
        return replies.pop() if replies and s3.is_completion(request) else None

    with s3.Proxy(port, break_off_once) as proxy:
        run(*reshard(key, "--threads", 1), env=s3.environment(proxy.port))
    assert not replies and s3.snapshot(port, key) == whole


def test_credentials_for_just_the_prefix_and_no_listing_of_uploads_suffice(port, key, whole):
    replies = [s3.error(503, "SlowDown")]

    def narrowly(request):
        method, target = request.split()[:2]
        if (method == "HEAD" and target.endswith("%A9")) or (
            method == "GET" and "uploads" in target
        ):
            return s3.reply(403)
        return replies.pop() if replies and method == "POST" else None

    with s3.Proxy(port, narrowly) as proxy:
        run(*reshard(key, "--threads", 1), env=s3.environment(proxy.port))
    assert not replies and s3.snapshot(port, key) == whole


def test_the_pointer_to_a_step_appears_after_all_of_it(port, key):
    with s3.Proxy(port) as proxy:
        words = reshard(key, source=fixture("zero/stage2-sgd"))
        run(*words, env=s3.environment(proxy.port))
    assert "/latest?" in [line for line in proxy.requests if s3.is_completion(line)][-1]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_damaged_source_leaves_nothing(tmp_path, port, key, medium, ranks):
    source = copy(medium, tmp_path / "in")
    flip(source / "__2_0.distcp", 3_000_000)
    words, env = reshard(key, source=source), s3.environment(port)
    if ranks == 1:
        printed = run(*words, status=1, env=env).stderr
    else:
        printed = finish(mpirun(ranks, *words, env=env), status=1)
    assert "error[checksum] large" in printed
    assert s3.snapshot(port, key) == {}
    assert s3.uploads(port, key, ["__0_0.distcp", "__1_0.distcp", ".metadata"]) == []


def test_a_damaged_carried_file_leaves_nothing(tmp_path, port, key):
    step = two_part_step(tmp_path / "step")
    torch.save({"state": {0: {"exp_avg": torch.rand(3000, 1000)}}}, step / "optimizer.pt")
    flip(step / "optimizer.pt")
    words = "reshard", step, f"s3://runs/{key}", "--world-size", 3
    assert "error[checksum]" in run(*words, status=1, env=s3.environment(port)).stderr
    assert s3.snapshot(port, key) == {}
    assert s3.uploads(port, key, ["optimizer.pt", "scheduler.pt"]) == []


class Gate:
    """Holds back the requests that `matches` accepts, until it is opened."""

    def __init__(self, matches):
        self.matches, self.reached, self.opened = matches, threading.Event(), threading.Event()

    def __call__(self, request):
        if self.matches(request):
            self.reached.set()
            self.opened.wait(60)


def test_a_run_at_work_keeps_its_lease_and_the_prefix_is_unfinished(port, key, whole):
    env, gate = (
        s3.environment(port),
        Gate(lambda line: s3.is_completion(line) and ".metadata" in line),
    )
    run(*reshard(f"{key}/step-1"), env=env)
    with s3.Proxy(port, gate) as proxy:
        job = start(
            reshard(f"{key}/step-2"), s3.environment(proxy.port, SHARDKIT_LEASE_SECONDS="2")
        )
        assert gate.reached.wait(60)
        time.sleep(3.5)
        assert "another run is writing" in refusal(*reshard(f"{key}/step-2", "--force"), env=env)
        for command in ("validate", "inspect"):
            done = run(command, f"s3://runs/{key}/step-2", status=1, env=env)
            assert "is unfinished" in done.stdout + done.stderr
        assert run("latest", f"s3://runs/{key}", env=env).stdout.endswith("/step-1\n")
        steps = report("list", f"s3://runs/{key}", status=1, env=env)["steps"]
        assert [step["ok"] for step in steps] == [True, False]
        gate.opened.set()
        finish(job)
    assert s3.snapshot(port, f"{key}/step-2") == whole


@s3.needs_minio
@pytest.mark.parametrize("waits_at", [s3.is_part, s3.is_completion])
def test_a_run_that_slept_past_its_lease_does_not_harm_the_next(port, key, whole, waits_at):
    gate, env = Gate(waits_at), s3.environment(port)
    with s3.Proxy(port, gate) as proxy:
        sleeper_env = s3.environment(proxy.port, SHARDKIT_LEASE_SECONDS="1")
        sleeper = start(reshard(key, "--dtype", "float64"), sleeper_env)
        assert gate.reached.wait(60)
        sleeper.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: run(*reshard(key), status=(0, 2), env=env).returncode == 0)
        finally:
            sleeper.send_signal(signal.SIGCONT)
            gate.opened.set()
        assert "another run" in finish(sleeper, status=2)
    assert s3.snapshot(port, key) == whole


@s3.needs_minio
def test_of_runs_that_start_together_one_succeeds_and_its_output_is_whole(tmp_path, port, key):
    dtypes = ["float64", "float16", "bfloat16"]
    for dtype in dtypes:
        run("reshard", DEMO, tmp_path / dtype, "--world-size", 2, "--dtype", dtype)
    # All have found the prefix empty before any asks for the lease.
    together = threading.Barrier(len(dtypes), timeout=60)

    def hold(request):
        if request.startswith("PUT") and s3.header(request, "if-none-match"):
            together.wait()

    with s3.Proxy(port, hold) as proxy:
        env = s3.environment(proxy.port)
        jobs = {dtype: start(reshard(key, "--dtype", dtype), env) for dtype in dtypes}
        errors = {dtype: job.communicate(timeout=60)[1] for dtype, job in jobs.items()}
    (winner,) = [dtype for dtype, job in jobs.items() if job.returncode == 0]
    assert s3.snapshot(port, key) == snapshot(tmp_path / winner)
    del errors[winner]
    assert all(
        "another run is writing" in text or "exists and holds" in text for text in errors.values()
    )


def test_a_dead_runs_lease_does_not_cost_anyone_their_objects(port, key, whole):
    env, lease = s3.environment(port), f"{key}/{s3.LEASE}"

    def leave_lease(files):
        body = json.dumps({"run": "dead", "seconds": 0, "files": files, "files_of": "dead"})
        s3.client(port).put_object(Bucket="runs", Key=lease, Body=body.encode())
        dry_run = *reshard(key), "--dry-run"
        wait_for(lambda: "another run" not in run(*dry_run, status=(0, 2), env=env).stderr)

    run(*reshard(key), env=env)
    leave_lease(["__0_0.distcp", "__1_0.distcp"])
    assert "holds '.metadata'" in refusal(*reshard(key), env=env)
    assert s3.snapshot(port, key).keys() == {*whole, s3.LEASE}
    # Someone has put a checkpoint of their own under the very names that the dead run had.
    leave_lease(list(whole))
    assert "holds '.metadata'" in refusal(*reshard(key), env=env)
    assert s3.snapshot(port, key) == whole
    # This one died before it had seen that the prefix was taken.
    leave_lease([])
    assert "holds '.metadata'" in refusal(*reshard(key), env=env)
    assert s3.snapshot(port, key) == whole


def test_many_ranks_on_another_axis_fit_in_little_memory(tmp_path, port, key, medium):
    flags = "--world-size", 110, "--shard-dim", 1, "--memory", "4MiB"
    run("reshard", medium, tmp_path / "out", *flags)
    (tmp_path / "scratch").mkdir()
    env = s3.environment(port, TMPDIR=str(tmp_path / "scratch"))
    run("reshard", medium, f"s3://runs/{key}", *flags, env=env)
    assert s3.snapshot(port, key) == snapshot(tmp_path / "out")
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.slow
def test_retries_outlast_a_minutes_outage(port, key, whole):
    began = []

    def fail_for_a_minute(request):
        if s3.is_part(request):
            began.append(time.monotonic())
        return s3.error(503, "SlowDown") if began and time.monotonic() < began[0] + 61 else None

    with s3.Proxy(port, fail_for_a_minute) as proxy:
        run(*reshard(key), env=s3.environment(proxy.port))
    assert s3.snapshot(port, key) == whole
