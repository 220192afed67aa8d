"""A format that is registered from outside the library, in tests/toy, works in every command."""

import struct

import pytest
from harness import BUILD, DEMO, codes, digests, refusal, report, run

TOY = {"program": BUILD / "shardkit-toy"}
WEIGHTS = ("--include", "model.*")


def sized(text):
    return struct.pack("<Q", len(text)) + text.encode()


def toy_file(key, rows):
    """One int32 matrix, spelled without the code under test."""
    numbers = [number for row in rows for number in row]
    header = sized(key) + sized("int32") + struct.pack("<Qqq", 2, len(rows), len(rows[0]))
    return b"TOY1" + header + struct.pack(f"<{len(numbers)}i", *numbers)


@pytest.fixture
def toy(tmp_path):
    path = tmp_path / "step-1.toy"
    path.write_bytes(toy_file("w", [[1, 2, 3], [4, 5, 6]]))
    return path


def test_the_program_without_it_does_not_know_it(toy):
    assert "no checkpoint in a format that shardkit knows" in refusal("inspect", toy)


def test_it_is_inspected_and_read(toy):
    document = report("inspect", toy, **TOY)
    assert document["format"] == "toy"
    assert document["tensors"] == [
        {"key": "w", "role": "weight", "dtype": "int32", "shape": [2, 3], "chunks": 1, "bytes": 24}
    ]
    assert report("get", toy, "w", "--slice", ":,1:", **TOY)["value"] == [[2, 3], [5, 6]]


def test_it_is_validated_and_its_damage_is_found(toy):
    sound = report("validate", toy, "--deep", **TOY)
    assert sound["ok"]
    assert codes(sound["findings"]) == {"no-checksum"}

    toy.write_bytes(toy.read_bytes()[:-1])
    [finding] = report("validate", toy, status=1, **TOY)["findings"]
    assert (finding["code"], finding["message"]) == ("bad-metadata", "the toy file is cut short")


def test_latest_passes_over_a_damaged_one(toy):
    (toy.parent / "step-2.toy").write_bytes(toy.read_bytes()[:-1])
    document = report("latest", toy.parent, **TOY)
    assert document["path"] == str(toy)
    assert [step["finding"]["code"] for step in document["passed_over"]] == ["bad-metadata"]


def test_it_is_resharded_and_converted_back_to_the_same_bytes(toy, tmp_path):
    written = report("reshard", toy, tmp_path / "dcp", "--world-size", 2, **TOY)
    assert (written["format"], written["world_size"]) == ("dcp", 2)
    run("convert", tmp_path / "dcp", tmp_path / "back", "--to", "toy", **TOY)
    assert (tmp_path / "back").read_bytes() == toy.read_bytes()


def test_a_real_checkpoint_is_converted_to_it_with_a_cast(tmp_path):
    cast = (*WEIGHTS, "--dtype", "bfloat16")
    run("convert", DEMO, tmp_path / "a", "--to", "toy", *cast, **TOY)
    run("convert", DEMO, tmp_path / "b", "--to", "safetensors", *cast)
    assert len(digests(tmp_path / "b")) == 8
    assert digests(tmp_path / "a", **TOY) == digests(tmp_path / "b")


def test_force_replaces_one(toy):
    convert = ("convert", DEMO, toy, "--to", "toy", *WEIGHTS)
    assert "pass --force" in refusal(*convert, **TOY)
    run(*convert, "--force", **TOY)
    assert digests(toy, **TOY) == digests(DEMO, *WEIGHTS)


def test_its_traits_decide_the_help_and_the_refusals(tmp_path):
    text = " ".join(run("convert", "--help", **TOY).stdout.split())
    assert "--to dcp|safetensors|hf|torch|toy" in text
    assert "toy is one file of tensors." in text
    convert = ("convert", DEMO, tmp_path / "out", "--to", "toy", *WEIGHTS)
    assert "toy holds whole tensors" in refusal(*convert, "--world-size", 2, **TOY)
    assert "only DCP can be compressed" in refusal(*convert, "--compress", "zstd", **TOY)
