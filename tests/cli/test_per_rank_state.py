"""State that each rank keeps for itself, when the number of ranks changes."""

import argparse
import json
import pickle
import random
import shutil

import checkpoints
import numpy as np
import pytest
import torch
import torch.distributed.tensor  # Lets torch.load make DTensors.
from harness import allow_loss, codes, fixture, losses, report, run, snapshot
from steps import said
from zero_files import copy_fixture, edit, load_folder

FLAT = fixture("ranks/verl-fsdp2-flat")


def generator_state(rank):
    return torch.Generator().manual_seed(rank).get_state()


def save(value, file):
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".json":
        file.write_text(json.dumps(value))
    elif file.suffix == ".pkl":
        file.write_bytes(pickle.dumps(value))
    elif file.suffix == ".txt":
        file.write_text(str(value))
    else:
        torch.save(value, file)


def beside_dcp(folder, state_of, name="own_rank{}.pt", world=4, files=4):
    checkpoints.save({"w": torch.rand(12, 3)}, folder / "model", world)
    for rank in range(files):
        save(state_of(rank), folder / name.format(rank))
    return folder


def among_shards(folder, state_of):
    folder.mkdir()
    for rank in range(4):
        model = torch.load(FLAT / f"model_world_size_4_rank_{rank}.pt", weights_only=False)
        torch.save({"model": model} | state_of(rank), folder / f"rank{rank}.pt")
    return folder


def beside_shards(folder, state_of):
    among_shards(folder, lambda rank: {})
    for rank in range(4):
        torch.save(state_of(rank), folder / f"own_rank{rank}.pt")
    return folder


def in_zero(folder, state_of):
    tag = copy_fixture("stage3-sub-groups", folder)
    for rank in range(3):
        edit(tag, f"*rank_{rank}_*model_states.pt", lambda x, r=rank: x.update(state_of(r)))
    return folder


PLACES = [beside_dcp, among_shards, beside_shards, in_zero]


def harmless(rank):
    """Only their shapes tell the first four, and only their words the next five."""
    return {
        "a": generator_state(rank),
        "b": random.Random(rank).getstate(),
        "c": np.random.RandomState(rank).get_state(),
        "d": np.random.default_rng(rank).bit_generator.state,
        "rng": {"cuda": torch.full([16], rank, dtype=torch.uint8)},
        "loader": {"base_seed": 7 * rank, "batches": 40},
        "cuda": torch.full([16], rank, dtype=torch.uint8),
        "train_loss": rank / 7,
        "hostname": f"node{rank}",
        "rank": rank,
        "args": argparse.Namespace(local_rank=rank % 2, world_size=4),
        "log_id": "first" if rank == 0 else None,
    }


@pytest.mark.parametrize("place", PLACES)
def test_random_streams_and_equal_values_are_no_loss(tmp_path, place):
    source = place(tmp_path / "in", harmless)
    warnings = report("reshard", source, tmp_path / "out", "--world-size", 5)["warnings"]
    assert codes(warnings) - {"batch-size"} == {"per-rank-state"}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("world", [2, 5])
def test_a_position_is_a_loss_wherever_it_lies(tmp_path, place, world):
    source = place(tmp_path / "in", lambda rank: harmless(rank) | {"at": ("part", 9 * rank)})
    out = tmp_path / "out"
    assert losses("plan", source, "--world-size", world)["data-position"].endswith(": at\n")
    words = ["reshard", source, out, "--world-size", world]
    assert set(losses(*words, "--dry-run")) == {"data-position"}
    allow_loss("data-position", ": at", out, *words)
    if place is in_zero:
        files = [file for file in load_folder(out / "global_step3").values() if "at" in file]
    else:
        names = "rank*.pt" if place is among_shards else "own_rank*.pt"
        files = [torch.load(file, weights_only=False) for file in sorted(out.glob(names))]
    old = 3 if place is in_zero else 4
    ranks = range(old if place is beside_dcp else world)
    assert [file["at"][1] for file in files] == [9 * (rank % old) for rank in ranks]


@pytest.mark.parametrize("place", PLACES)
def test_positions_fit_as_many_ranks_as_saved_them(tmp_path, place):
    source = place(tmp_path / "in", lambda rank: {"at": 9 * rank})
    world = 3 if place is in_zero else 4
    assert report("reshard", source, tmp_path / "out", "--world-size", world)["warnings"] == []


