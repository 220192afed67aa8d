"""`convert ZERO --to dcp` writes what get_state_dict() has, and PyTorch's optimizers resume from it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    allow_loss,
    codes,
    complaints,
    digests,
    fixture,
    key_actions,
    losses,
    report,
    run,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from zero_files import TAG, Layout, Parameter, Training, copy_fixture, edit

GROUPS = [["a.weight", "b.weight"], ["a.bias", "b.bias"]]
# The settings that DeepSpeed's FusedAdam and DeepSpeedCPUAdam save. Both count steps in an int.
ADAM = {"lr": 0.25, "betas": [0.8, 0.9], "eps": 0.125, "weight_decay": 0.5, "bias_correction": True}
FUSED_ADAM = ADAM | {"step": 0}
CPU_ADAM = ADAM | {"amsgrad": False}
ADAMW = {"type": "AdamW"}


def new_job(make=torch.optim.AdamW, names="ab", groups=GROUPS):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(3, 3) for name in names})
    return model, make([{"params": list(map(model.get_parameter, group))} for group in groups])


def state_of(job):
    return dict(zip(("model", "optim"), get_state_dict(*job), strict=True))


def saved(job, path):
    dcp.save(state_of(job), checkpoint_id=path, no_dist=True)
    return path


def resume(job, path):
    """Returns the job's optimizer, which has loaded the checkpoint and made a step."""
    state = state_of(job)
    dcp.load(state, checkpoint_id=path, no_dist=True)
    set_state_dict(*job, model_state_dict=state["model"], optim_state_dict=state["optim"])
    sum(weight.sum() for weight in job[0].parameters()).backward()
    job[1].step()
    return job[1]


def steps_of(optimizer):
    return [
        [int(optimizer.state[weight]["step"]) for weight in group["params"]]
        for group in optimizer.param_groups
    ]


def inner_of(content):
    zero = content["optimizer_state_dict"]
    return zero.get("base_optimizer_state", zero.get("optimizer_state_dict"))


def zero_run(path, settings=FUSED_ADAM, optimizer=ADAMW, zero=None, groups=GROUPS):
    """`optimizer` is that of the config, or None for a job that made its own."""

    def parameter(name):
        shape = (3, 3) if name.endswith("weight") else (3,)
        states = {state: torch.rand(shape) for state in ("exp_avg", "exp_avg_sq")}
        return Parameter(name, torch.rand(shape), states)

    parameters = [list(map(parameter, group)) for group in groups]
    layout = Layout(Training(zero or {"stage": 2}, parameters, step=7), 2)
    layout.param_groups = [settings | {"params": group["params"]} for group in layout.param_groups]
    layout.write(path)
    if optimizer:
        edit(path / TAG, "*_states.pt", lambda file: file["ds_config"].update(optimizer=optimizer))
    return path


def to_dcp(source, out):
    return "convert", source, out, "--to", "dcp"


@pytest.mark.parametrize(
    "case", ["stage1-frozen-tied", "stage3-sub-groups", "universal-stage2", "universal-stage3"]
)
def test_the_groups_list_the_trained_names_and_each_has_a_step(tmp_path, case):
    source, out = fixture(f"zero/{case}"), tmp_path / "out"
    written = report(*to_dcp(source, out))
    assert "optim.param_groups" in key_actions(written, "rewrite")
    matrices, vectors = (
        report("get", out, f"optim.param_groups.{group}.params")["value"] for group in (0, 1)
    )
    assert matrices == ["embed.weight", "first.weight", "third.weight"]
    assert vectors == ["gain", "first.bias", "third.bias"]
    steps = {key: digest for key, digest in digests(out).items() if key.endswith(".step")}
    assert steps.keys() == {"optim.step", *(f"optim.state.{n}.step" for n in matrices + vectors)}
    assert set(steps.values()) == {digests(source)["optim.step"]}


@pytest.mark.parametrize("case", ["stage2-sgd", "stage2-muon", "universal-stage3"])
def test_diff_sees_through_the_form_and_still_finds_a_changed_setting(tmp_path, case):
    source, out = fixture(f"zero/{case}"), tmp_path / "out"
    run(*to_dcp(source, out))
    run("diff", source, out)
    run(*to_dcp(source, out), "--force", "--set", "optim.param_groups.1.lr=9")
    differences = report("diff", out, source, status=1)["differences"]
    assert [found["key"] for found in differences] == ["optim.param_groups.1.lr"]


