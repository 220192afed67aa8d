"""Replicas and step counts show a rank's file of another save. Buffers and idle layers do not."""

import shutil

import checkpoints
import pytest
import torch
import torch.distributed.tensor  # Lets torch.load make DTensors.
from harness import FIXTURES, refusal, report, run

FLAT = FIXTURES / "ranks/verl-fsdp2-flat/ckpt"


def found(step, *flags, status=0):
    findings = report("validate", step, *flags, status=status)["findings"]
    return [(one["code"], one["file"]) for one in findings if one["severity"] != "note"]


def model_file(rank):
    return f"model_world_size_4_rank_{rank}.pt"


def save_ranks(folder, weights_of, is_sharded, state=None):
    """Plain tensors on four ranks, perhaps among DTensors and beside an optimizer."""
    folder.mkdir()
    for rank in range(4):
        sharded = torch.load(FLAT / model_file(rank), weights_only=False) if is_sharded else {}
        torch.save(sharded | weights_of(rank), folder / model_file(rank))
        if state:
            optimizer = {"state": state, "param_groups": [{"params": list(state)}]}
            torch.save(optimizer, folder / f"optim_world_size_4_rank_{rank}.pt")
    return folder


def odd_on(odd_rank, key, dtype=torch.float32, requires_grad=False):
    def weights_of(rank):
        odd = torch.full((2, 17), int(rank == odd_rank), dtype=dtype, requires_grad=requires_grad)
        return {key: odd, "twin": torch.ones(2, 17)}

    return weights_of


def state_for(*parameters):
    return {parameter: {"exp_avg": torch.ones(2, 17)} for parameter in parameters}


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    "key, requires_grad, is_sharded, state",
    [
        ("gate", True, True, None),
        ("gate", False, True, state_for("gate")),
        ("gate", False, True, state_for(0, 1)),
        ("fc.weight", False, False, None),
    ],
)
def test_copies_of_a_parameter_must_agree(tmp_path, rank, key, requires_grad, is_sharded, state):
    weights_of = odd_on(rank, key, requires_grad=requires_grad)
    step = save_ranks(tmp_path / "in", weights_of, is_sharded, state)
    wanted = [("replica-mismatch", model_file(rank))]
    assert found(step, status=1) == wanted
    assert found(step, "--include", "model.*", "--rename", "^model=net", status=1) == wanted
    assert "replica-mismatch" in refusal("convert", step, tmp_path / "out", "--to", "dcp", status=1)


@pytest.mark.parametrize(
    "key, dtype, is_sharded, state",
    [
        ("load", torch.float32, False, None),
        ("loss.weight", torch.float32, True, None),
        ("loss.weight", torch.float32, False, state_for("twin")),
        ("load", torch.float32, True, state_for(0)),
        ("fc.weight", torch.int64, False, None),
    ],
)
def test_buffers_may_differ(tmp_path, key, dtype, is_sharded, state):
    step = save_ranks(tmp_path / "in", odd_on(1, key, dtype), is_sharded, state)
    assert found(step) == [("replica-mismatch", model_file(1))]
    words = "convert", step, tmp_path / "out", "--to", "dcp"
    reason = refusal(*words)
    assert f"model.{key}" in reason and "--exclude" in reason
    report(*words, "--exclude", f"model.{key}")


def save_whole_states(folder, extras_of):
    for rank in range(4):
        model = torch.load(FLAT / model_file(rank), weights_only=False)
        torch.save({"model": model} | extras_of(rank), folder / f"rank_{rank}.pt")
    return folder


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_an_output_that_was_not_detached_is_no_parameter(tmp_path, shape):
    def extras_of(rank):
        return {"loss": torch.full(shape, float(rank), requires_grad=True) * 2}

    assert found(save_whole_states(tmp_path, extras_of)) == [("replica-mismatch", "rank_0.pt")]
    [warning] = report("get", tmp_path, "loss")["warnings"]
    assert warning["code"] == "replica-mismatch"