@pytest.mark.parametrize(
    "state_of, key",
    [
        (lambda rank: {"shard": rank}, "shard"),
        (lambda rank: {"loader": {"part": rank, "line": 40}}, "loader.part"),
        (lambda rank: {"sampler": {"rank": rank}}, "sampler.rank"),
        (lambda rank: {"random_sampler": {"at": 5 * rank}}, "random_sampler.at"),
        (lambda rank: {"rng": {"cpu": generator_state(rank), "offset": 5 * rank}}, "rng.offset"),
        (lambda rank: {"both": (generator_state(rank), 5 * rank)}, "both.1"),
        (lambda rank: {"order": torch.arange(9000).roll(rank)}, "order"),
        (lambda rank: {"late": 1} if rank == 3 else {"step": 1}, "late, step"),
    ],
)
def test_a_position_is_told_from_what_it_resembles(tmp_path, state_of, key):
    source = beside_dcp(tmp_path / "in", state_of)
    assert losses("plan", source, "--world-size", 3)["data-position"].endswith(f": {key}\n")


@pytest.mark.parametrize(
    "name, files",
    [
        ("train/rank{}.pt", 4),
        ("train_dataloader_dprank{:03d}.pt", 2),
        ("data_{}.pt", 2),
        ("progress_{}.json", 4),
        ("rank_{}/state.pkl", 4),
        ("position_rank{}.txt", 4),
    ],
)
@pytest.mark.parametrize("command", [["reshard"], ["convert", "--to", "dcp"]])
def test_copied_files_are_judged_and_new_ranks_get_theirs(tmp_path, name, files, command):
    out = tmp_path / "out"
    own = beside_dcp(tmp_path / "own", lambda rank: {"at": 9 * rank}, name, files=files)
    assert set(losses(*command, own, out, "--world-size", 6)) == {"data-position"}

    equal = beside_dcp(tmp_path / "equal", lambda rank: {"at": 9}, name, files=files)
    done = report(*command, equal, out, "--world-size", 6)
    assert done["warnings"] == []
    for rank in range(6):
        assert snapshot(out)[name.format(rank)] == snapshot(equal)[name.format(rank % files)]
    created = [action["file"] for action in done["actions"] if action["action"] == "create"]
    assert created == [name.format(rank) for rank in range(files, 6)]
    run("validate", out, "--against", equal)
    run("diff", equal, out, "--values")
    run("diff", out, equal, "--values")


@pytest.mark.parametrize("name", ["own_rank{}.pt", "random_states_{}.pkl"])
def test_a_further_ranks_file_is_a_difference_unless_it_is_a_copy(tmp_path, name):
    source, out = beside_dcp(tmp_path / "in", lambda rank: {"at": 9}, name), tmp_path / "out"
    run("reshard", source, out, "--world-size", 6)
    assert "no such ranks" in said(
        report("diff", source, out, "--values")["warnings"], "missing-part"
    )
    save({"at": 8}, out / name.format(5))
    assert name.format(5) in run("diff", source, out, "--values", status=1).stdout


@pytest.mark.parametrize(
    "name, state_of",
    [
        ("loader_rank{}.pt", lambda rank: {"part": rank, "line": 40}),
        ("rng_state_{}.pth", lambda rank: {"cpu": generator_state(rank), "part": 7 * rank}),
    ],
)
def test_a_files_name_hides_no_position(tmp_path, name, state_of):
    source = beside_dcp(tmp_path / "in", state_of, name)
    assert losses("plan", source, "--world-size", 6)["data-position"].endswith(": part\n")


@pytest.mark.parametrize(
    "name", ["log_rank{}.txt", "metrics_rank{}.json", "custom_checkpoint_{}.pkl", "epoch_{}.json"]
)
def test_files_that_are_no_state_of_a_rank_are_only_copied(tmp_path, name):
    source = beside_dcp(tmp_path / "in", lambda rank: {"at": 9 * rank}, name)
    assert report("reshard", source, tmp_path / "out", "--world-size", 6)["warnings"] == []
    assert not (tmp_path / "out" / name.format(4)).exists()


@pytest.mark.parametrize("world", [2, 6])
@pytest.mark.parametrize("name", ["own_rank{}_of_N.pt", "data_world_size_N_rank_{}.pt"])
def test_names_that_hold_the_number_of_ranks_follow_it(tmp_path, name, world):
    source = beside_dcp(tmp_path / "in", lambda rank: {"at": 9}, name.replace("N", "4"))
    out = tmp_path / "out"
    assert report("reshard", source, out, "--world-size", world)["warnings"] == []
    names = [name.replace("N", str(world)).format(rank) for rank in range(world)]
    assert {file.name: torch.load(file) for file in out.glob("*.pt")} == dict.fromkeys(
        names, {"at": 9}
    )
    run("validate", out)
    run("diff", source, out, "--values", *["--allow-partial"] * (world < 4))


