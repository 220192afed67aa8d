"""Real jobs resume from what shardkit wrote."""

import json
import os
import subprocess
import sys

import checkpoints
import pytest
import torch
from harness import DEMO, ROOT, report, run

THIS = pytest.param(sys.executable, id="this")


def older(version):
    """`./dev test-slow` makes these environments."""
    python = os.environ.get(
        f"SHARDKIT_PYTHON_{version.replace('.', '_')}", f"no Python for {version}"
    )
    return pytest.param(python, id=version, marks=pytest.mark.slow)


def jobs(python, work, *runs, **shared):
    """Runs (checkpoint, mesh, resume) jobs one after another, and returns what each saw."""
    results = [work / f"result{n}.pt" for n in range(len(runs))]
    arguments = [
        dict(shared, path=str(work / path), mesh=mesh, resume=resume, result=str(result))
        for (path, mesh, resume), result in zip(runs, results)
    ]
    script = ROOT / "tests/support/training.py"
    subprocess.run([python, "-W", "ignore", script, json.dumps(arguments)], check=True, timeout=500)
    return [torch.load(result) for result in results]


def assert_identical(a, b):
    torch.testing.assert_close(a["state"], b["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "pretrained", [None, pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow)]
)
def test_three_ranks_resume_what_four_saved(tmp_path, pretrained):
    (saved,) = jobs(sys.executable, tmp_path, ("w4", [4], False), pretrained=pretrained)
    run("reshard", tmp_path / "w4", tmp_path / "w3", "--world-size", 3)
    runs = ("w3", [3], True), ("w4", [3], True)
    ours, original = jobs(sys.executable, tmp_path, *runs, pretrained=pretrained)
    assert_identical(ours, saved)
    print("losses", ours["losses"], original["losses"])
    assert ours["losses"] == original["losses"]
    assert ours["losses"] == pytest.approx(saved["losses"], rel=1e-4)


@pytest.mark.parametrize("rank_files", [False, True], ids=["dcp", "rank files"])
def test_a_job_trains_with_the_learning_rate_that_was_set(tmp_path, rank_files):
    """The judge is a job that changes it in Python, after it has loaded the old one."""
    shared = {"rank_files": rank_files}
    (saved,) = jobs(sys.executable, tmp_path, ("old", [2], False), **shared)
    rule = "optim.param_groups.*.lr=0.05"
    run("reshard", tmp_path / "old", tmp_path / "new", "--world-size", 2, "--set", rule)
    (ours,) = jobs(sys.executable, tmp_path, ("new", [2], True), **shared)
    (judge,) = jobs(sys.executable, tmp_path, ("old", [2], True), lr=0.05, **shared)
    assert ours["losses"] == judge["losses"] != saved["losses"]


LAYOUTS = {
    "hsdp": {
        "mesh": {"replicate": 2, "dp": 2},
        "rules": [{"match": "*", "placements": ["Replicate", "Shard(0)"]}],
    },
    "tp": {
        "mesh": {"dp": 2, "tp": 2},
        "rules": [
            {"match": "*w1.weight*", "placements": ["StridedShard(0,2)", "Shard(0)"]},
            {"match": "*w2.weight*", "placements": ["Shard(0)", "Shard(1)"]},
            {"match": "*", "placements": ["Shard(0)", "Replicate"]},
        ],
    },
}


def test_on_a_mesh_each_rank_reads_one_chunk_a_tensor_and_the_predicted_bytes(tmp_path):
    (saved,) = jobs(sys.executable, tmp_path, ("w3", [3], False))
    for style, layout in LAYOUTS.items():
        (tmp_path / "layout.json").write_text(json.dumps(layout))
        flags = "--layout", tmp_path / "layout.json"
        predicted = report("plan", tmp_path / "w3", *flags)
        run("reshard", tmp_path / "w3", tmp_path / style, *flags)
        after, before = jobs(
            sys.executable, tmp_path, (style, [2, 2], True), ("w3", [2, 2], True), style=style
        )
        assert_identical(after, saved)
        for reads in after["asked"]:
            assert len(reads) == len(dict(reads)) > 20
        for seen, field in ((after, "load_bytes_after"), (before, "load_bytes_now")):
            assert sum(length for reads in seen["asked"] for _, length in reads) == predicted[field]


@pytest.mark.parametrize("python", [THIS, older("2.9")])
@pytest.mark.parametrize("style", ["fsdp", "hsdp", "fsdp1"])
def test_rank_files_of_four_ranks_train_on_on_three(tmp_path, python, style):
    old, new = ([2, 2], [1, 3]) if style == "hsdp" else ([4], [3])
    (saved,) = jobs(python, tmp_path, ("w4", old, False), style=style, rank_files=True)
    flags = []
    if style == "fsdp1":
        refusal = run("reshard", tmp_path / "w4", tmp_path / "w3", "--world-size", 3, status=2)
        assert "--flat-params" in refusal.stderr
        flags = ["--flat-params", tmp_path / "w4-flat-0.json"]
    done = run("reshard", tmp_path / "w4", tmp_path / "w3", "--world-size", 3, *flags)
    assert "per-rank-state" not in done.stderr  # The ranks have equal extra state.
    assert ("mesh-lost" in done.stderr) == (style == "hsdp")
    (resumed,) = jobs(python, tmp_path, ("w3", new, True), style=style, rank_files=True)
    assert_identical(resumed, saved)
    assert resumed["losses"] == pytest.approx(saved["losses"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("python", [THIS, older("2.9")])
@pytest.mark.parametrize(
    "old_style, old, mesh, new_style, new",
    [
        ("tp", [2, 2], "dp=1,tp=4", "tp", [1, 4]),
        ("tp", [2, 1], "dp=2,tp=2", "tp", [2, 2]),
        ("hsdp", [2, 2], "dp=3", "fsdp", [3]),
        ("fsdp", [3], "replicate=2,dp=2", "hsdp", [2, 2]),
    ],
)
def test_rank_files_train_on_on_another_mesh(
    tmp_path, python, old_style, old, mesh, new_style, new
):
    (saved,) = jobs(python, tmp_path, ("old", old, False), style=old_style, rank_files=True)
    run("reshard", tmp_path / "old", tmp_path / "new", "--mesh", mesh)
    (resumed,) = jobs(python, tmp_path, ("new", new, True), style=new_style, rank_files=True)
    assert_identical(resumed, saved)
    assert resumed["losses"] == pytest.approx(saved["losses"], rel=1e-4)


@pytest.mark.parametrize("python", [older("2.3"), older("2.9")])
def test_older_pytorch_loads_what_only_a_newer_one_could(tmp_path, python):
    run("reshard", DEMO, tmp_path / "out", "--world-size", 3)
    script = (
        "import pathlib, sys, torch, checkpoints; work = pathlib.Path(sys.argv[1]);"
        "torch.save(checkpoints.load(work / 'out'), work / 'seen.pt')"
    )
    subprocess.run([python, "-c", script, tmp_path], check=True, cwd=ROOT / "tests/support")
    torch.testing.assert_close(
        torch.load(tmp_path / "seen.pt"), checkpoints.load(DEMO), rtol=0, atol=0
    )
