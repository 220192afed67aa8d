"""One torch.save file for each rank. test_training.py resumes real jobs from such files."""

import shutil

import pytest
import torch
from harness import fixture, refusal, report, run


def test_a_plain_optimizer_in_rank_files_is_replicated_and_keeps_its_integer_keys(tmp_path):
    state = {0: {"exp_avg": torch.rand(4, 3)}, 1: {"exp_avg": torch.rand(4)}}
    (tmp_path / "in").mkdir()
    for rank in range(2):
        torch.save({"state": state}, tmp_path / f"in/optim_world_size_2_rank_{rank}.pt")
    run("convert", tmp_path / "in", tmp_path / "out.pt", "--to", "torch")
    torch.testing.assert_close(
        torch.load(tmp_path / "out.pt")["optim"]["state"], state, rtol=0, atol=0
    )


@pytest.fixture
def unequal_copies(tmp_path):
    source = shutil.copytree(fixture("good/verl_small"), tmp_path / "in")
    for rank in range(2):
        state = {"buffer": torch.full((3,), rank)}
        torch.save(state, source / f"model_world_size_2_rank_{rank}.pt")
    return source


def test_copies_that_differ_between_ranks_get_a_warning(unequal_copies):
    [finding] = report("validate", unequal_copies, "--deep")["findings"]
    assert (finding["code"], finding["key"]) == ("replica-mismatch", "model.buffer")


def test_copies_that_differ_between_ranks_are_not_merged(tmp_path, unequal_copies):
    reason = refusal("convert", unequal_copies, tmp_path / "out", "--to", "dcp")
    assert "different values of model.buffer" in reason
    assert not (tmp_path / "out").exists()
