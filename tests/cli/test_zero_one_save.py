"""ZeRO's counters and master weights show a file of another save, and sound oddities do not."""

import shutil

import pytest
import torch
from harness import bytes_read, codes, digests, refusal, report, run
from mpi import finish, mpirun
from zero_files import TAG, Layout, Parameter, Training, copy_fixture, edit

MODEL_FILE = "mp_rank_00_model_states.pt"


def optimizer_file(rank):
    return f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def training(stage=2, seed=0, states=("momentum_buffer",), dtype=torch.bfloat16, rows=7, **fields):
    """By default its optimizer is SGD, which counts no steps."""
    torch.manual_seed(seed)
    parameters = [
        Parameter(name, torch.randn(shape), {state: torch.randn(shape) for state in states}, dtype)
        for name, shape in {"gain": (), "a": (rows, 5), "b": (9,), "c": (rows, 3)}.items()
    ]
    return Training({"stage": stage}, [parameters], **fields)


def saved(job, run_folder, world=3):
    return Layout(job, world).write(run_folder) / TAG


def mixed(tmp_path, name, **fields):
    step = saved(training(**fields), tmp_path / "run")
    other = saved(training(seed=1, step=torch.tensor(9.0), **fields), tmp_path / "other")
    shutil.copyfile(other / name, step / name)
    return step


def found(step, *flags, status=0):
    findings = report("validate", step, *flags, status=status)["findings"]
    return [(one["code"], one["file"]) for one in findings if one["severity"] != "note"]


def inner(content):
    zero = content["optimizer_state_dict"]
    return zero.get("base_optimizer_state", zero.get("optimizer_state_dict"))


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize(
    "fields",
    [
        {"stage": 1},
        {"stage": 1, "bf16_optimizer": True},
        {"dtype": torch.float16},
        {"dtype": torch.float32},
        {"stage": 2, "states": ("exp_avg",)},
        {"stage": 3, "states": ("exp_avg",)},
    ],
    ids=str,
)
def test_every_job_names_the_file_of_another_save(tmp_path, fields, rank):
    name = optimizer_file(rank)
    step = mixed(tmp_path, name, **fields)
    assert found(step, status=1) == [("mixed-saves", name)]
    weights, out = ("--include", "model.*"), tmp_path / "out"
    assert found(step, *weights, status=1) == [("mixed-saves", name)]
    for words in (
        ("convert", step, out, "--to", "safetensors", *weights),
        ("reshard", step, out, "--world-size", 2),
        ("average", step, tmp_path / "other", "-o", out, *weights),
    ):
        reason = refusal(*words, status=1)
        assert "mixed-saves" in reason and name in reason
    assert not out.exists()


@pytest.mark.parametrize("states", [("momentum_buffer",), ("exp_avg",)])
def test_mpi_names_the_same_file(tmp_path, states):
    step = mixed(tmp_path, optimizer_file(2), states=states)
    wanted = f"error[mixed-saves] {optimizer_file(2)}"
    for words in (["validate", step], ["convert", step, tmp_path / "out", "--to", "dcp"]):
        assert wanted in finish(mpirun(3, *words), status=1)


def test_a_step_count_in_param_groups_is_compared(tmp_path):
    step = saved(training(3), tmp_path / "run")
    edit(step, "*optim*", lambda content: inner(content)["param_groups"][0].update(step=3))
    assert found(step) == []
    edit(step, optimizer_file(1), lambda content: inner(content)["param_groups"][0].update(step=4))
    assert found(step, status=1) == [("mixed-saves", optimizer_file(1))]


def test_the_model_files_of_stage_3_count_the_same_steps(tmp_path):
    step, name = saved(training(3), tmp_path / "run"), f"zero_pp_rank_0_{MODEL_FILE}"
    edit(step, name, lambda content: content.update(global_steps=9))
    assert found(step, status=1) == [("mixed-saves", name)]