@pytest.mark.parametrize(
    "settings, zero", [(FUSED_ADAM, {"stage": 2}), (CPU_ADAM, {"stage": 3, "sub_group_size": 2})]
)
def test_pytorchs_adamw_resumes_from_deepspeeds_own(tmp_path, settings, zero):
    run(*to_dcp(zero_run(tmp_path / "run", settings, zero=zero), tmp_path / "out"))
    run("validate", tmp_path / "out", "--against", saved(new_job(), tmp_path / "job"), "--strict")
    optimizer = resume(new_job(), tmp_path / "out")
    assert steps_of(optimizer) == [[8, 8], [8, 8]]
    for group in optimizer.param_groups:
        assert (group["lr"], group["betas"], group["eps"]) == (0.25, [0.8, 0.9], 0.125)


@pytest.mark.parametrize(
    "config, is_decoupled",
    [
        ({"type": "Adam"}, True),
        ({"type": "Adam", "params": {"adam_w_mode": False}}, False),
        ({"type": "AdamW", "params": {"adam_w_mode": False}}, True),
    ],
)
def test_the_config_says_which_weight_decay_the_job_had(tmp_path, config, is_decoupled):
    run(*to_dcp(zero_run(tmp_path / "run", optimizer=config), tmp_path / "out"))
    optimizer = resume(new_job(torch.optim.Adam), tmp_path / "out")
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is is_decoupled


def test_an_older_deepspeed_may_have_dropped_the_mode_from_its_config(tmp_path, monkeypatch):
    monkeypatch.setattr("zero_files.VERSION", "0.16.9")
    words = to_dcp(zero_run(tmp_path / "run", optimizer={"type": "Adam"}), tmp_path / "out")
    assert "AdamW's or Adam's" in losses(*words)["unmapped-optimizer"]


def test_a_weight_decay_of_unknown_kind_is_refused_until_it_is_set(tmp_path):
    out = tmp_path / "out"
    words = to_dcp(zero_run(tmp_path / "run", optimizer=None), out)
    allow_loss("unmapped-optimizer", "AdamW's or Adam's", out, *words)
    rule = "optim.param_groups.*.decoupled_weight_decay=true"
    assert report(*words, "--force", "--set", rule)["warnings"] == []
    assert resume(new_job(torch.optim.Adam), out).param_groups[1]["decoupled_weight_decay"] is True
    assert report(*words, "--force", "--include", "model.*")["warnings"] == []
    without_decay = zero_run(tmp_path / "other", FUSED_ADAM | {"weight_decay": 0.0}, None)
    assert report(*to_dcp(without_decay, out), "--force")["warnings"] == []


def test_an_adam_without_bias_correction_is_refused(tmp_path):
    source = zero_run(tmp_path / "run", FUSED_ADAM | {"bias_correction": False})
    assert "its bias" in losses(*to_dcp(source, tmp_path / "out"))["unmapped-optimizer"]


def test_lamb_is_not_passed_off_as_adam(tmp_path):
    source = zero_run(tmp_path / "run", ADAM | {"max_coeff": 10.0}, optimizer=None)
    run(*to_dcp(source, tmp_path / "out"))
    assert report("get", tmp_path / "out", "optim.state.a.bias.step")["value"] == 7
    found = complaints(tmp_path / "out", "--against", saved(new_job(), tmp_path / "job"), status=1)
    assert "optim.param_groups.0.amsgrad" in {finding["key"] for finding in found}


def test_each_parameter_has_the_step_of_its_own_group(tmp_path):
    source = zero_run(tmp_path / "run")
    edit(source / TAG, "*optim*", lambda content: inner_of(content)["state"][1].update(step=2))
    run(*to_dcp(source, tmp_path / "out"))
    assert steps_of(resume(new_job(), tmp_path / "out")) == [[8, 8], [3, 3]]


def test_a_count_in_the_groups_serves_unless_stage_3_has_inflated_it(tmp_path):
    def count_as_apex_does(content):
        for state in inner_of(content)["state"].values():
            del state["step"]

    for stage in (2, 3):
        source = zero_run(tmp_path / str(stage), ADAM | {"step": 4}, zero={"stage": stage})
        edit(source / TAG, "*optim*", count_as_apex_does)
    run(*to_dcp(tmp_path / "2", tmp_path / "out"))
    assert steps_of(resume(new_job(), tmp_path / "out")) == [[5, 5], [5, 5]]
    refused = losses(*to_dcp(tmp_path / "3", tmp_path / "other"))
    assert "how many steps" in refused["unmapped-optimizer"]


