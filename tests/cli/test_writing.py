"""reshard and convert: refusals, signals, limits, and the same under MPI."""

import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import checkpoints
import pytest
import torch
from harness import BUILD, DEMO, SHARDKIT, codes, digests, fixture, report, run, snapshot


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    tensors = {"huge": torch.rand(6000, 4000), "small": torch.rand(5, 3)}
    return checkpoints.save(tensors, tmp_path_factory.mktemp("large") / "in", 2)


def limit(kind, value):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (value, value))}


def test_a_dry_run_writes_nothing_and_tells_the_truth(tmp_path):
    planned = report("reshard", DEMO, tmp_path / "out", "--world-size", 3, "--dry-run")["files"]
    assert not list(tmp_path.iterdir())
    run("reshard", DEMO, tmp_path / "out", "--world-size", 3)
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "out").iterdir()}
    assert {file["name"]: file["planned_bytes"] for file in planned} == sizes | {".metadata": 0}


def test_nothing_but_a_checkpoint_is_replaced_and_only_by_force(tmp_path):
    source, out = shutil.copytree(DEMO, tmp_path / "in"), tmp_path / "out"
    run("reshard", source, out, "--world-size", 2)
    (tmp_path / "links").mkdir()
    for file in out.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("keep")
    before = snapshot(tmp_path)
    assert "--force" in run("reshard", source, out, "--world-size", 3, status=2).stderr
    for target in (source, source / "inner", tmp_path, tmp_path / "notes", "s3://bucket/out"):
        run("reshard", source, target, "--world-size", 3, "--force", status=2)
    run("reshard", tmp_path / "links", out, "--world-size", 3, "--force", status=2)
    run("convert", source, tmp_path / "notes/todo.txt", "--to", "torch", "--force", status=2)
    run("plan", source, "-o", tmp_path / "notes/todo.txt", status=2)
    run("convert", source, tmp_path / "new", "--to", "dcp", "--rename", r"w\d=w", status=2)
    run("convert", source, tmp_path / "new", "--to", "dcp", "--include", "nothing", status=2)
    assert snapshot(tmp_path) == before
    run("reshard", source, out, "--world-size", 3, "--force")
    assert report("inspect", out)["world_size"] == 3


def test_damage_in_a_key_that_is_left_out_does_not_matter(tmp_path):
    for case in ("gap", "flipped-bit"):
        run(
            "reshard",
            fixture(f"damaged/{case}"),
            tmp_path / case,
            "--world-size",
            2,
            "--exclude",
            "embed",
        )


def test_what_will_block_a_resume_is_named(tmp_path):
    done = run("reshard", fixture("good/per_rank_keys"), tmp_path / "out", "--world-size", 6)
    assert "dataloader.dp_rank_{0..3}" in done.stderr
    assert len(report("inspect", tmp_path / "out")["objects"]) == 5
    assert "mesh-lost" in codes(
        report("plan", fixture("good/fsdp2_tp_2x2"), "--world-size", 3)["warnings"]
    )
    assert (
        "no-checksum"
        in run("reshard", fixture("good/no_crc"), tmp_path / "b", "--world-size", 2).stderr
    )


def test_what_a_rewrite_leaves_behind_is_named(tmp_path):
    assert (
        "stale-names"
        in run("convert", DEMO, tmp_path / "a", "--to", "dcp", "--rename", "output=head").stderr
    )
    assert not run(
        "convert", DEMO, tmp_path / "b", "--to", "dcp", "--rename", "^optim=optimizer"
    ).stderr
    source = shutil.copytree(fixture("good/hf_index"), tmp_path / "hf")
    (source / "adapter_model.safetensors").touch()
    assert "adapter_model" in run("reshard", source, tmp_path / "c", "--world-size", 2).stderr
    run("convert", DEMO, tmp_path / "d", "--to", "safetensors", "--include", "step", status=2)


def test_flat_params_may_describe_keys_that_are_left_out(tmp_path):
    source = fixture("ecosystem/verl-fsdp1-shardedtensor-w4")
    flags = "--flat-params", source.parent / "flat_params.json", "--exclude", "optim.*"
    run("reshard", source, tmp_path / "out", "--world-size", 3, *flags)
    assert digests(tmp_path / "out") == digests(source, "--include", "model.*")