def test_a_flipped_bit_is_not_called_another_save(tmp_path):
    job = training(states=("exp_avg",))
    step = saved(job, tmp_path / "run")
    weights = job.groups[0][1].master.flatten()[:4]
    for name, tensor in [
        (optimizer_file(0), job.step),
        (optimizer_file(1), job.step),
        (optimizer_file(0), weights),
        (MODEL_FILE, weights.bfloat16()),
    ]:
        sound = (step / name).read_bytes()
        flipped = bytearray(sound)
        flipped[sound.rindex(tensor.reshape(-1).view(torch.uint8).numpy().tobytes()) + 3] ^= 1
        (step / name).write_bytes(flipped)
        assert found(step, status=1) == [("checksum", name)]
        assert "checksum" in refusal("reshard", step, tmp_path / "out", "--world-size", 2, status=1)
        (step / name).write_bytes(sound)


def test_weights_that_differ_throughout_are_a_warning(tmp_path):
    step = mixed(tmp_path, MODEL_FILE)
    assert found(step) == [("unlike-master", MODEL_FILE)]
    written = report("reshard", step, tmp_path / "out", "--world-size", 5)
    assert "unlike-master" in codes(written["warnings"])
    assert found(tmp_path / "out") == [("unlike-master", MODEL_FILE)]


def test_a_rank_of_zeros_does_not_vouch_for_the_weights(tmp_path):
    job = training()
    job.groups[0][3].master.zero_()
    step = saved(job, tmp_path / "run", world=6)
    edit(step, MODEL_FILE, lambda content: [w.mul_(2) for w in content["module"].values()])
    assert found(step) == [("unlike-master", MODEL_FILE)]


def test_a_clamped_number_is_only_a_warning(tmp_path):
    step = saved(training(), tmp_path / "run")
    edit(step, MODEL_FILE, lambda content: content["module"]["gain"].fill_(4.5))
    assert found(step) == [("unlike-master", MODEL_FILE)]


def test_any_nan_is_the_rounding_of_a_nan(tmp_path):
    job = training(dtype=torch.float16)
    job.groups[0][1].master[0, :2] = torch.tensor([torch.nan, 1e30])
    step = saved(job, tmp_path / "run")
    edit(step, MODEL_FILE, lambda content: content["module"]["a"].view(torch.int16)[0, 0].fill_(-1))
    assert found(step) == []


def test_the_working_weights_are_checked_for_nan(tmp_path):
    step = saved(training(), tmp_path / "run", world=1)
    edit(step, MODEL_FILE, lambda content: content["module"]["b"].fill_(torch.nan))
    assert ("non-finite", MODEL_FILE) in found(step, "--finite", status=1)


def test_the_comparison_reads_each_byte_once(tmp_path):
    step = saved(training(rows=400_000), tmp_path / "run")
    size = sum(file.stat().st_size for file in step.iterdir())
    assert size < bytes_read("validate", step) < 1.1 * size


@pytest.mark.parametrize("config_is_saved", [True, False])
def test_mics_is_read_and_not_resharded(tmp_path, config_is_saved):
    step = copy_fixture("stage3-sub-groups", tmp_path / "run")
    wanted, shards = digests(step), len(list(step.glob("*optim*")))

    def replicate(content):
        content["dp_world_size"] *= 2
        content["ds_config"]["zero_optimization"]["mics_shard_size"] = shards
        if not config_is_saved:
            content["ds_config"] = "ds_config.json"

    edit(step, "*model*", replicate)
    assert found(step) == []
    assert digests(step) == wanted
    assert "MiCS" in refusal("reshard", step, tmp_path / "out", "--world-size", 2)
    edit(step, "*rank_1_*model*", lambda content: content.update(dp_world_size=shards))
    assert ("record-mismatch", f"zero_pp_rank_1_{MODEL_FILE}") in found(step, status=1)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("world, group", [(2, 2), (4, 4), (6, 2), (6, 3)])
def test_ulysses_is_read_and_not_resharded(tmp_path, stage, world, group):
    step = saved(training(stage), tmp_path / "run", world)
    wanted = digests(step)
    for rank in range(world):
        for file in list(step.glob(f"*zero_pp_rank_{rank}_*")):
            file.rename(step / file.name.replace("mp_rank_00", f"mp_rank_{rank % group:02}"))
    assert found(step) == []
    assert digests(step) == wanted
    assert "Ulysses" in refusal("reshard", step, tmp_path / "out", "--world-size", 2)
    run("convert", step, tmp_path / "out", "--to", "dcp")
    (step / optimizer_file(0)).unlink()
    assert found(step, status=1) == [("missing-file", optimizer_file(0))]
