"""Real DeepSpeed resumes from rewritten checkpoints, and real FSDP2 from converted ones.

Each batch of jobs runs in one other process, since importing DeepSpeed takes longer than a job.
"""

import functools

import pytest
import torch
from checkpoints import describe
from harness import digests, run, run_script
from zero_files import TAG, assert_same_files, flattened, load_folder
from zero_jobs import JOBS, MOVING_JOBS

pytestmark = pytest.mark.slow

SAVED_AT = 3
RESUMED_AT = [2, 4]
PARTITIONED = [name for name, job in JOBS.items() if job.stage > 0]
RESUMABLE = [name for name in JOBS if name != "stage2-muon"]
# At another size the gradients are summed in another order, and mostly in bfloat16.
BF16_TOLERANCE = 0.01
FP32_TOLERANCE = 1e-5
BF16_SHARE_OF_UPDATE = 0.05
FP32_SHARE_OF_UPDATE = 1e-4


def record_of(folder):
    for error in folder.glob("error.txt"):
        pytest.fail(error.read_text())
    return torch.load(folder / "record.pt")


def widen_momenta(mapping):
    """Muon's momentum is saved in bfloat16, and loading widens it."""
    for key, value in mapping.items():
        if isinstance(value, dict):
            widen_momenta(value)
        elif str(key).endswith("momentum_buffer"):
            mapping[key] = value.float()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    run_script("zero_engine.py", "save", folder, SAVED_AT, *JOBS)
    return folder


@pytest.fixture(scope="module")
def resumed(saved, tmp_path_factory):
    """Gives the folder of the jobs that resumed at a size. A refusal fails only its own job."""

    @functools.cache
    def at(world):
        folder, rewritten = tmp_path_factory.mktemp(f"resumed{world}"), []
        for job in RESUMABLE:
            (folder / job).mkdir()
            paths = saved / job / "ckpt", folder / job / "ckpt"
            done = run("reshard", *paths, "--world-size", world, status=(0, 1, 2))
            if done.returncode == 0:
                rewritten.append(job)
            else:
                (folder / job / "error.txt").write_text(done.stderr)
        run_script("zero_engine.py", "resume", folder, world, *rewritten)
        return folder

    return at


@pytest.mark.parametrize("job", PARTITIONED)
def test_a_checkpoint_reads_as_the_engine_held_it(saved, job):
    held = record_of(saved / job)["tensors"]
    if JOBS[job].exclude_frozen:
        for name in JOBS[job].frozen:
            del held[f"model.{name}"]
    found = digests(saved / job / "ckpt", "--include", "model.*", "--include", "optim.state.*")
    assert found == {key: describe(tensor)["sha256"] for key, tensor in held.items()}


@pytest.mark.parametrize("job", RESUMABLE)
@pytest.mark.parametrize("world", RESUMED_AT)
def test_deepspeed_resumes_at_another_size(saved, resumed, world, job):
    folder = resumed(world) / job
    before, after = record_of(saved / job), record_of(folder)
    rewritten = load_folder(folder / "ckpt" / TAG)
    if JOBS[job].optimizer == "muon":
        widen_momenta(before)
        widen_momenta(rewritten)
    tolerance = FP32_TOLERANCE if job.endswith("fp32") else BF16_TOLERANCE
    assert after.pop("losses") == pytest.approx(before.pop("losses"), abs=tolerance)
    assert flattened(after) == flattened(before)

    # Loading ignores many fields that DeepSpeed's converters rely on. Saving again shows them.
    if job in PARTITIONED:
        assert_same_files(rewritten, load_folder(folder / "again" / TAG))


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """The folder of the jobs that DeepSpeed saved on 3 ranks, and FSDP2 resumed on 2."""
    folder = tmp_path_factory.mktemp("moved")
    run_script("zero_engine.py", "save", folder, SAVED_AT, *MOVING_JOBS)
    for job in MOVING_JOBS:
        record_of(folder / job)
        run(
            "convert", folder / job / "ckpt", folder / job / "dcp", "--to", "dcp", "--world-size", 2
        )
    run_script("zero_to_fsdp.py", folder, 2, *MOVING_JOBS)
    return folder


@pytest.mark.parametrize("job", MOVING_JOBS)
def test_fsdp2_makes_the_update_that_deepspeed_makes(moved, job):
    before = record_of(moved / job)["tensors"]
    wanted, found = (torch.load(moved / job / name) for name in ("next.pt", "next-of-fsdp.pt"))
    assert not torch.equal(wanted["model.first.weight"], before["model.first.weight"])
    for key, tensor in wanted.items():
        update, own = ((after - before[key]).double() for after in (tensor, found[key]))
        share = BF16_SHARE_OF_UPDATE if job.endswith("bf16") else FP32_SHARE_OF_UPDATE
        assert (own - update).norm() <= share * update.norm(), key
    run("validate", moved / job / "dcp", "--against", moved / job / "of-fsdp")
