"""Values that differ between ranks, in the files that hold their shards."""

import pytest
import torch
import torch.distributed.tensor  # Lets torch.load make DTensors.
from harness import FIXTURES, codes, digests, refusal, report, run

FLAT = FIXTURES / "ranks/verl-fsdp2-flat/ckpt"
ALLOW = "--allow", "data-position"


def saved_with(folder, values_of):
    folder.mkdir()
    for rank in range(4):
        model = torch.load(FLAT / f"model_world_size_4_rank_{rank}.pt", weights_only=False)
        torch.save({"model": model} | values_of(rank), folder / f"rank{rank}.pt")
    return folder


def random_state(rank):
    return torch.Generator().manual_seed(rank).get_state()


def own_values(rank):
    return {"rng": random_state(rank), "loader": {"files": ("a", rank // 2), "batch": 8}}


@pytest.mark.parametrize("world_size", [2, 4, 6])
def test_each_new_rank_gets_the_own_values_of_an_old_one(tmp_path, world_size):
    source = saved_with(tmp_path / "in", own_values)
    assert report("validate", source, "--deep")["findings"] == []
    done = run("reshard", source, tmp_path / "out", "--world-size", world_size, *ALLOW)
    assert ("old rank R mod 4" in done.stderr) == (world_size != 4)
    run("validate", tmp_path / "out", "--deep", "--strict")
    for rank in range(world_size):
        state = torch.load(tmp_path / f"out/rank{rank}.pt", weights_only=False)
        assert list(state) == ["model", "rng", "loader"]
        assert torch.equal(state["rng"], random_state(rank % 4))
        assert state["loader"] == own_values(rank % 4)["loader"]


def test_another_format_keeps_the_value_of_every_rank(tmp_path):
    source = saved_with(tmp_path / "in", own_values)
    run("convert", source, tmp_path / "out", "--to", "dcp")
    found = digests(tmp_path / "out")
    assert len({found[key] for key in ["rng", "@1.rng", "@2.rng", "@3.rng"]}) == 4


def test_leaving_a_key_out_leaves_it_out_for_every_rank(tmp_path):
    source = saved_with(tmp_path / "in", own_values)
    run("reshard", source, tmp_path / "out", "--world-size", 2, "--exclude", "rng", *ALLOW)
    assert "rng" not in torch.load(tmp_path / "out/rank1.pt", weights_only=False)


def test_an_own_object_with_tensors_is_refused_by_name(tmp_path):
    source = saved_with(tmp_path / "in", lambda rank: {"rng": {(random_state(rank),)}})
    words = ["reshard", source, tmp_path / "out", "--world-size", 2]
    assert "'rng' differs between ranks" in refusal(*words)
    run(*words, "--exclude", "@*")


@pytest.mark.parametrize(
    "values_of, code",
    [
        (lambda rank: {"global_step": rank // 3}, "mixed-saves"),
        (lambda rank: {"optim": {"exp_avg": torch.full([3], rank / 2)}}, "replica-mismatch"),
    ],
)
def test_steps_and_weights_that_differ_are_damage(tmp_path, values_of, code):
    source = saved_with(tmp_path / "in", values_of)
    assert codes(report("validate", source, status=1)["findings"]) == {code}
    done = run("reshard", source, tmp_path / "out", "--world-size", 2, status=1)
    assert code in done.stderr


def test_a_copy_of_an_own_value_is_each_ranks_own(tmp_path):
    source = saved_with(tmp_path / "in", own_values)
    run("reshard", source, tmp_path / "out", "--world-size", 3, "--copy", "rng=twin", *ALLOW)
    run("validate", tmp_path / "out", "--deep")
    for rank in range(3):
        state = torch.load(tmp_path / f"out/rank{rank}.pt", weights_only=False)
        assert torch.equal(state["twin"], random_state(rank))
        assert torch.equal(state["rng"], random_state(rank))
