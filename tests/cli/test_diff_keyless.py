"""`diff` covers what a part's files hold under no key, and `get` knows of other ranks' copies."""

import pytest
import torch
from harness import fixture, refusal, report, run
from steps import copy
from zero_files import edit

STAGE_2, STAGE_3 = "zero/stage2-aligned-round-robin", "zero/stage3-sub-groups"


def zero_of(content):
    return content["optimizer_state_dict"]


def inner_of(content):
    zero = zero_of(content)
    return zero.get("base_optimizer_state", zero.get("optimizer_state_dict"))


def count_on(content):
    for state in inner_of(content)["state"].values():
        state["step"] = state["step"] + 1


def rescale(content):
    zero_of(content)["loss_scaler"].cur_scale = 77.0


def changed_copy(name, folder, glob, change):
    changed = copy(fixture(name), folder)
    edit(next(changed.rglob(glob)).parent, glob, change)
    return changed


def messages(*words):
    found = report("diff", *words, status=1)["differences"]
    return " ".join(f"{one['key']} {one['message']}" for one in found)


def digests_of(path, file):
    file.write_text(run("inspect", path, "--digest", "--json").stdout)
    return file


@pytest.mark.parametrize(
    "name, glob, change, named",
    [
        (STAGE_2, "*rank_1_*optim*", count_on, "rank 1's own optim.step"),
        (STAGE_3, "*rank_1_*optim*", count_on, "rank 1's own optim.step"),
        (
            STAGE_2,
            "*rank_1_*optim*",
            lambda x: inner_of(x)["param_groups"][0].update(lr=9.0),
            "own",
        ),
        (STAGE_3, "*optim*", lambda x: inner_of(x)["param_groups"][0].update(lr=9.0), "9.0"),
        (STAGE_2, "*optim*", rescale, "optim.loss_scaler"),
        (STAGE_2, "*optim*", lambda x: zero_of(x).update(clip_grad=9.0), "optim.clip_grad"),
        (STAGE_3, "*rank_1_*model*", lambda x: x.update(global_steps=77), "own global_steps"),
        (STAGE_3, "*rank_1_*model*", lambda x: x.update(position=2), "@1.position"),
        (STAGE_3, "*rank_1_*model*", lambda x: x.pop("lr_scheduler"), "own lr_scheduler"),
    ],
)
def test_a_change_to_any_value_of_any_rank_is_found(tmp_path, name, glob, change, named):
    changed = changed_copy(name, tmp_path / "changed", glob, change)
    saved = digests_of(changed, tmp_path / "changed.json")
    assert named in messages(fixture(name), changed)
    assert named in messages(changed, fixture(name), "--values")
    report("diff", saved, fixture(name), status=1)
    assert report("diff", saved, changed)["warnings"] == []


def test_globs_select_among_the_values_without_keys(tmp_path):
    changed = changed_copy(STAGE_2, tmp_path / "changed", "*optim*", rescale)
    for flags in (["--include", "model.*"], ["--exclude", "optim.*"]):
        assert report("diff", fixture(STAGE_2), changed, *flags)["differences"] == []
    assert "loss_scaler" in messages(fixture(STAGE_2), changed, "--exclude", "global_steps")


@pytest.mark.parametrize(
    "name, glob, change, named",
    [
        (STAGE_2, "*optim*", rescale, "optim.loss_scaler.cur_scale"),
        (STAGE_3, "*rank_1_*model*", lambda x: x.update(position=2), "@1.position"),
    ],
)
def test_a_conversion_has_the_scaler_and_the_client_state(tmp_path, name, glob, change, named):
    source, out = changed_copy(name, tmp_path / "in", glob, change), tmp_path / "out"
    run("convert", source, out, "--to", "dcp")
    assert report("diff", source, out, "--values")["differences"] == []
    assert named in messages(fixture(name), out, "--values")


def test_settings_that_a_conversion_lacks_are_named(tmp_path):
    run("convert", fixture(STAGE_2), tmp_path / "out.pt", "--to", "torch")
    [warning] = report("diff", fixture(STAGE_2), tmp_path / "out.pt", "--values")["warnings"]
    assert "optim.clip_grad" in warning["message"]


@pytest.mark.parametrize("name", [STAGE_2, STAGE_3])
def test_a_reshard_has_the_same_values(tmp_path, name):
    out = tmp_path / "out"
    run("reshard", fixture(name), out, "--world-size", 7)
    for source in (fixture(name), digests_of(fixture(name), tmp_path / "saved.json")):
        assert report("diff", source, out, "--values")["differences"] == []


def test_working_weights_count_at_any_world_size(tmp_path):
    def change(content):
        content["module"][next(iter(content["param_shapes"][0]))].view(-1)[0] += 1

    changed = changed_copy(STAGE_2, tmp_path / "changed", "*model_states.pt", change)
    run("reshard", fixture(STAGE_2), tmp_path / "out", "--world-size", 7)
    assert "working copy" in messages(changed, tmp_path / "out", "--values")
    run("convert", fixture(STAGE_2), tmp_path / "out.pt", "--to", "torch")
    assert "do not round" in run("diff", changed, tmp_path / "out.pt", "--values").stderr
    blamed = {one["file"] for one in report("validate", changed, status=1)["findings"]}
    assert "mp_rank_00_model_states.pt" in blamed and any("optim" in file for file in blamed)


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.clone])
def test_the_attributes_of_a_tensor_are_compared(tmp_path, make):
    for name, scale in (("a.pt", 0.5), ("same.pt", 0.5), ("b.pt", 2.0)):
        weight = make(torch.ones(4))
        weight.scale = scale
        torch.save({"w": weight, "other": torch.ones(1)}, tmp_path / name)
    a, b = tmp_path / "a.pt", tmp_path / "b.pt"
    assert report("diff", a, tmp_path / "same.pt")["warnings"] == []
    assert "the attributes of v" in messages(a, b, "--rename", "^w=v")
    assert report("diff", a, b, "--exclude", "w")["differences"] == []
    run("convert", a, tmp_path / "out.pt", "--to", "torch")
    assert report("diff", a, tmp_path / "out.pt", "--values")["differences"] == []
    run("convert", a, tmp_path / "dcp", "--to", "dcp", "--allow", "keyless")
    assert "the attributes of w" in messages(a, tmp_path / "dcp", "--values")


def test_get_refuses_a_step_that_the_ranks_disagree_on(tmp_path):
    changed = changed_copy(STAGE_2, tmp_path / "changed", "*rank_1_*optim*", count_on)
    assert "mixed-saves" in refusal("get", changed, "optim.step", status=1)
    assert "warnings" not in report("get", changed, "global_steps")


def test_get_warns_of_a_value_of_the_engine_that_differs_by_rank(tmp_path):
    def change(content):
        content["lr_scheduler"] = {"rate": 2}

    changed = changed_copy(STAGE_3, tmp_path / "in", "*rank_1_*model*", change)
    [warning] = report("get", changed, "lr_scheduler")["warnings"]
    assert warning["code"] == "replica-mismatch" and "rank_1_" in warning["file"]
