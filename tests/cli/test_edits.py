"""--set and --copy, as PyTorch finds their results, and the hints that lead to them."""

import checkpoints
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import DEMO, digests, fixture, refusal, report, run
from steps import copy, flip, two_part_step
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

STATE = {
    "w": torch.ones(4, 2),
    "step": torch.tensor(5.0),
    "small": torch.tensor([7], dtype=torch.int8),
    "half": torch.tensor(1.0).half(),
    "flag": torch.tensor(False),
    "lr": 0.1,
    "epoch": 3,
    "name": "a",
    "fused": None,
    "amsgrad": False,
    "betas": (0.9, 0.999),
    "lrs": [0.1],
    "cosine": np.float64(0.5),
    "seen": {1, 2},
}


@pytest.fixture(params=["dcp", "torch"])
def source(request, tmp_path):
    if request.param == "dcp":
        dcp.save(STATE, checkpoint_id=tmp_path / "in", no_dist=True)
    else:
        torch.save(STATE, tmp_path / "in")
    return tmp_path / "in"


def setting(*rules):
    return [word for rule in rules for word in ("--set", rule)]


@pytest.mark.parametrize("target", ["dcp", "torch"])
def test_a_value_keeps_its_python_type(tmp_path, source, target):
    rules = "step=0", "small=-128", "half=0.5", "flag=true", "lr=7", "lr=1", "epoch=1e4", "cosine=2"
    rules += 'name="é=\\n"', 'fused={"a": [1, 2.0]}', "amsgrad=true", "betas=[0, 1]", "lrs=[1,2,3]"
    run("convert", source, tmp_path / "out", "--to", target, *setting(*rules))
    run("validate", tmp_path / "out", "--deep")
    if target == "dcp":
        dcp_to_torch_save(tmp_path / "out", tmp_path / "out.pt")
    found = torch.load(tmp_path / ("out.pt" if target == "dcp" else "out"), weights_only=False)
    wanted = STATE | {
        "step": torch.tensor(0.0),
        "small": torch.tensor([-128], dtype=torch.int8),
        "half": torch.tensor(0.5).half(),
        "flag": torch.tensor(True),
        "lr": 1.0,
        "epoch": 10000,
        "name": "é=\n",
        "fused": {"a": [1, 2.0]},
        "amsgrad": True,
        "betas": (0.0, 1.0),
        "lrs": [1.0, 2.0, 3.0],
        "cosine": np.float64(2),
    }
    assert {key: repr(value) for key, value in found.items()} == {
        k: repr(v) for k, v in wanted.items()
    }


@pytest.mark.parametrize(
    "flag, rule, reason",
    [
        ("--set", "lr", "takes KEY=JSON"),
        ("--set", "name=b", "is no JSON value"),
        ("--set", "amsgrad=True", "is no JSON value"),
        ("--set", "epock=1", "matches no key that is written; did you mean 'epoch'?"),
        ("--set", 'lr="fast"', "it takes a number"),
        ("--set", "lr=null", "it takes a number"),
        ("--set", "epoch=0.5", "a whole number"),
        ("--set", "epoch=true", "a whole number"),
        ("--set", "amsgrad=1", "true or false"),
        ("--set", "name=1", "text in double quotes"),
        ("--set", "betas=0.9", "a list"),
        ("--set", 'betas=[0.9, "x"]', "it takes a number"),
        ("--set", "seen=[1]", "JSON cannot spell"),
        ("--set", "small=128", "that int8 can hold"),
        ("--set", "half=1e6", "that float16 can hold"),
        ("--set", "w=1", "only objects and scalars"),
        ("--copy", "w", "takes KEY=NEW_KEY"),
        ("--copy", "stop=x", "matches no key; did you mean 'step'?"),
        ("--copy", "w=lr", "is there already"),
    ],
)
def test_a_rule_that_does_not_fit_is_refused(tmp_path, flag, rule, reason):
    torch.save(STATE, tmp_path / "in.pt")
    assert reason in refusal(
        "convert", tmp_path / "in.pt", tmp_path / "out", "--to", "dcp", flag, rule
    )
    assert not (tmp_path / "out").exists()


def test_a_glob_sets_many_keys_by_their_old_or_new_names(tmp_path):
    rules = setting("optim.state.*.step=0", "iteration=7")
    run("reshard", DEMO, tmp_path / "out", "--world-size", 2, "--rename", "^step=iteration", *rules)
    steps = [
        value for key, value in checkpoints.load(tmp_path / "out").items() if key.endswith(".step")
    ]
    assert steps == [0] * 8 and report("get", tmp_path / "out", "iteration")["value"] == 7


