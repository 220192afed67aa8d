"""`shardkit get`."""

import json

import checkpoints
import pytest
import torch
from harness import DEMO, bytes_read, codes, fixture, refusal, report, run
from steps import flip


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


def save_views(path, element_count):
    """Three tensors in one storage, which is most of the file."""
    flat = torch.arange(element_count, dtype=torch.float32)
    torch.save({"first": flat[:3], "bulk": flat[3:-3], "last": flat[-3:]}, path)
    return path


def test_a_small_part_of_a_large_record_is_given_with_a_warning(tmp_path):
    path = save_views(tmp_path / "a.pt", 1_100_000)
    done = run("get", path, "first")
    assert done.stdout == "[0.0, 1.0, 2.0]\n"
    assert "warning[unchecked] first" in done.stderr
    [warning] = report("get", path, "first")["warnings"]
    assert (warning["code"], warning["key"]) == ("unchecked", "first")
    assert "`shardkit validate` checks every CRC" in warning["next"]
    saved = report("get", path, "first", "-o", tmp_path / "first.npy")
    assert codes(saved["warnings"]) == {"unchecked"}


@pytest.mark.parametrize("element_count, key", [(1_100_000, "bulk"), (10_000, "first")])
def test_the_rest_of_a_record_is_checked_where_that_is_cheap(tmp_path, element_count, key):
    path = save_views(tmp_path / "a.pt", element_count)
    assert report("get", path, key, "-o", tmp_path / "sound.npy")["warnings"] == []
    last = torch.arange(element_count, dtype=torch.float32)[-3:].numpy().tobytes()
    flip(path, path.read_bytes().index(last))
    assert "error[checksum]" in refusal("get", path, key, "-o", tmp_path / "bad.npy", status=1)
    assert not (tmp_path / "bad.npy").exists()


def test_a_writer_checks_the_whole_record_of_a_small_tensor(tmp_path):
    path = save_views(tmp_path / "a.pt", 1_100_000)
    flip(path)
    words = ["convert", path, tmp_path / "out", "--to", "dcp", "--include", "first"]
    assert "error[checksum] first" in refusal(*words, status=1)


def test_a_slice_warns_unless_it_holds_its_large_records_whole(tmp_path):
    source = checkpoints.save({"w": torch.ones(4, 550_000)}, tmp_path / "in", 2)
    words = "get", source, "w", "-o", tmp_path / "w.npy", "--slice"
    assert "warning[unchecked] w" in run(*words, "0").stderr
    assert "unchecked" not in run(*words, "2:").stderr
    assert bytes_read(*words, "0,0:3") < 1_000_000


@pytest.mark.parametrize("rows", [2, 1024])
def test_a_slice_is_checked_against_all_of_each_small_record_that_it_touches(tmp_path, rows):
    source = checkpoints.save({"w": torch.ones(2 * rows, 1024)}, tmp_path / "in", 2)
    flip(source / "__1_0.distcp")
    done = run("get", source, "w", "--slice", "0,0:2")
    assert (done.stdout, done.stderr) == ("[1.0, 1.0]\n", "")
    reason = refusal("get", source, "w", "--slice", "-1,-2:", status=1)
    assert "error[checksum] w in __1_0.distcp" in reason


def test_a_slice_of_a_view_is_checked_against_its_small_storage(tmp_path):
    path = save_views(tmp_path / "a.pt", 10_000)
    flip(path)
    assert "error[checksum]" in refusal("get", path, "first", "--slice", "0:1", status=1)


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors", "X.CSV"])
def test_numpys_bytes_are_not_written_under_another_formats_name(tmp_path, name):
    said = refusal("get", DEMO, "model.output.weight", "-o", tmp_path / name)
    assert "end its name in .npy" in said
    assert list(tmp_path.iterdir()) == []
