"""A part that a writer only copies is checked from the bytes that the copy reads."""

import checkpoints
import pytest
import torch
from harness import bytes_read, refusal, report
from safetensors.torch import save_file
from steps import flip

NAMES = {"torch": "optimizer.pt", "pre-zip": "optimizer.pt", "safetensors": "optimizer.safetensors"}


def step_with_optimizer(path, form):
    """Returns the words that reshard the step. Its records are larger and smaller than a read."""
    checkpoints.save({"model.w": torch.rand(64, 33)}, path / "model", 2)
    state = {f"state.{i}.exp_avg": torch.rand(100, 200) for i in range(50)}
    state["state.50.exp_avg"] = torch.rand(2500, 2000)
    if form == "safetensors":
        save_file(state, path / NAMES[form])
    else:
        torch.save(state, path / NAMES[form], _use_new_zipfile_serialization=form == "torch")
    return "reshard", path, path.parent / "out", "--world-size", 3


@pytest.mark.parametrize("form", NAMES)
def test_a_carried_part_is_read_once(tmp_path, form):
    step, file = tmp_path / "step", NAMES[form]
    words = step_with_optimizer(step, form)
    size = (step / file).stat().st_size
    assert bytes_read(*words, "--threads", 4) < 1.1 * size
    assert (tmp_path / "out" / file).read_bytes() == (step / file).read_bytes()


@pytest.mark.parametrize("position", [20_000, -500_000], ids=["small-record", "large-record"])
def test_damage_in_a_carried_part_is_refused_as_validate_finds_it(tmp_path, position):
    words = step_with_optimizer(tmp_path / "step", "torch")
    flip(tmp_path / "step/optimizer.pt", position)
    found = report("validate", tmp_path / "step", status=1)["findings"]
    [finding] = [one for one in found if one["severity"] == "error"]
    assert finding["code"] == "checksum"
    assert finding["message"] in refusal(*words, "--threads", 4, status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["step"]
