"""shardkit-mpi gives the results of shardkit, with the work shared between ranks."""

import os
import signal
from pathlib import Path

import checkpoints
import pytest
import torch
from harness import BUILD, fixture, run, snapshot, wait_for_copy
from mpi import finish, mpirun
from steps import flip, two_part_step
from subclasses import eight_bit


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_mpi_writes_the_same_bytes(tmp_path, large, ranks):
    jobs = [
        ["reshard", large, "--world-size", 3, "--shard-dim", 1],
        ["convert", fixture("good/objects"), "--to", "torch"],
        ["reshard", fixture("good/verl_small"), "--world-size", 3],
        ["reshard", large, "--world-size", 4, "--shard-dim", 1, "--compress", "zstd:1"],
    ]
    for n, (command, source, *flags) in enumerate(jobs):
        alone, team = tmp_path / f"alone{n}", tmp_path / f"team{n}"
        run(command, source, alone, *flags)
        printed = finish(mpirun(ranks, command, source, team, *flags))
        assert printed.count("wrote") == 1
        assert snapshot(team) == snapshot(alone)


def test_mpi_takes_a_whole_step(tmp_path):
    step = two_part_step(tmp_path / "step")
    run("reshard", step, tmp_path / "alone", "--world-size", 3)
    finish(mpirun(3, "reshard", step, tmp_path / "team", "--world-size", 3))
    assert snapshot(tmp_path / "team") == snapshot(tmp_path / "alone")
    flip(step / "rng_state_1.pth")
    for words in (
        ["validate", step, "--deep"],
        ["reshard", step, tmp_path / "out", "--world-size", 3],
    ):
        assert "error[checksum] cpu in rng_state_1.pth" in finish(mpirun(3, *words), status=1)


def test_mpi_proves_master_weights_and_writes_a_manifest(tmp_path, optimizers):
    source = optimizers / "float32-tp2-pp2/run"
    run("reshard", source, tmp_path / "alone", "--world-size", 3)
    finish(mpirun(3, "reshard", source, tmp_path / "team", "--world-size", 3))
    assert "iter_0000003/integrity.json" in snapshot(tmp_path / "team")
    assert snapshot(tmp_path / "team") == snapshot(tmp_path / "alone")


def test_mpi_makes_missing_parents_and_refuses_the_source_as_a_target(tmp_path, large):
    run("reshard", large, tmp_path / "alone", "--world-size", 3)
    finish(mpirun(3, "reshard", large, tmp_path / "a/b/out", "--world-size", 3))
    assert snapshot(tmp_path / "a/b/out") == snapshot(tmp_path / "alone")
    words = "reshard", tmp_path / "alone", tmp_path / "alone/inner", "--world-size", 2
    assert finish(mpirun(3, *words), status=2).count("overlaps the source") == 1


def test_mpi_finds_damage_in_a_record_that_ranks_share(tmp_path):
    source = checkpoints.save({"huge": torch.rand(20_000_000)}, tmp_path / "in", 1)
    assert f"{source}: ok" in finish(mpirun(3, "validate", source, "--finite"))
    with open(source / "__0_0.distcp", "r+b") as file:
        file.seek(70_000_000)
        file.write(b"damage")
    printed = finish(mpirun(3, "validate", source, "--deep"), status=1)
    assert printed.count("error[checksum]") == 1
    printed = finish(mpirun(3, "reshard", source, tmp_path / "out", "--world-size", 2), status=1)
    assert "error[checksum] huge" in printed
    assert not (tmp_path / "out").exists()


def test_mpi_reports_what_objects_hold_and_need_once(tmp_path):
    state = {f"state{n}": eight_bit(torch.nan if n == 4 else 1.0) for n in range(5)}
    torch.save(state | {"pair": (torch.tensor([torch.inf]),)}, tmp_path / "a.pt")
    run("convert", tmp_path / "a.pt", tmp_path / "in", "--to", "dcp")
    alone = run("validate", tmp_path / "in", "--finite", "-v", status=1).stdout
    assert (alone.count("error[non-finite]"), alone.count("note[not-portable]")) == (2, 1)
    assert alone in finish(mpirun(3, "validate", tmp_path / "in", "--finite", "-v"), status=1)


def test_mpi_ends_with_nothing_published_when_a_rank_is_killed(tmp_path, large):
    flags = "--world-size", 2000, "--shard-dim", 1, "--memory", "1MiB"
    job = mpirun(3, "reshard", large, tmp_path / "out", *flags)
    wait_for_copy(tmp_path / "out")
    ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(ranks[-1]), signal.SIGKILL)
    printed, _ = job.communicate(timeout=60)
    # mpirun reports a rank's death by a signal as a shell does.
    assert job.returncode == 128 + signal.SIGKILL
    assert "wrote" not in printed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [["--memory", "3MiB"], ["--threads", 7]])
def test_ranks_with_other_means_write_the_same_bytes(tmp_path, large, flags):
    run("convert", large, tmp_path / "alone", "--to", "safetensors")
    words = "convert", large, tmp_path / "team", "--to", "safetensors"
    finish(mpirun(1, *words, *flags, ":", "-n", 2, BUILD / "shardkit-mpi", *words))
    assert snapshot(tmp_path / "team") == snapshot(tmp_path / "alone")
