"""What a real framework wrote passes the strict gate, and so does what shardkit makes of it."""

import model_cases
import pytest
from harness import codes, complaints, run, run_allowing
from steps import SOUND

# The warnings that are true of a fixture, and that its owner should know of.
CAVEATS = {
    "ecosystem/megatron-0.12-model-space-tp2-dp2": {"megatron-optimizer"},
}
WRITES = [
    ["reshard", "--world-size", 3],
    ["convert", "--to", "dcp", "--dtype", "bfloat16"],
    ["convert", "--to", "safetensors"],
    ["convert", "--to", "torch"],
    ["convert", "--to", "hf"],
]


def assert_one_line(path):
    assert len(run("validate", path, "--strict").stdout.splitlines()) == 1


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_checkpoint_gets_one_line(name):
    if name in CAVEATS:
        assert codes(complaints(SOUND[name])) == CAVEATS[name]
    else:
        assert_one_line(SOUND[name])


@pytest.mark.parametrize("case", model_cases.CASES)
def test_a_sound_model_gets_one_line_on_its_way_there_and_back(tmp_path, models, case):
    step, base = models / case / "ckpt", models / case / "hf"
    run_allowing("convert", step, tmp_path / "hf", "--to", "hf", "--model", base)
    run("convert", base, tmp_path / "back", "--to", case.split("-")[0])
    for path in (step, base, tmp_path / "hf", tmp_path / "back"):
        assert_one_line(path)


@pytest.mark.parametrize("name", [name for name in SOUND if not name.endswith(("legacy", "line"))])
def test_nothing_that_shardkit_writes_is_called_damaged(tmp_path, name):
    """Model-parallel pieces are left out, since no writer can join these."""
    outputs = []
    for number, (command, *flags) in enumerate(WRITES):
        out = tmp_path / f"out{number}"
        # A writer refuses what its format cannot hold.
        if run(command, SOUND[name], out, *flags, status=(0, 2)).returncode == 0:
            outputs.append(out)
    if (
        run("average", SOUND[name], SOUND[name], "-o", tmp_path / "mean", status=(0, 2)).returncode
        == 0
    ):
        outputs.append(tmp_path / "mean")
    assert outputs
    for out in outputs:
        run("validate", out)
