"""A step says which files it has: in a manifest, or by the numbers in their names."""

import hashlib
import json
import shutil

import checkpoints
import pytest
import torch
from harness import complaints, refusal, run
from safetensors.torch import save_file
from steps import places, said


def test_a_file_of_another_save_does_not_match_megatrons_digests(tmp_path):
    step, other = (checkpoints.save({"w": torch.rand(4, 3)}, tmp_path / name, 2) for name in "ab")
    files = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in step.iterdir()}
    (step / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": files}))
    assert complaints(step) == []
    for number, flags in enumerate((["--to", "dcp"], ["--to", "hf"])):
        run("convert", step, tmp_path / f"out{number}", *flags)
        assert complaints(tmp_path / f"out{number}") == []
    shutil.copy(other / "__1_0.distcp", step)
    assert places(complaints(step, status=1), "checksum") == ["__1_0.distcp"]
    assert complaints(step, "--quick") == []


def test_a_folder_that_verls_manifest_lists_must_be_there(tmp_path):
    actor = tmp_path / "step/actor"
    contents = {name: {"path": f"{name}/dist_ckpt"} for name in ("model", "optimizer")}
    for name, content in contents.items():
        checkpoints.save({f"{name}.w": torch.rand(4, 3)}, actor / content["path"], 2)
    (actor / "ckpt_contents.json").write_text(json.dumps({"contents": contents}))
    assert complaints(actor.parent) == []
    run("reshard", actor.parent, tmp_path / "out", "--world-size", 3, "--exclude", "optimizer.*")
    assert complaints(tmp_path / "out") == []
    shutil.rmtree(actor / "optimizer")
    found = complaints(actor.parent, status=1)
    assert places(found, "missing-file") == ["actor/optimizer/dist_ckpt"]


def test_another_programs_file_under_a_manifests_name_is_none(tmp_path):
    step = checkpoints.save({"w": torch.rand(4, 3)}, tmp_path / "step", 2)
    (step / "integrity.json").write_text('{"files": {"gone": "checked"}}')
    (step / "ckpt_contents.json").write_text("[1]")
    assert complaints(step) == []


@pytest.mark.parametrize(
    "pattern",
    [
        "model/head/model_weight_pp-rank-1-of-2_tp-rank-{}-of-3.safetensors",
        "model_rank_{}_of_3.safetensors",
    ],
)
def test_a_name_that_counts_its_ranks_shows_that_the_last_is_lost(tmp_path, pattern):
    for rank in range(3):
        (file := tmp_path / pattern.format(rank)).parent.mkdir(parents=True, exist_ok=True)
        save_file({f"data{rank}": torch.ones(2)}, file)
    assert complaints(tmp_path) == []
    file.unlink()
    assert "has 2 of the 3 files" in said(complaints(tmp_path, status=1), "missing-file")


@pytest.mark.parametrize(
    ("pattern", "ranks", "severity"),
    [
        ("model_rank{}.pt", (0, 1, 3), "error"),
        ("optim_rank{}.pt", (1, 2, 3), "error"),
        ("rng_rank{}.pt", (0, 1, 3), "warning"),
        ("svd_rank{}.pt", (8, 16), "warning"),
    ],
)
def test_a_hole_among_the_ranks_is_damage_where_they_hold_shares(
    tmp_path, pattern, ranks, severity
):
    for name in ("weights.pt", *map(pattern.format, ranks)):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    [finding] = complaints(tmp_path, status=int(severity == "error"))
    assert (finding["code"], finding["severity"]) == ("rank-hole", severity)


def test_a_later_piece_alone_is_no_model(tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    save_file({"w": torch.ones(2)}, model / "model-rank-1-part-0.safetensors")
    assert "none for rank 0" in said(complaints(model, status=1), "missing-file")
    assert "none for rank 0" in refusal("convert", model, tmp_path / "out", "--to", "hf", status=1)


@pytest.mark.parametrize("pattern", ["mp_rank_0{}/model_optim_rng.pt", "state_rank{}.pt"])
def test_files_of_a_series_must_count_the_same_steps(tmp_path, pattern):
    def save(rank, iteration, adam_step):
        (file := tmp_path / pattern.format(rank)).parent.mkdir(exist_ok=True)
        optimizer = {"state": {0: {"step": torch.tensor(adam_step)}}, "param_groups": [{"lr": 1.0}]}
        torch.save({"w": torch.ones(2), "iteration": iteration, "optimizer": optimizer}, file)

    for rank in range(3):
        save(rank, 20, 20.0)
    assert complaints(tmp_path) == []
    save(1, 20, 10.0)
    assert places(complaints(tmp_path), "uneven-steps") == [pattern.format(1)]
    save(1, 10, 10.0)
    [finding] = complaints(tmp_path, status=1)
    assert (finding["code"], finding["file"]) == ("mixed-saves", pattern.format(1))