@pytest.mark.parametrize("name, status", [("experts", 0), ("dense", 1)])
@pytest.mark.parametrize("is_numbered", [True, False])
def test_each_rank_may_have_its_own_experts(tmp_path, name, status, is_numbered):
    def extras_of(rank):
        own = torch.full((2, 17), float(rank))
        parameter = 0 if is_numbered else f"{name}.weight"
        state = {parameter: {"exp_avg": own + 1, "step": torch.tensor(3.0 + rank % 2)}}
        optimizer = {"state": state, "param_groups": [{"params": [parameter]}]}
        return {name: {"weight": own}, "optim": optimizer}

    step = save_whole_states(tmp_path, extras_of)
    assert "replica-mismatch" in {code for code, _ in found(step, status=status)}
    assert "replica-mismatch" in run("get", step, f"{name}.weight", status=status).stderr
    key = f"optim.state.{0 if is_numbered else name + '.weight'}.step"
    code = "mixed-saves" if status else "replica-mismatch"
    assert code in run("get", step, key, status=status).stderr


def test_many_buffers_that_differ_hide_no_parameter(tmp_path):
    def weights_of(rank):
        keys = [f"load_{number}" for number in range(1100)] + ["z.weight"]
        return dict.fromkeys(keys, torch.full((2,), float(rank)))

    report("validate", save_ranks(tmp_path / "in", weights_of, is_sharded=False), status=1)


def test_a_step_count_within_a_model_is_a_buffer(tmp_path):
    step = save_ranks(tmp_path / "in", lambda rank: {"steps": torch.tensor(rank // 3)}, True)
    assert found(step) == [("replica-mismatch", model_file(3))]


def edit(file, change):
    content = torch.load(file, weights_only=False)
    change(content)
    torch.save(content, file)


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    "series, change",
    [
        ("optim", lambda content: [state["step"].sub_(1) for state in content["state"].values()]),
        ("extra_state", lambda content: content["lr_scheduler"].update(last_epoch=77)),
    ],
)
def test_the_ranks_count_the_same_steps(tmp_path, rank, series, change):
    step, name = shutil.copytree(FLAT, tmp_path / "in"), f"{series}_world_size_4_rank_{rank}.pt"
    edit(step / name, change)
    assert found(step, status=1) == [("mixed-saves", name)]
    words = "convert", step, tmp_path / "out", "--to", "safetensors", "--include", "model.*"
    assert name in refusal(*words, status=1)


def test_each_rank_may_count_its_own_data(tmp_path):
    for rank in range(4):
        model = torch.load(FLAT / model_file(rank), weights_only=False)
        torch.save({"model": model, "loader": {"epoch": rank}}, tmp_path / f"state_rank{rank}.pt")
        torch.save({"step": rank}, tmp_path / f"dataloader_rank{rank}.pt")
    assert [code for code, file in found(tmp_path)] == ["replica-mismatch"]


def save_steps(path, steps_by_rank):
    """A DCP checkpoint in which each rank stores the steps of some parameters."""
    tensors, ranks = {}, []
    for steps in steps_by_rank:
        of_rank = {f"{name}.step": torch.tensor(float(step)) for name, step in steps.items()}
        tensors |= of_rank
        ranks.append([(key, [], []) for key in of_rank])
    checkpoints.save_boxes(tensors, path, ranks)
    return path


def at(step, *parameters, optimizer="optim"):
    return {f"{optimizer}.state.{parameter}": step for parameter in parameters}


@pytest.mark.parametrize(
    "steps_by_rank, odd_rank",
    [
        ([at(3, "a", "b"), at(9, "c", "d")], 0),
        ([at(3, "a"), at(9, "b", "c", "d")], 0),
        ([at(9, "a", "b"), at(3, "c", "d") | at(1, "e"), at(9, "f") | at(2, "g")], 1),
        ([at(3, "a", "b"), at(3, "c", "d"), at(9, "e", "f")], 2),
    ],
)
def test_a_file_whose_steps_all_stand_out_is_a_warning(tmp_path, steps_by_rank, odd_rank):
    assert found(save_steps(tmp_path, steps_by_rank)) == [
        ("uneven-steps", f"__{odd_rank}_0.distcp")
    ]


@pytest.mark.parametrize(
    "steps_by_rank",
    [
        [at(9, "a", "b"), at(9, "c") | at(3, "d", "e")],
        [at(9, "a") | at(7, "b"), at(3, "idle.weight", "idle.bias")],
        [at(3, "a", "b"), at(3, "c"), at(9, "head")],
        [at(9, "a") | at(3, "b"), at(3, "c", "d")],
        [at(9, "a", "b"), at(3, "c", "d", optimizer="critic_optim")],
    ],
)
def test_idle_layers_and_other_optimizers_may_lag(tmp_path, steps_by_rank):
    assert found(save_steps(tmp_path, steps_by_rank)) == []
