"""`shardkit reshard`."""

import os
import resource
import shutil

import checkpoints
import pytest
import torch
from harness import DEMO, cases, digests, expected, fixture, refusal, report, run, snapshot
from steps import left_out

# NaN and Inf are copied as they are, and damage without a finding cannot be seen.
UNCOPYABLE = [
    case for case in cases("damaged") if expected(case)["finding"] not in (None, "non-finite")
]


@pytest.mark.parametrize("case", UNCOPYABLE)
def test_damage_is_named_and_not_copied(tmp_path, case):
    status = 2 if expected(case)["finding"] in ("limit", "unknown-transform") else 1
    reason = refusal("reshard", fixture(case), tmp_path / "out", "--world-size", 3, status=status)
    assert f"error[{expected(case)['finding']}]" in reason
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("case", ["damaged/gap", "damaged/flipped-bit"])
def test_damage_in_a_key_that_is_left_out_does_not_matter(tmp_path, case):
    out = tmp_path / "out"
    done = run("reshard", fixture(case), out, "--world-size", 2, "--exclude", "embed")
    assert "2 ranks, 2 tensors, 1 object" in done.stdout
    written = digests(out)
    assert written.keys() == {"norm", "proj"}
    assert written == digests(fixture(case), "--exclude", "embed")


def test_a_dry_run_writes_nothing_and_tells_the_truth(tmp_path):
    planned = report("reshard", DEMO, tmp_path / "out", "--world-size", 3, "--dry-run")["files"]
    assert not list(tmp_path.iterdir())
    run("reshard", DEMO, tmp_path / "out", "--world-size", 3)
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "out").iterdir()}
    assert {file["name"]: file["planned_bytes"] for file in planned} == sizes | {".metadata": 0}


def test_the_output_follows_a_plan_file(tmp_path, demo_plan):
    run("reshard", DEMO, tmp_path / "out", "--plan", demo_plan)
    assert run("diff", demo_plan, tmp_path / "out").stdout == "equal: 45 keys, by layout\n"
    assert digests(tmp_path / "out") == digests(DEMO)


def test_state_of_single_ranks_is_kept_and_named(tmp_path):
    done = run("reshard", fixture("good/per_rank_keys"), tmp_path / "out", "--world-size", 6)
    assert "warning[per-rank-state]" in done.stderr
    assert "dataloader.dp_rank_{0..3}" in done.stderr
    assert len(report("inspect", tmp_path / "out")["objects"]) == 5


def test_data_that_was_copied_unchecked_is_named(tmp_path):
    done = run("reshard", fixture("good/no_crc"), tmp_path / "out", "--world-size", 2, "-v")
    assert "note[no-checksum]: there is no CRC for 8 records" in done.stderr


def test_another_copy_of_the_weights_is_left_out(tmp_path):
    source = shutil.copytree(fixture("good/hf_index"), tmp_path / "in")
    (source / "pytorch_model.bin").touch()
    written = report("reshard", source, tmp_path / "out", "--world-size", 2)
    assert left_out(written) == {"pytorch_model.bin"}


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


def limit(kind, value):
    """Options for `run` that put the program under a resource limit."""
    return {"preexec_fn": lambda: resource.setrlimit(kind, (value, value))}


def test_4096_files_work_with_256_descriptors(tmp_path):
    source = checkpoints.save({"w": torch.rand(4096, 2)}, tmp_path / "in", 1)
    few = limit(resource.RLIMIT_NOFILE, 256)
    run("reshard", source, tmp_path / "wide", "--world-size", 4096, "--threads", 16, **few)
    run("reshard", tmp_path / "wide", tmp_path / "back", "--world-size", 2, "--threads", 16, **few)
    assert digests(tmp_path / "back") == digests(source)


def test_a_file_size_limit_is_an_error_that_leaves_nothing(tmp_path, large):
    small_files = limit(resource.RLIMIT_FSIZE, 10**6)
    reason = refusal("reshard", large, tmp_path / "out", "--world-size", 3, **small_files)
    assert "File too large" in reason
    assert not list(tmp_path.iterdir())
