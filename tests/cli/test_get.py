"""`shardkit get`."""

import json

import checkpoints
import pytest
import torch
from harness import fixture, refusal, report, run


@pytest.fixture
def source(tmp_path):
    weight = torch.arange(12.0).view(2, 2, 3)
    return checkpoints.save({"weight": weight}, tmp_path / "in", 2, dim=2)


def test_a_slice_is_printed_as_rows(source):
    shown = run("get", source, "weight", "--slice", "-1,:,1:").stdout
    assert shown == "[[7.0, 8.0],\n [10.0, 11.0]]\n"


def test_json_holds_the_whole_tensor(source):
    assert report("get", source, "weight")["value"] == torch.arange(12.0).view(2, 2, 3).tolist()


def test_a_mistyped_key_gets_a_suggestion(source):
    assert "has no key 'wieght'; did you mean 'weight'" in refusal("get", source, "wieght")


def test_a_slice_with_a_step_is_refused(source):
    assert "steps are not supported" in refusal("get", source, "weight", "--slice", "::2")


def test_objects_are_printed_as_json():
    values = {
        "tuple": [1, "a", 2.5],
        "bytes": {"bytes": "00ff"},
        "big": str(2**80),
        "set": [3],
        "nan": "nan",
    }
    for key, value in values.items():
        assert json.loads(run("get", fixture("good/objects"), key).stdout) == value


def test_a_damaged_tensor_is_not_printed():
    reason = refusal("get", fixture("damaged/flipped-bit"), "embed", status=1)
    assert "error[checksum] embed in __1_0.distcp" in reason
