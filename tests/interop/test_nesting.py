"""Dicts and lists under selecting, renaming and comparing."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import fixture, report, run


def converted(folder, state, *flags):
    torch.save(state, folder / "in.pt")
    run("convert", folder / "in.pt", folder / "out.pt", "--to", "torch", *flags)
    return torch.load(folder / "out.pt")


STATE = {"model": {"w": 1}, "optim": {"state": {}, "lr": 0.1}, "callbacks": {"early": {}}}


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ((), STATE),
        (("--include", "model.*"), {"model": {"w": 1}}),
        (("--include", "optim.*"), {"optim": STATE["optim"]}),
        (("--exclude", "callbacks.*"), {"model": STATE["model"], "optim": STATE["optim"]}),
        (("--include", "optim.*", "--rename", r"^optim\.="), STATE["optim"]),
        (("--include", "optim.*", "--rename", "^optim=sgd"), {"sgd": STATE["optim"]}),
        (
            ("--exclude", "optim.*", "--rename", r"^callbacks\.="),
            {"model": STATE["model"], "early": {}},
        ),
    ],
)
def test_empty_dicts_are_selected_and_renamed_like_keys(tmp_path, flags, wanted):
    assert converted(tmp_path, STATE, *flags) == wanted


def test_an_integer_key_stays_one_when_its_prefix_goes(tmp_path):
    state = {"optim": {"state": {0: {"step": 3}}}}
    assert converted(tmp_path, state, "--rename", r"^optim\.=") == state["optim"]


def test_editing_a_dict_that_two_keys_share_changes_just_the_one_named(tmp_path):
    shared = {"debug": True, "lr": 0.1, "inner": {"wd": 0.01}}
    (tmp_path / "in").mkdir()
    for rank in range(2):
        state = {"a": shared, "b": shared, "c": [shared]}
        torch.save(state, tmp_path / f"in/model_world_size_2_rank_{rank}.pt")
    flags = ["--exclude", "model.a.debug", "--exclude", "model.b.inner.wd"]
    flags += ["--rename", r"^model\.a\.lr$=model.a.rate"]
    run("reshard", tmp_path / "in", tmp_path / "out", "--world-size", 3, *flags)
    for rank in range(3):
        assert torch.load(tmp_path / f"out/model_world_size_3_rank_{rank}.pt") == {
            "a": {"rate": 0.1, "inner": {"wd": 0.01}},
            "b": {"debug": True, "lr": 0.1, "inner": {}},
            "c": [shared],
        }


@pytest.mark.parametrize(
    "case",
    [
        "ecosystem/deepspeed-zero2-w3",
        "ecosystem/megatron-0.12-model-space-tp2-dp2",
        "good/version_2_3",
        "good/no_flatten",
        "good/objects",
    ],
)
def test_a_conversion_equals_its_source(tmp_path, case):
    run("convert", fixture(case), tmp_path / "out.pt", "--to", "torch", "--allow", "lost-state")
    for pair in ((fixture(case), tmp_path / "out.pt"), (tmp_path / "out.pt", fixture(case))):
        assert report("diff", *pair, "--values", "--allow-partial")["differences"] == []


def test_a_change_inside_a_dict_that_is_one_object_is_found_under_its_own_key(tmp_path):
    before = {"config": {"lr": 0.1, "name": "a", "gone": 1, "scale": [torch.ones(2)]}}
    after = {"config": {"lr": 0.2, "name": "a", "new": 1, "scale": [torch.zeros(2)]}}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(before, checkpoint_id=tmp_path / "before", planner=planner)
    torch.save(after, tmp_path / "after.pt")
    found = report("diff", tmp_path / "before", tmp_path / "after.pt", "--values", status=1)
    assert {difference["key"]: difference["kind"] for difference in found["differences"]} == {
        "config.lr": "values",
        "config.gone": "removed",
        "config.new": "added",
        "config.scale.0": "values",
    }
    assert "0.1 -> 0.2" in [difference["message"] for difference in found["differences"]]