def test_state_without_groups_is_refused(tmp_path):
    def make_elastic(content):
        states = list(inner_of(content)["state"].values())
        content["optimizer_state_dict"]["base_optimizer_state"] = states

    edit(copy_fixture("stage2-sgd", tmp_path / "run"), "*optim*", make_elastic)
    refused = losses(*to_dcp(tmp_path / "run", tmp_path / "out"))
    assert "no param_groups" in refused["unmapped-optimizer"]


def test_a_ranks_own_settings_are_still_a_loss(tmp_path):
    source = zero_run(tmp_path / "run")
    edit(
        source / TAG, "*rank_1_*", lambda content: inner_of(content)["param_groups"][0].update(lr=9)
    )
    assert "own optim.param_groups" in losses(*to_dcp(source, tmp_path / "out"))["keyless"]


def test_names_lose_their_wrappers_and_follow_a_renaming(tmp_path):
    wrapped = [
        ["_orig_mod." + name.replace(".", "._checkpoint_wrapped_module.") for name in group]
        for group in GROUPS
    ]
    source = zero_run(tmp_path / "run", groups=wrapped)
    run(*to_dcp(source, tmp_path / "out"), "--rename", r"\.b\.=.c.")
    job = new_job(names="ac", groups=[["a.weight", "c.weight"], ["a.bias", "c.bias"]])
    assert steps_of(resume(job, tmp_path / "out")) == [[8, 8], [8, 8]]
    listed = report("get", tmp_path / "out", "optim.param_groups.1.params")["value"]
    assert listed == ["a.bias", "c.bias"]


def test_like_fills_the_state_of_a_parameter_that_the_job_had_frozen(tmp_path):
    source, out = zero_run(tmp_path / "run", groups=[GROUPS[0], ["a.bias"]]), tmp_path / "out"
    edit(source / TAG, "*model*", lambda file: file["module"].update({"b.bias": torch.ones(3)}))
    edit(
        source / TAG, "*optim*", lambda file: inner_of(file)["state"][0].update(step=torch.ones(()))
    )
    words = *to_dcp(source, out), "--like", saved(new_job(), tmp_path / "job")
    allow_loss("lacks-keys", "optim.state.b.bias.step", out, *words)
    assert steps_of(resume(new_job(), out)) == [[2, 2], [8, 1]]


def test_the_first_rate_of_a_scheduler_is_given_by_flags(tmp_path):
    def scheduled_job():
        job = new_job()
        torch.optim.lr_scheduler.StepLR(job[1], 5)
        return job

    out, like = tmp_path / "out", saved(scheduled_job(), tmp_path / "job")
    words = *to_dcp(zero_run(tmp_path / "run"), out), "--like", like
    assert "initial_lr" in losses(*words)["lacks-keys"]
    copies = [f"--copy=optim.param_groups.{n}.lr=optim.param_groups.{n}.initial_lr" for n in (0, 1)]
    run(*words, *copies, "--set", "*.initial_lr=0.75")
    group = resume(scheduled_job(), out).param_groups[1]
    assert (group["lr"], group["initial_lr"]) == (0.25, 0.75)


def test_against_refuses_groups_that_leave_one_of_the_jobs_without_settings(tmp_path):
    run(*to_dcp(zero_run(tmp_path / "run"), tmp_path / "out"))
    regrouped = [["a.weight"], ["b.weight", "a.bias", "b.bias"]]
    like = saved(new_job(groups=regrouped), tmp_path / "job")
    [found] = complaints(tmp_path / "out", "--against", like, status=1)
    assert (found["code"], found["key"]) == ("group-mismatch", "optim.param_groups.0.params")
    with pytest.raises(KeyError, match="betas"):
        resume(new_job(groups=regrouped), tmp_path / "out")

    reordered = GROUPS[::-1]
    run("validate", tmp_path / "out", "--against", saved(new_job(groups=reordered), like))
    assert steps_of(resume(new_job(groups=reordered), tmp_path / "out")) == [[8, 8], [8, 8]]


def test_against_refuses_groups_that_number_their_parameters(tmp_path):
    """shardkit 0.2 wrote ZeRO's groups so: as one object, with the numbers of its flat arrays."""
    state = state_of(new_job())
    groups = state["optim"]["param_groups"]
    state["optim"]["param_groups"] = tuple(g | {"params": [n]} for n, g in enumerate(groups))
    dcp.save(state, checkpoint_id=tmp_path / "old", no_dist=True)
    found = complaints(tmp_path / "old", "--against", saved(new_job(), tmp_path / "job"), status=1)
    assert codes(found) == {"group-mismatch"}
    with pytest.raises(KeyError, match="betas"):
        resume(new_job(), tmp_path / "old")
