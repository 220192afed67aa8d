"""An optimizer's groups follow `--rename`, and `--set` takes a fraction for an int."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import allow_loss, losses, refusal, run
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict


def job(name, lr, kind=torch.optim.Adam, flatten=False):
    model = nn.ModuleDict({name: nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    optimizer = kind([{"params": part.parameters()} for part in model.values()], lr=lr)
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, state = get_state_dict(model, optimizer, options=options)
    return model, optimizer, {"model": weights, "optim": state}, options


@pytest.mark.parametrize(
    ("kind", "flatten", "rules"),
    [
        (torch.optim.Adam, False, [r"\bold\.=new."]),
        (
            torch.optim.Adam,
            False,
            [r"^model\.old=model.new", r"^optim\.state\.old=optim.state.new"],
        ),
        (torch.optim.Adam, True, [r"\bold\.=new."]),
        (torch.optim.SGD, False, [r"\bold\.=new."]),
        (torch.optim.SGD, False, [r"^model\.old=model.new"]),
    ],
)
def test_a_renamed_parameter_keeps_its_settings(tmp_path, kind, flatten, rules):
    dcp.save(job("old", 1e-5, kind, flatten)[2], checkpoint_id=tmp_path / "in", no_dist=True)
    flags = [word for rule in rules for word in ("--rename", rule)]
    assert run("reshard", tmp_path / "in", tmp_path / "out", "--world-size", 2, *flags).stderr == ""
    model, optimizer, state, options = job("new", 1e-3, kind, flatten)
    dcp.load(state, checkpoint_id=tmp_path / "out", no_dist=True)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
        options=options,
    )
    assert [group["lr"] for group in optimizer.param_groups] == [1e-5, 1e-5]


def test_names_follow_in_groups_that_are_one_object_and_without_the_model(tmp_path):
    groups = ({"params": [0], "param_names": ["old.weight"], "lr": torch.tensor(0.5)},)
    torch.save({"state": {0: {"m": torch.ones(2)}}, "param_groups": groups}, tmp_path / "in.pt")
    flags = "--to", "torch", "--rename", "^old=new"
    assert run("convert", tmp_path / "in.pt", tmp_path / "out.pt", *flags).stderr == ""
    found = torch.load(tmp_path / "out.pt")["param_groups"]
    assert found == (groups[0] | {"param_names": ["new.weight"]},)


@pytest.mark.parametrize(
    ("flatten", "rule", "named"),
    [
        (False, r"^model\.old=model.new", "optim.param_groups"),
        (False, r"^model\.old=model.outer.old", "optim.param_groups"),
        (False, r"old(?=\.weight\.exp_avg$)=new", "optim.param_groups"),
        (True, r"(model|state)\.old=$1.new", "optim.param_groups.old"),
    ],
)
def test_a_name_that_changes_in_only_some_keys_is_a_loss(tmp_path, flatten, rule, named):
    source, out = tmp_path / "in", tmp_path / "out.pt"
    dcp.save(job("old", 1e-5, flatten=flatten)[2], checkpoint_id=source, no_dist=True)
    allow_loss("stale-names", named, out, "convert", source, out, "--to", "torch", "--rename", rule)
    optimizer = torch.load(out)["optim"]
    if flatten:
        assert optimizer["param_groups.old.weight.lr"] == 1e-5
    else:
        assert optimizer["param_groups"][0]["params"] == ["old.weight", "old.bias"]


def test_a_prefix_becomes_part_of_the_names_in_a_state_dict(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    model = network()
    weights, state = get_state_dict(model, torch.optim.Adam(model.parameters()))
    torch.save({"model": weights, "optim": state}, tmp_path / "in.pt")
    convert = "convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch", "--force"
    run(*convert, "--rename", r"^model\.=model.module.")
    nn.ModuleDict({"module": network()}).load_state_dict(torch.load(tmp_path / "out.pt")["model"])

    run(*convert, "--rename", r"^(model|optim\.state)\.=$1.body.")
    found, outer = torch.load(tmp_path / "out.pt"), nn.ModuleDict({"body": network()})
    optimizer = torch.optim.Adam(outer.parameters(), lr=9)
    set_state_dict(
        outer, optimizer, model_state_dict=found["model"], optim_state_dict=found["optim"]
    )
    assert torch.equal(outer.body[0].weight, model[0].weight)
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_a_dict_is_told_from_a_name_that_starts_alike(tmp_path):
    model, _, state, _ = job("model", 1e-5)
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    convert = "convert", tmp_path / "in", tmp_path / "out.pt", "--to", "torch"
    assert losses(*convert, "--rename", r"^model\.model\.=model.").keys() == {"stale-names"}
    run(*convert, "--include", "model.*", "--rename", r"^model\.=")
    model.load_state_dict(torch.load(tmp_path / "out.pt"))


def two_parts(step, kind, has_ranks):
    state = job("old", 1e-5, kind)[2]
    dcp.save({"model": state["model"]}, checkpoint_id=step / "model", no_dist=True)
    if has_ranks:
        dcp.save({"optim": state["optim"]}, checkpoint_id=step / "optimizer", no_dist=True)
    else:
        torch.save(state["optim"], step / "optimizer.pt")
    return step


@pytest.mark.parametrize("has_ranks", [False, True])
def test_an_optimizer_in_another_part_is_not_left_with_old_names(tmp_path, has_ranks):
    step, out = two_parts(tmp_path / "step", torch.optim.Adam, has_ranks), tmp_path / "out"
    flags = "--world-size", 2, "--rename", r"^model\.old=model.new"
    assert losses("plan", step, *flags).keys() == {"stale-names"}
    allow_loss("stale-names", "param_groups", out, "reshard", step, out, *flags)


def test_groups_in_another_part_follow_the_weights(tmp_path):
    step, out = two_parts(tmp_path / "step", torch.optim.SGD, False), tmp_path / "out"
    run("reshard", step, out, "--world-size", 2, "--rename", r"^model\.old=model.new")
    groups = torch.load(out / "optimizer.pt")["param_groups"]
    assert groups[0]["params"] == ["new.weight", "new.bias"]


def test_an_export_has_no_names_that_could_be_stale(tmp_path):
    dcp.save(job("old", 1e-5)[2], checkpoint_id=tmp_path / "in", no_dist=True)
    flags = ["--to", "safetensors", "--rename", r"^model\.old=model.new"]
    assert "stale-names" not in run("convert", tmp_path / "in", tmp_path / "out", *flags).stderr


def test_an_int_takes_a_fraction_unless_it_counts(tmp_path):
    state = {"weight_decay": 0, "betas": (0, 0.9), "warm": 0, "_step_count": 3, "epoch": 1.0}
    torch.save(state, tmp_path / "in.pt")
    convert = ("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch")
    assert "since it counts" in refusal(*convert, "--set", "_step_count=0.5")
    rules = ["weight_decay=0.1", "betas=[0.5, 0.9]", "warm=2.0", "epoch=2.5"]
    run(*convert, *(word for rule in rules for word in ("--set", rule)))
    wanted = state | {"weight_decay": 0.1, "betas": (0.5, 0.9), "warm": 2, "epoch": 2.5}
    assert repr(torch.load(tmp_path / "out.pt")) == repr(wanted)
