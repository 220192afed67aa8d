"""Rank files of PyTorch 2.1, whose meshes list no ranks and name no groups."""

import pytest
import rank_pickles
from harness import codes, digests, fixture, report, run
from steps import copy

CASES = ["torch-2.1-dtensor", "torch-2.1-one-axis", "torch-2.1-sharded"]


@pytest.mark.parametrize("case", CASES)
def test_they_are_sound_and_convert(tmp_path, case):
    source = fixture(f"ranks/{case}")
    run("validate", source, "--strict")
    run("convert", source, tmp_path / "out", "--to", "dcp")
    assert digests(tmp_path / "out") == digests(source.parent / "truth.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_the_loss_of_the_last_rank_is_damage(tmp_path, case):
    source = copy(fixture(f"ranks/{case}"), tmp_path / "in")
    max(source.iterdir()).unlink()
    assert "missing-file" in codes(report("validate", source, status=1)["findings"])


def test_a_new_mesh_has_the_groups_that_pytorch_2_1_makes(tmp_path):
    """`ranks_2_1.py load` shows that version to find these groups."""
    source = fixture("ranks/torch-2.1-dtensor")
    run("reshard", source, tmp_path / "out", "--mesh", "dp=3,tp=2")
    assert digests(tmp_path / "out") == digests(source)
    weight = rank_pickles.read(tmp_path / "out/model_rank3.pt")["weight"]
    groups = rank_pickles.mesh_of(weight)["_dim_group_infos"]
    assert groups == [("ptd:2", [1, 3, 5]), ("ptd:4", [2, 3])]