def test_a_copy_comes_before_renaming_and_needs_no_selected_original(tmp_path):
    embed = torch.rand(9, 4)
    torch.save({"model": {"embed.weight": embed, "head.weight": torch.rand(9, 4)}}, tmp_path / "in")
    flags = (
        "--copy",
        "model.embed.weight=model.head.weight",
        "--exclude",
        "model.*",
        "--rename",
        "head=out",
    )
    run("convert", tmp_path / "in", tmp_path / "out", "--to", "torch", *flags)
    torch.testing.assert_close(
        torch.load(tmp_path / "out"), {"model": {"out.weight": embed}}, rtol=0, atol=0
    )


def test_a_copy_goes_into_the_dict_that_its_key_names(tmp_path):
    source = tmp_path / "in"
    torch.save({"ema": {"embed": 1.5}, "model": {"norm.weight": 2.5}}, source)
    words = "convert", source, tmp_path / "out", "--copy"
    for rule in "ema.embed=model", "ema.embed=ema.embed.inner":
        assert "one inside the other" in refusal(*words, rule, "--to", "dcp")
    run(*words, "ema.embed=model.head.weight", "--to", "torch")
    assert torch.load(tmp_path / "out")["model"] == {"norm.weight": 2.5, "head.weight": 1.5}


def test_the_copy_of_a_damaged_tensor_is_refused(tmp_path, large):
    flip(copy(large, tmp_path / "in") / "__1_0.distcp")
    flags = "--world-size", 2, "--copy", "huge=twin", "--exclude", "huge"
    assert "error[checksum] twin" in refusal(
        "reshard", tmp_path / "in", tmp_path / "out", *flags, status=1
    )


def test_rank_files_take_both_on_every_rank(tmp_path):
    source, out = fixture("good/verl_small"), tmp_path / "out"
    rules = setting("optim.param_groups.0.lr=3e-4", "optim.state.*.step=9")
    run(
        "reshard",
        source,
        out,
        "--world-size",
        3,
        *rules,
        "--copy",
        "model.output.weight=model.tied.weight",
    )
    for rank in range(3):
        optim, model = (
            torch.load(out / f"{kind}_world_size_3_rank_{rank}.pt", weights_only=False)
            for kind in ("optim", "model")
        )
        assert optim["param_groups"][0]["lr"] == 3e-4 and optim["state"][1]["step"] == 9
        assert model["tied.weight"].placements == model["output.weight"].placements
        assert torch.equal(model["tied.weight"]._local_tensor, model["output.weight"]._local_tensor)
    assert "innermost name" in refusal(
        "reshard",
        source,
        tmp_path / "no",
        "--world-size",
        3,
        "--copy",
        "model.output.weight=optim.x",
    )


def test_zero_takes_its_top_level_values_and_names_what_it_cannot(tmp_path):
    words = (
        "reshard",
        fixture("zero/stage2-sgd"),
        tmp_path / "out",
        "--world-size",
        3,
    )
    assert "only its top-level objects" in refusal(*words, "--set", "model.gain=1")
    assert "none added" in refusal(*words, "--copy", "epoch=twin")
    run(*words, *setting("epoch=0", 'lr_scheduler={"last_batch_iteration": 7}'))
    (file,) = (tmp_path / "out").rglob("*model_states.pt")
    found = torch.load(file, weights_only=False)
    assert (found["epoch"], found["lr_scheduler"]) == (0, {"last_batch_iteration": 7})


def test_in_a_whole_step_one_part_suffices(tmp_path):
    step = two_part_step(tmp_path / "step")
    words = "reshard", step, tmp_path / "out", "--world-size", 3
    assert "no key that is written" in refusal(*words, "--set", "absent=1")
    assert "--copy 'absent' matches no key" in refusal(*words, "--copy", "absent=x")
    part = sorted(folder for folder in step.iterdir() if (folder / ".metadata").exists())[-1]
    key = next(iter(digests(part)))
    run(*words, "--copy", f"{key}=twin")
    assert digests(tmp_path / "out" / part.name)["twin"] == digests(part)[key]


def test_the_name_of_a_subtree_gets_a_hint(tmp_path):
    hint = "the keys beneath it are 'optim.param_groups.*'"
    reshard = "reshard", DEMO, tmp_path / "out", "--world-size", 2
    assert hint in refusal("get", DEMO, "optim.param_groups")
    assert hint in refusal(*reshard, "--set", "optim.param_groups=[]")
    assert hint in refusal(*reshard, "--copy", "optim.param_groups=x")
    assert hint in refusal("validate", DEMO, "--include", "optim.param_groups")
    assert hint in refusal(*reshard, "--exclude", "optim.param_groups")
    assert "'model.layers.?.*'" in run("inspect", DEMO, "--exclude", "model.layers.?").stderr
