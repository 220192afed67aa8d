"""Real Megatron and a real Trainer resume from what `reshard` writes with no flag but the size.

Both start afresh, with no error, where they find no step. So each test compares the resumed job with
one that never stopped: its step, its weights, its optimizer's state and its next losses.
"""

import pytest
import torch
from harness import run, run_script
from zero_files import flattened

pytestmark = pytest.mark.slow

SAVED_AT = 3
RESUMED_AT = 2
SAVED_STEP = 3
MEGATRON_OPTIMIZERS = ["replicated", "dp_reshardable", "fully_reshardable"]
# The files of which a Trainer's step has one for each rank, apart from the random states.
TRAINER_SHARDS = {
    "zero2": ["global_step3/*_optim_states.pt"],
    "zero3": ["global_step3/*_optim_states.pt", "global_step3/*_model_states.pt"],
    "fsdp": ["pytorch_model_fsdp_0/*.distcp", "optimizer_0/*.distcp"],
    "ddp": [],
}
# At another size the gradients are summed in another order.
LOSS_TOLERANCE = 1e-5


def assert_resumed(resumed_folder, saved_folder):
    resumed = torch.load(resumed_folder / "record.pt")
    never_stopped = torch.load(saved_folder / "record.pt")
    assert never_stopped["first_step"] == 0
    assert resumed["first_step"] == SAVED_STEP
    assert resumed["counters"] == never_stopped["counters"]
    assert resumed["counters"]["optimizer_steps"] == {SAVED_STEP}
    assert any(key.endswith("exp_avg") and value.any() for key, value in resumed["tensors"].items())
    assert flattened(resumed["tensors"]) == flattened(never_stopped["tensors"])
    assert len(resumed["losses"]) == 2
    assert resumed["losses"] == pytest.approx(never_stopped["losses"], abs=LOSS_TOLERANCE)


@pytest.fixture(scope="module")
def megatron_jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    run_script("megatron_trainer.py", folder, SAVED_AT, *MEGATRON_OPTIMIZERS)
    return folder


@pytest.mark.parametrize("optimizer", MEGATRON_OPTIMIZERS)
def test_megatron_resumes_from_a_resharded_run(tmp_path, megatron_jobs, optimizer):
    source, target = megatron_jobs / optimizer / "run", tmp_path / optimizer / "run"
    run("reshard", source, target, "--world-size", RESUMED_AT)

    run_script("megatron_trainer.py", tmp_path, RESUMED_AT, optimizer)

    assert_resumed(tmp_path / optimizer, megatron_jobs / optimizer)
    assert len(list(target.glob("iter_0000003/*.distcp"))) == RESUMED_AT
    # Megatron prefers the second of these pointers, and its older versions know only the first.
    for pointer in ("latest_checkpointed_iteration.txt", "latest_train_state.pt"):
        assert (target / pointer).read_bytes() == (source / pointer).read_bytes()


@pytest.fixture(scope="module")
def trainer_jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    run_script("transformers_trainer.py", folder, SAVED_AT, *TRAINER_SHARDS)
    return folder


@pytest.mark.parametrize(
    ("strategy", "world"),
    [*((name, RESUMED_AT) for name in TRAINER_SHARDS), ("zero2", 4), ("zero3", 4)],
)
def test_a_trainer_resumes_from_a_resharded_step(tmp_path, trainer_jobs, strategy, world):
    step = f"{strategy}/run/checkpoint-3"
    run("reshard", trainer_jobs / step, tmp_path / step, "--world-size", world)

    run_script("transformers_trainer.py", tmp_path, world, strategy)

    assert_resumed(tmp_path / strategy, trainer_jobs / strategy)
    for shards in TRAINER_SHARDS[strategy]:
        assert len(list((tmp_path / step).glob(shards))) == world
