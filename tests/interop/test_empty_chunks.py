"""An index may list an empty chunk that has no record. Every command passes over it."""

import pickle

import checkpoints
import pytest
import torch
from harness import digests, report, run
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

TENSORS = {"w": torch.arange(8.0).reshape(4, 2)}


@pytest.fixture
def plain(tmp_path):
    return checkpoints.save(TENSORS, tmp_path / "plain", 2)


@pytest.fixture(
    params=[(0, 0), (2, 2), (1, 0), (1, 2)],
    ids=["first-at-a-real-one", "last-at-a-real-one", "first-inside", "last-inside"],
)
def source(request, tmp_path):
    row, position = request.param
    path = checkpoints.save(TENSORS, tmp_path / "in", 2)
    index = checkpoints.read_index(path)
    empty = ChunkStorageMetadata(torch.Size([row, 0]), torch.Size([0, 2]))
    index.state_dict_metadata["w"].chunks.insert(position, empty)
    (path / ".metadata").write_bytes(pickle.dumps(index))
    return path


def test_readers_give_the_real_chunks_values(source, plain):
    assert digests(source, "--stats", "--map", "--files", "-v") == digests(plain)
    assert report("get", source, "w")["value"] == TENSORS["w"].tolist()
    assert report("get", source, "w", "--slice", "0:3,1:")["value"] == [[1], [3], [5]]
    assert report("validate", source, "--finite", "--against", plain)["ok"]
    for pair in ((source, plain), (plain, source)):
        run("diff", *pair)
        run("diff", *pair, "--values")
    reads = report("plan", source, "--world-size", 1, "--rank", 0)["reads"]
    assert sum(read["box"]["sizes"][0] for read in reads) == 4


@pytest.mark.parametrize(
    "words",
    [
        ("reshard", "--world-size", 3),
        ("reshard", "--world-size", 2, "--shard-dim", 1),
        ("convert", "--to", "dcp"),
        ("convert", "--to", "torch"),
        ("convert", "--to", "safetensors"),
    ],
)
def test_writers_copy_the_real_chunks(tmp_path, source, plain, words):
    command, *flags = words
    target = tmp_path / ("out.safetensors" if "safetensors" in flags else "out")
    run(command, source, target, *flags)
    assert digests(target) == digests(plain)
