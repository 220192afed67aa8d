"""Steps and runs as trainers leave them."""

import shutil

import checkpoints
import torch
from harness import DEMO, FIXTURES, cases, fixture
from safetensors.torch import save_file


def saved(case):
    """The folder that a real framework wrote, such as "trainer"."""
    return FIXTURES / "steps" / case / "ckpt"


# One sound step of each kind that a real framework wrote.
REAL_STEPS = {
    "trainer": saved("trainer") / "checkpoint-2",
    "trainer-deepspeed": saved("trainer-deepspeed") / "checkpoint-1",
    "megatron-legacy": saved("megatron-legacy") / "iter_0000010",
    "zero-pipeline": saved("zero-pipeline"),
    "verl-lora": saved("verl-lora"),
    "lightning": saved("lightning"),
    "accelerate": saved("accelerate"),
    "hf_index": fixture("good/hf_index"),
    "no_collectives": fixture("good/no_collectives_2_14"),
} | {case: FIXTURES / case / "ckpt" for case in cases("ecosystem") + cases("ranks")}
# Every sound fixture.
SOUND = (
    {case: fixture(case) for case in cases("good")}
    | {case: FIXTURES / case / "ckpt" for case in cases("zero")}
    | REAL_STEPS
    | {"demo": DEMO}
)


def copy(source, target):
    return shutil.copytree(source, target)


def two_part_step(path, world=2):
    """As the Hugging Face Trainer saves under FSDP."""
    checkpoints.save({"model.w": torch.rand(64, 33)}, path / "pytorch_model_fsdp_0", world)
    checkpoints.save({"optimizer.w.exp_avg": torch.rand(64, 33)}, path / "optimizer_0", world)
    torch.save({"last_epoch": 1}, path / "scheduler.pt")
    for rank in range(world):
        torch.save({"cpu": torch.get_rng_state()}, path / f"rng_state_{rank}.pth")
    (path / "trainer_state.json").write_text('{"global_step": 1}')
    return path


def plain_step(path, moment=0.5):
    """As it saves with no sharding."""
    path.mkdir(parents=True)
    save_file({"w": torch.ones(4, 3)}, path / "model.safetensors")
    torch.save({"state": {0: {"exp_avg": torch.full((400, 3), moment)}}}, path / "optimizer.pt")
    return path


def piece_step(path, count):
    """As Meta released Llama."""
    path.mkdir(parents=True)
    for rank in range(count):
        torch.save({"wq": torch.ones(8 // count, 8)}, path / f"consolidated.{rank:02}.pth")
    return path


def dcp_steps(run, *names):
    for name in names:
        checkpoints.save({"w": torch.rand(4, 3)}, run / name, 2)


def flip(file, position=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if position is None else position] ^= 1
    file.write_bytes(content)


def places(findings, code):
    return [finding["file"] for finding in findings if finding["code"] == code]


def said(findings, code):
    return " ".join(finding["message"] for finding in findings if finding["code"] == code)


def left_out(written):
    """The files that a writer's report says it leaves behind."""
    return {action["file"] for action in written["actions"] if action["action"] == "leave_out"}
