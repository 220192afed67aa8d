"""Reading DeepSpeed's checkpoints as the live engine held them, and refusing what is not understood."""

import checkpoints
import pytest
import torch
from harness import cases, codes, digests, expected, expected_digests, fixture, refusal, report, run
from steps import places
from zero_files import TAG, copy_fixture, edit

NAMED = [case for case in cases("zero") if case != "zero/stage0"]
PARTITIONED = [case for case in NAMED if "universal" not in case]
ONE_OF_EACH_LAYOUT = ["stage1-bf16-optimizer", "stage2-sgd", "stage3-sub-groups"]


def weights_and_states(path):
    tensors = report("inspect", path, "--digest")["tensors"]
    return {
        tensor["key"]: {fact: tensor[fact] for fact in ("dtype", "shape", "sha256")}
        for tensor in tensors
        if tensor["key"].startswith(("model.", "optim.state."))
    }


@pytest.mark.parametrize("case", NAMED)
def test_every_weight_and_state_reads_as_the_engine_held_it(case):
    assert weights_and_states(fixture(case)) == expected(case)["tensors"]
    findings = report("validate", fixture(case), "--deep")["findings"]
    assert codes(findings) <= {"not-portable"}  # the pickles name DeepSpeed's classes


def test_stage_0_names_no_masters_and_reads_as_the_file_that_it_is():
    held, found = expected_digests("zero/stage0"), digests(fixture("zero/stage0"))
    assert found["optimizer.fp32_groups.0.0"] == held["model.embed.weight"]
    assert found["module.batches"] == held["model.batches"]
    assert set(held.values()) <= set(found.values())


@pytest.mark.parametrize("case", cases("zero"))
def test_the_engines_counters_come_along(case):
    assert report("get", fixture(case), "global_steps")["value"] == 3
    assert report("get", fixture(case), "epoch")["value"] == 4


@pytest.mark.parametrize("case", NAMED)
def test_a_conversion_to_dcp_holds_the_jobs_tensors(tmp_path, case):
    run("convert", fixture(case), tmp_path / "out", "--to", "dcp", "--world-size", 2)
    checkpoints.assert_holds(checkpoints.load(tmp_path / "out"), expected(case)["tensors"])


@pytest.mark.parametrize("case", PARTITIONED)
def test_the_loss_of_any_file_is_damage(tmp_path, case):
    assert report("inspect", fixture(case))["world_size"] == expected(case)["world_size"]
    folder = copy_fixture(case.removeprefix("zero/"), tmp_path / "run")
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        file.unlink()
        findings = report("validate", tmp_path / "run", status=1)["findings"]
        assert places(findings, "missing-file") == [file.name]
        file.write_bytes(content)


@pytest.mark.parametrize("case", ["universal-stage2", "universal-stage3"])
@pytest.mark.parametrize("name", ["fp32.pt", "exp_avg_sq.pt"])
def test_the_loss_of_a_universal_parameters_file_is_damage(tmp_path, case, name):
    copy_fixture(case, tmp_path / "run")
    (tmp_path / f"run/{TAG}_universal/zero/first.weight" / name).unlink()
    findings = report("validate", tmp_path / "run", status=1)["findings"]
    assert places(findings, "missing-file") == [f"zero/first.weight/{name}"]


@pytest.mark.parametrize("case", ONE_OF_EACH_LAYOUT)
def test_an_unknown_field_that_holds_tensors_is_refused_by_name(tmp_path, case):
    def add_field(content):
        content["optimizer_state_dict"]["error_feedback"] = [torch.ones(4)]

    edit(copy_fixture(case, tmp_path / "run"), "*optim_states.pt", add_field)
    assert "error_feedback" in refusal("validate", tmp_path / "run")


@pytest.mark.parametrize("case", ONE_OF_EACH_LAYOUT)
@pytest.mark.parametrize(
    "fields, status, reason",
    [
        ({"has_moe_layers": True}, 2, "expert"),
        ({"num_experts": [4]}, 1, "num_experts, and the job's other model-parallel pieces"),
        ({"mp_world_size": 2}, 1, "is 2, and the job's other model-parallel pieces are missing"),
    ],
    ids=str,
)
def test_a_model_that_is_split_in_another_way_too_is_refused(
    tmp_path, case, fields, status, reason
):
    folder = copy_fixture(case, tmp_path / "run")
    edit(folder, "*model_states.pt", lambda content: content.update(fields))
    words = "convert", tmp_path / "run", tmp_path / "out", "--to", "dcp"
    assert reason in refusal(*words, status=status).replace(str(tmp_path), "")


def test_states_that_were_offloaded_to_nvme_are_refused(tmp_path):
    def offload(content):
        settings = {"device": "nvme", "nvme_path": "/scratch"}
        content["ds_config"]["zero_optimization"]["offload_optimizer"] = settings

    folder = copy_fixture("stage3-sub-groups", tmp_path / "run")
    edit(folder, "*_states.pt", offload)
    (folder / "offloaded_tensors/rank00").mkdir(parents=True)
    (folder / "offloaded_tensors/rank00/0.tensor.swp").write_bytes(bytes(64))
    assert "NVMe" in refusal("inspect", tmp_path / "run")


@pytest.mark.parametrize("case", ONE_OF_EACH_LAYOUT)
def test_partitions_that_do_not_fit_the_shapes_are_never_read(tmp_path, case):
    def grow(content):
        content["param_shapes"][0]["embed.weight"] = torch.Size([17, 5])

    edit(copy_fixture(case, tmp_path / "run"), "*model_states.pt", grow)
    done = run("validate", tmp_path / "run", status=(1, 2))
    assert "param_shapes" in done.stdout + done.stderr