def test_a_source_too_large_for_the_page_cache_gives_the_same_bytes(tmp_path, large):
    source = shutil.copytree(large, tmp_path / "in")
    os.truncate(source / "__0_0.distcp", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"))
    run("reshard", source, tmp_path / "a", "--world-size", 3)
    run("reshard", large, tmp_path / "b", "--world-size", 3)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_4096_files_work_with_256_descriptors(tmp_path):
    source = checkpoints.save({"w": torch.rand(4096, 2)}, tmp_path / "in", 1)
    few = limit(resource.RLIMIT_NOFILE, 256)
    run("reshard", source, tmp_path / "wide", "--world-size", 4096, "--threads", 16, **few)
    run("reshard", tmp_path / "wide", tmp_path / "back", "--world-size", 2, "--threads", 16, **few)
    assert digests(tmp_path / "back") == digests(source)


def test_a_file_size_limit_is_an_error_that_leaves_nothing(tmp_path, large):
    done = run(
        "reshard",
        large,
        tmp_path / "out",
        "--world-size",
        3,
        status=2,
        **limit(resource.RLIMIT_FSIZE, 10**6),
    )
    assert "File too large" in done.stderr
    assert not list(tmp_path.iterdir())


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_earlier_output(tmp_path, large, stop):
    run("reshard", DEMO, tmp_path / "out", "--world-size", 2)
    earlier = snapshot(tmp_path)
    flags = [
        "--world-size",
        "3",
        "--force",
        "--compress",
        "zstd:19",
    ]  # slow, so that it is caught running
    process = subprocess.Popen(
        [SHARDKIT, "reshard", large, tmp_path / "out", *flags],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for((tmp_path / ".out.shardkit-staging/output").exists)
    assert "another run" in run("reshard", DEMO, tmp_path / "out", *flags, status=2).stderr
    process.send_signal(stop)
    assert process.wait(timeout=30) == -stop
    if stop == signal.SIGKILL:
        run(
            "reshard", DEMO, tmp_path / "out", "--world-size", 2, status=2
        )  # clears the dead run's files
    assert snapshot(tmp_path) == earlier
    assert os.listdir(tmp_path) == ["out"]


def mpirun(ranks, *words):
    options = "--allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"
    options += " --mca btl_vader_single_copy_mechanism none --mca plm isolated"
    command = ["mpirun", *options.split(), "-n", ranks, BUILD / "shardkit-mpi", *words]
    return subprocess.Popen(
        map(str, command), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process, status=0):
    out, error = process.communicate(timeout=120)
    assert process.returncode == status, error
    return out + error


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_mpi_writes_the_same_bytes(tmp_path, large, ranks):
    jobs = [
        ["reshard", large, "--world-size", 3, "--shard-dim", 1],
        ["convert", fixture("good/objects"), "--to", "torch"],
        ["reshard", fixture("good/verl_small"), "--world-size", 3],
    ]
    for n, (command, source, *flags) in enumerate(jobs):
        run(command, source, tmp_path / f"alone{n}", *flags)
        assert (
            finish(mpirun(ranks, command, source, tmp_path / f"team{n}", *flags)).count("wrote")
            == 1
        )
        assert snapshot(tmp_path / f"team{n}") == snapshot(tmp_path / f"alone{n}")


def test_mpi_finds_damage_in_a_record_that_ranks_share(tmp_path):
    source = checkpoints.save({"huge": torch.rand(20_000_000)}, tmp_path / "in", 1)
    assert "ok" in finish(mpirun(3, "validate", source, "--finite"))
    with open(source / "__0_0.distcp", "r+b") as file:
        file.seek(70_000_000)
        file.write(b"damage")
    assert finish(mpirun(3, "validate", source, "--deep"), status=1).count("error[checksum]") == 1
    assert "checksum" in finish(
        mpirun(3, "reshard", source, tmp_path / "out", "--world-size", 2), status=1
    )
    assert not (tmp_path / "out").exists()


def test_mpi_ends_with_nothing_published_when_a_rank_is_killed(tmp_path, large):
    job = mpirun(
        3,
        "reshard",
        large,
        tmp_path / "out",
        "--world-size",
        2000,
        "--shard-dim",
        1,
        "--memory",
        "1MiB",
    )
    wait_for((tmp_path / ".out.shardkit-staging/output").exists)
    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode != 0
    assert not (tmp_path / "out").exists()
