"""ZeRO folders that mix two saves, or hold state that has no value for each element."""

import shutil

import pytest
import torch
from harness import allow_loss, codes, fixture, losses, refusal, report
from zero_files import TAG, Layout, Parameter, Training, ZeroStageEnum, edit


def parameter(name, *shape):
    states = {state: torch.randn(shape) for state in ("exp_avg", "exp_avg_sq")}
    return Parameter(name, torch.randn(shape), states)


def training(stage):
    return Training({"stage": stage}, [[parameter("a", 7, 5), parameter("b.weight", 9)]])


def first_state(content):
    zero = content["optimizer_state_dict"]
    return zero.get("base_optimizer_state", zero.get("optimizer_state_dict"))["state"][0]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_blockwise_state_is_a_loss_in_another_format_and_fits_no_other_ranks(tmp_path, stage):
    run = Layout(training(stage), 3).write(tmp_path / "run")
    edit(run / TAG, "*optim*", lambda content: first_state(content).update(absmax1=torch.ones(256)))
    out = tmp_path / "out"
    words = ["convert", run, out, "--to", "dcp"]
    assert "keyless" in losses(*words, "--include", "optim.state.*")
    report(*words, "--exclude", "optim.*", "--dry-run")
    allow_loss("keyless", "absmax1", out, *words)
    compared = report("diff", run, out, "--values", "--allow-partial")
    assert any("absmax1" in found["message"] for found in compared["warnings"])
    assert "absmax1" in refusal("reshard", run, tmp_path / "z", "--world-size", 2)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    "change",
    [lambda state: state.pop("exp_avg"), lambda state: state.update(exp_avg=torch.ones(3))],
)
def test_a_moment_that_one_rank_lacks_is_refused(tmp_path, stage, change):
    run = Layout(training(stage), 3).write(tmp_path / "run")
    edit(run / TAG, "*rank_1_*optim*", lambda content: change(first_state(content)))
    assert "exp_avg" in refusal("validate", run)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_stage_that_is_pickled_by_name_means_the_same(tmp_path, monkeypatch, stage):
    """Python 3.11.2 pickles every enum by its name."""
    job = training(stage)
    forms = {
        "value": lambda member, protocol: (ZeroStageEnum, (member.value,)),
        "name": lambda member, protocol: (getattr, (ZeroStageEnum, member.name)),
    }
    for form, reduce in forms.items():
        monkeypatch.setattr(ZeroStageEnum, "__reduce_ex__", reduce)
        run = Layout(job, 3).write(tmp_path / form)
        report("reshard", run, tmp_path / f"{form}-2", "--world-size", 2)
    written = next((tmp_path / "name-2" / TAG).glob("*optim*")).read_bytes()
    assert b"getattr" in written
    assert (
        report("diff", tmp_path / "value-2", tmp_path / "name-2", "--values")["differences"] == []
    )


def test_a_model_file_from_a_job_of_another_size_is_damage(tmp_path):
    job = training(3)
    job.frozen = {"f": torch.arange(12.0).bfloat16()}
    run, other = Layout(job, 3).write(tmp_path / "run"), Layout(job, 2).write(tmp_path / "other")
    name = "zero_pp_rank_1_mp_rank_00_model_states.pt"
    shutil.copyfile(other / TAG / name, run / TAG / name)
    findings = report("validate", run, status=1)["findings"]
    assert [found["file"] for found in findings if found["code"] == "record-mismatch"] == [name]


def test_a_group_at_another_step_has_a_key_for_it(tmp_path):
    job = Training({"stage": 2}, [[parameter("a", 7, 5)], [parameter("b", 9)]])
    run = Layout(job, 3).write(tmp_path / "run")
    late = torch.tensor(900.0)
    edit(run / TAG, "*optim*", lambda content: first_state(content).update(step=late))
    report("convert", run, tmp_path / "out.pt", "--to", "torch")
    optim = torch.load(tmp_path / "out.pt", weights_only=False)["optim"]
    assert (optim["step"], optim["group_state"]["1"]["step"]) == (late, job.step)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_dynamic_loss_scaler_has_keys(tmp_path, stage):
    def make_dynamic(content):
        zero = content["optimizer_state_dict"]
        zero["dynamic_loss_scale"] = True
        vars(zero["loss_scaler"]).update(cur_scale=512.0, cur_iter=7, dynamic=True)

    run = Layout(training(stage), 3).write(tmp_path / "run")
    edit(run / TAG, "*optim*", make_dynamic)
    report("reshard", run, tmp_path / "zero", "--world-size", 2)
    report("convert", tmp_path / "zero", tmp_path / "out.pt", "--to", "torch")
    scaler = torch.load(tmp_path / "out.pt", weights_only=False)["optim"]["loss_scaler"]
    assert scaler == {"cur_scale": 512.0, "cur_iter": 7, "dynamic": True}


def test_a_scale_of_each_ranks_partition_fits_no_other_ranks(tmp_path):
    run = Layout(training(2), 3).write(tmp_path / "run")
    scales = iter(torch.arange(3.0))
    edit(
        run / TAG, "*optim*", lambda content: first_state(content).update(max1=next(scales).clone())
    )
    reason = refusal("reshard", run, tmp_path / "out", "--world-size", 2)
    assert "'optim.group_state.0.max1' differs between ranks" in reason


def test_a_blockwise_state_is_a_keyless_value_of_each_rank(tmp_path):
    run = Layout(training(2), 3).write(tmp_path / "run")
    edit(run / TAG, "*optim*", lambda content: first_state(content).update(absmax1=torch.rand(2)))
    [part] = report("inspect", run, "--digest")["parts"]
    state = [(one["key"], one["rank"]) for one in part["keyless"] if one["kind"] == "state"]
    assert state == [("optim.state.group_0.absmax1", rank) for rank in range(3)]


def test_optimizer_files_of_two_precisions_are_refused(tmp_path):
    folder = Layout(training(2), 2).write(tmp_path / "run") / TAG
    for file in list(folder.glob("bf16_*")):
        shutil.copyfile(file, folder / file.name.removeprefix("bf16_"))
    assert "two saves" in refusal("validate", folder)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_wrapper_that_the_state_dict_hides_changes_nothing(tmp_path, stage):
    wrapped = "b._checkpoint_wrapped_module.weight"
    job = Training({"stage": stage}, [[parameter("a", 7, 5), parameter(wrapped, 9)]])
    run = Layout(job, 3).write(tmp_path / "run")

    def hide(content):
        content["module"]["b.weight"] = content["module"].pop(wrapped)

    edit(run / TAG, "*model*", hide)
    keys = [tensor["key"] for tensor in report("inspect", run)["tensors"]]
    assert f"model.{wrapped}" in keys
    assert "model.b.weight" not in keys
    written = report("reshard", run, tmp_path / "out", "--world-size", 2)
    assert codes(written["warnings"]) == {"batch-size"}


def test_a_universal_state_of_another_shape_is_refused(tmp_path):
    run = shutil.copytree(fixture("zero/universal-stage2"), tmp_path / "run")
    torch.save({"param": torch.ones(1, 1)}, next(run.rglob("embed.weight/exp_avg.pt")))
    assert "param_shapes" in refusal("validate", run)
