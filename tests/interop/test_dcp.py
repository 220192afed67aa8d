"""PyTorch judges the DCP checkpoints that shardkit reads and writes."""

import hashlib
import pickle
import shutil

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import assert_holds, describe, read_index
from harness import (
    codes,
    digests,
    expected,
    fixture,
    key_actions,
    refusal,
    report,
    run,
    sound_cases,
)
from torch.distributed.checkpoint._extension import ZStandard

LOADABLE = [case for case in sound_cases() if "quantized" not in case]


@pytest.mark.parametrize("case", LOADABLE)
def test_dcp_output_loads_with_every_value(tmp_path, case):
    wanted, out = expected(case), tmp_path / "out"
    run("convert", fixture(case), out, "--to", "dcp", "--world-size", 3, "--shard-dim", 1)
    assert_holds(checkpoints.load(out), wanted["tensors"])
    stored = {index.fqn: data for index, data in checkpoints.records(out).items()}
    for key, facts in wanted["objects"].items():
        assert facts.get("sha256") in (None, hashlib.sha256(stored[key]).hexdigest())


def test_a_large_index_is_read_as_python_reads_it_in_every_protocol(tmp_path):
    """Some MiB, so that the memo is scanned in parts and objects lie across pickle frames."""
    tensors = {f"w{n}": torch.empty(3, 70_000, device="meta") for n in range(200)}
    plans, index = checkpoints.plan(tensors, 200, 1)
    # Each rank's items pass through a pickle of their own in a real job, and so share no strings.
    items = [pickle.loads(pickle.dumps([item.index for item in plan.items])) for plan in plans]
    index.storage_data = {
        item: dcp.filesystem._StorageInfo(f"__{rank}_0.distcp", n * 2**25, 5000 + rank)
        for rank, of_rank in enumerate(items)
        for n, item in enumerate(of_rank)
    }
    wanted = {
        (item.fqn, *item.offset): (where.relative_path, where.offset, where.length)
        for item, where in index.storage_data.items()
    }
    for protocol, threads in [(2, 2), (4, 1), (5, 3)]:
        (tmp_path / ".metadata").write_bytes(pickle.dumps(index, protocol))
        assert (tmp_path / ".metadata").stat().st_size > 2**22
        shown = report("inspect", tmp_path, "--chunks", "--threads", threads, status=1)
        assert codes(shown["errors"]) == {"missing-file"}
        found = {
            (tensor["key"], *chunk["offsets"]): (chunk["file"], *chunk["bytes"].values())
            for tensor in shown["tensors"]
            for chunk in tensor["chunk_list"]
        }
        assert found == wanted


def test_large_zstd_records_go_both_ways(tmp_path):
    tensors = {"w": torch.rand(1500, 700), "transposed": torch.rand(600, 900).t()}
    source = checkpoints.save(tensors, tmp_path / "in", 1, _extensions=[ZStandard()])
    flags = "--world-size", 2, "--compress", "zstd", "--memory", "8MiB"
    run("reshard", source, tmp_path / "out", *flags)
    torch.testing.assert_close(checkpoints.load(tmp_path / "out"), tensors, rtol=0, atol=0)


@pytest.fixture
def flipped_bit(tmp_path):
    """Noise does not compress, so zstd stores it raw and passes the flipped bit on."""
    noise = {"w": torch.randint(256, (2_000_000,), dtype=torch.uint8)}
    source = checkpoints.save(noise, tmp_path / "in", 1, _extensions=[ZStandard()])
    data = bytearray((source / "__0_0.distcp").read_bytes())
    data[1_000_000] ^= 1
    (source / "__0_0.distcp").write_bytes(data)
    return source


def test_only_deep_validation_finds_a_flipped_bit_in_a_large_zstd_record(flipped_bit):
    assert codes(report("validate", flipped_bit, "--quick")["findings"]) <= {"not-portable"}
    assert "checksum" in codes(report("validate", flipped_bit, "--deep", status=1)["findings"])


def test_a_flipped_bit_in_a_large_zstd_record_is_not_copied(tmp_path, flipped_bit):
    reason = refusal("reshard", flipped_bit, tmp_path / "out", "--world-size", 2, status=1)
    assert "error[checksum] w" in reason
    assert not (tmp_path / "out").exists()


class Tagged(torch.Tensor):
    pass


def test_quantized_tensors_and_unknown_subclasses_keep_their_records(tmp_path):
    dcp.save({"odd": torch.rand(6, 2).as_subclass(Tagged)}, checkpoint_id=tmp_path / "in")
    for n, source in enumerate((tmp_path / "in", fixture("good/dtypes_quantized"))):
        assert "uncut" in run("reshard", source, tmp_path / str(n), "--world-size", 3).stderr
        assert checkpoints.records(tmp_path / str(n)) == checkpoints.records(source)


def test_unknown_attributes_side_files_and_nesting_survive_a_rename(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    state = {"model": {"_orig_mod.w": torch.rand(4, 2)}, "log": [{"_orig_mod.x": 1}]}
    dcp.save(state, checkpoint_id=source)
    index = read_index(source)
    index.mcore_data = {"model._orig_mod.w": 7}
    index.custom = [dcp.metadata.ChunkStorageMetadata(torch.Size([1]), torch.Size([2])), {b"\xff"}]
    index.all_local_plans = []
    (source / ".metadata").write_bytes(pickle.dumps(index))
    for name in ("notes.txt", "integrity.json"):
        (source / name).write_text(name)

    done = report("reshard", source, out, "--world-size", 2, "--rename", r"_orig_mod\.=")

    written = read_index(out)
    assert written.planner_data == {"model.w": ("model", "w"), "log.0.x": ("log", 0, "x")}
    assert written.mcore_data == {"model.w": 7}
    assert written.custom == index.custom
    assert written.version == "1.0.0"
    assert not hasattr(written, "all_local_plans")
    assert "cached save plans" in key_actions(done)["all_local_plans"]
    assert done["warnings"] == []
    [manifest] = [line for line in done["actions"] if line["file"] == "integrity.json"]
    assert manifest["action"] == "leave_out"
    assert [file.name for file in out.glob("[a-z]*")] == ["notes.txt"]


@pytest.mark.slow
def test_a_record_over_4_gib_is_read_and_written(tmp_path):
    tensors = {"huge": torch.arange(2**29 + 1000).view(2, -1), "after": torch.rand(3)}
    wanted = {key: describe(tensor) for key, tensor in tensors.items()}
    source = checkpoints.save(tensors, tmp_path / "in", 1)
    del tensors
    run("reshard", source, tmp_path / "out", "--world-size", 1)
    shutil.rmtree(source)
    assert_holds(checkpoints.load(tmp_path / "out"), wanted)
    run("convert", tmp_path / "out", tmp_path / "out.pt", "--to", "torch")
    shutil.rmtree(tmp_path / "out")
    assert_holds(torch.load(tmp_path / "out.pt", mmap=True), wanted)
    assert digests(tmp_path / "out.pt") == {key: facts["sha256"] for key, facts in wanted.items()}
    (tmp_path / "out.pt").unlink()
