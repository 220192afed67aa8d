"""What users stored with release 0.1.0 opens in today's program, and means the same."""

import pytest
from harness import FIXTURES, digests, report, run, snapshot

RELEASED = FIXTURES / "released/0.1.0"
SOURCE = RELEASED / "source.pt"
LAYOUT = RELEASED / "layout.json"
PLAN = RELEASED / "plan.json"
FLAT_PARAMS = RELEASED / "flat_params.json"

TENSORS = {
    "model.head._flat_param": ("float32", [10]),
    "model.table": ("int64", [2, 3]),
    "model.weight": ("bfloat16", [4, 2]),
}
# PyTorch gives these for the tensors that the generator makes.
DIGESTS = {
    "model.head._flat_param": "143de3a0e04132658d3c3d7087e2b201facebd593af25fd77b2f3508baa8a6b9",
    "model.table": "f190072c5052f4f440d4a607c25f5bced487c420806c9aab4ca5b0653e72da61",
    "model.weight": "d7d18342c34c1297a6c8dcf342bc3aebceacf9ca25363c985afc2b621b1d706f",
}
# Each chunk is its owner's rank, its offsets and its sizes.
CHUNKS = {
    "model.head._flat_param": [(1, [0], [5]), (3, [5], [5])],
    "model.table": [(0, [0, 1], [2, 2]), (3, [0, 0], [2, 1])],
    "model.weight": [
        (0, [0, 0], [1, 2]),
        (1, [2, 0], [1, 2]),
        (2, [1, 0], [1, 2]),
        (3, [3, 0], [1, 2]),
    ],
    "step": [(2, [], [])],
}


def assert_has_the_released_layout(path):
    shown = report("inspect", path, "--chunks")
    assert shown["world_size"] == 4
    tensors = {tensor["key"]: (tensor["dtype"], tensor["shape"]) for tensor in shown["tensors"]}
    assert tensors == TENSORS
    chunks = {}
    for entry in shown["tensors"] + shown["objects"]:
        chunks[entry["key"]] = [
            (chunk["rank"], chunk["offsets"], chunk["sizes"]) for chunk in entry["chunk_list"]
        ]
    assert chunks == CHUNKS


@pytest.mark.parametrize("name", ["dcp", "dcp-zstd"])
def test_a_released_checkpoint_has_its_boxes_owners_and_values(name):
    checkpoint = RELEASED / name
    assert report("validate", checkpoint, "--deep")["findings"] == []
    assert_has_the_released_layout(checkpoint)
    assert digests(checkpoint) == DIGESTS
    assert run("get", checkpoint, "step").stdout == "7\n"


def test_the_released_plan_file_has_its_boxes_and_owners():
    assert report("validate", PLAN)["findings"] == []
    assert_has_the_released_layout(PLAN)


@pytest.mark.parametrize("flags", [("--layout", LAYOUT), ("--plan", PLAN)], ids=["layout", "plan"])
def test_a_released_layout_or_plan_file_gives_the_same_boxes_and_owners(tmp_path, flags):
    run("reshard", SOURCE, tmp_path / "out", *flags)
    assert_has_the_released_layout(tmp_path / "out")
    assert digests(tmp_path / "out") == DIGESTS


def test_the_released_flat_parameter_file_names_the_same_elements():
    def parameter(name):
        return report("get", RELEASED / "dcp", name, "--flat-params", FLAT_PARAMS)["value"]

    # The flat parameter counts from 0 to 9, and its element 3 is padding.
    assert parameter("model.head.bias") == [0, 1, 2]
    assert parameter("model.head.kernel") == [[4, 5], [6, 7], [8, 9]]
    assert parameter("model.head.tied") == [[4, 5], [6, 7], [8, 9]]


def test_the_released_flat_parameter_file_gives_each_rank_the_same_part():
    [unit] = report("plan", "--flat-params", FLAT_PARAMS, "--world-size", 3)["flat_params"]
    assert (unit["name"], unit["padded_numel"]) == ("head._flat_param", 12)
    parts = []
    for shard in unit["ranks"]:
        for part in shard["params"]:
            parts.append((shard["rank"], part["name"], part["begin"], part["end"]))
    assert parts == [(0, "head.bias", 0, 3), (1, "head.kernel", 0, 4), (2, "head.kernel", 4, 6)]


def test_the_same_plan_file_is_still_written(tmp_path):
    run("plan", SOURCE, "--layout", LAYOUT, "-o", tmp_path / "plan.json")
    assert (tmp_path / "plan.json").read_bytes() == PLAN.read_bytes()


# Compressed bytes depend on the version of zstd, so only the plain form is held to its bytes.
@pytest.mark.parametrize("source", ["source.pt", "dcp", "dcp-zstd"])
def test_the_same_uncompressed_dcp_bytes_are_still_written(tmp_path, source):
    run("convert", RELEASED / source, tmp_path / "out", "--to", "dcp", "--layout", LAYOUT)
    assert snapshot(tmp_path / "out") == snapshot(RELEASED / "dcp")