def test_names_that_may_hold_the_number_of_ranks_are_not_made_up(tmp_path):
    source = beside_dcp(tmp_path / "in", lambda rank: {"at": 9}, "own_n4_rank{}.pt")
    out = tmp_path / "out"
    allow_loss("data-position", "may start anew", out, "reshard", source, out, "--world-size", 6)
    assert len(list(out.glob("own*"))) == 4


def test_the_loader_of_the_only_replica_is_a_loss_if_the_job_grows(tmp_path):
    source = beside_dcp(tmp_path / "in", lambda rank: {"at": 9}, "loader_rank{}.pt", files=1)
    assert set(losses("plan", source, "--world-size", 8)) == {"data-position"}
    assert report("plan", source, "--world-size", 2)["warnings"] == []


def test_the_position_of_a_single_rank_is_known_by_its_name(tmp_path):
    source = beside_dcp(tmp_path / "in", lambda rank: {"at": 9}, "loader_rank{}.pt", 1, 1)
    assert set(losses("plan", source, "--world-size", 2)) == {"data-position"}


def test_carried_files_are_judged_in_another_format_too(tmp_path):
    source = beside_shards(tmp_path / "in", lambda rank: {"at": 9 * rank})
    words = ["convert", source, tmp_path / "out", "--to", "dcp"]
    assert set(losses(*words, "--world-size", 3)) == {"data-position"}
    run(*words)


def test_a_position_that_the_flags_replace_by_rank_zeros_is_a_loss(tmp_path):
    source = among_shards(tmp_path / "in", lambda rank: {"at": 9 * rank})
    words = ["reshard", source, tmp_path / "out", "--world-size"]
    found = losses(*words, 4, "--include", "model.*", "--include", "at")
    assert "gets rank 0's" in found["data-position"]
    run(*words, 3, "--set", "at=0")
    assert torch.load(tmp_path / "out/rank2.pt", weights_only=False)["at"] == 0


def test_buffers_that_differ_under_zero_are_no_position(tmp_path):
    tag = copy_fixture("stage3-sub-groups", tmp_path / "in")
    for rank in range(3):

        def add_buffer(content, rank=rank):
            content["module"]["norm.running_mean"] = torch.full([4], rank / 2)
            content["buffer_names"].append("norm.running_mean")

        edit(tag, f"*rank_{rank}_*model_states.pt", add_buffer)
    warnings = report("reshard", tag, tmp_path / "out", "--world-size", 2)["warnings"]
    assert "model.norm.running_mean" in said(warnings, "per-rank-state")


def test_each_ranks_client_state_has_a_key(tmp_path):
    source = in_zero(tmp_path / "in", lambda rank: {"at": 9 * (rank % 2)})
    run("convert", source, tmp_path / "out.pt", "--to", "torch")
    found = torch.load(tmp_path / "out.pt", weights_only=False)
    assert (found["at"], found["@1"], "@2" in found) == (0, {"at": 9}, False)


@pytest.mark.parametrize(
    "flags",
    [
        ["--exclude", "*lr*"],
        ["--rename", r"(^|\.)(lr|lr_scheduler)\b=$1rate"],
        ["--set", "*.*lr=0.5"],
    ],
)
def test_a_flag_that_matches_inside_carried_files_is_a_loss(tmp_path, flags):
    source, out = shutil.copytree(FLAT, tmp_path / "in"), tmp_path / "out"
    for file in source.glob("extra_state*"):
        torch.save({"lr_scheduler": {"base_lr": 0.1}}, file)
    words = ["reshard", source, out, "--world-size", 2, *flags]
    allow_loss("unused-flag", "lr_scheduler.base_lr", out, *words)
    kept = torch.load(out / "extra_state_world_size_2_rank_1.pt")
    assert kept == {"lr_scheduler": {"base_lr": 0.1}}


@pytest.mark.parametrize("keep", [lambda view: view, lambda view: (view, "note")])
def test_an_excluded_tensor_is_gone_though_a_kept_value_views_it(tmp_path, keep):
    private = torch.arange(1000.0).view(10, 100)
    state = {"private": private, "kept": keep(private[:2, 1:4].t())}
    source, out = among_shards(tmp_path / "in", lambda rank: state), tmp_path / "out"
    run("reshard", source, out, "--world-size", 2, "--exclude", "private")
    for file in out.glob("rank*.pt"):
        assert private[5].numpy().tobytes() not in file.read_bytes()
        kept = torch.load(file, weights_only=False)["kept"]
        assert torch.equal(kept if torch.is_tensor(kept) else kept[0], private[:2, 1:4].t())
    run("validate", out)
