"""PyTorch, safetensors and NumPy judge what shardkit reads and writes."""

import collections
import hashlib
import io
import json
import pathlib
import pickle
import shutil
import sys
import zipfile

import checkpoints
import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import assert_holds, describe, read_index
from harness import cases, codes, digests, expected, fixture, report, run
from safetensors.torch import load_file
from torch.distributed.checkpoint._extension import ZStandard

LOADABLE = [c for c in cases("good") + cases("ecosystem") if "quantized" not in c]
# Python 3.13 wrote the fixtures' indexes, and older ones know this module by another name.
sys.modules.setdefault("pathlib._local", pathlib)


def every_level(value, prefix=""):
    """Each value inside, under its dotted path; an object may be a dict or a list itself."""
    inside = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for name, inner in inside:
        yield f"{prefix}{name}", inner
        yield from every_level(inner, f"{prefix}{name}.")


@pytest.mark.parametrize("case", LOADABLE)
def test_dcp_output_loads_with_every_value(tmp_path, case):
    wanted = expected(case)
    run(
        "convert",
        fixture(case),
        tmp_path / "out",
        "--to",
        "dcp",
        "--world-size",
        3,
        "--shard-dim",
        1,
    )
    assert_holds(checkpoints.load(tmp_path / "out"), wanted["tensors"])
    stored = {index.fqn: data for index, data in checkpoints.records(tmp_path / "out").items()}
    for key, facts in wanted["objects"].items():
        assert facts.get("sha256") in (None, hashlib.sha256(stored[key]).hexdigest())


@pytest.mark.parametrize("case", cases("good"))
def test_torch_output_loads_with_every_value(tmp_path, case):
    run("convert", fixture(case), tmp_path / "out.pt", "--to", "torch")
    nested = torch.load(tmp_path / "out.pt", weights_only=False, mmap=True)
    flat = dict(every_level(nested))
    assert_holds(flat, expected(case)["tensors"])
    for key, facts in expected(case)["objects"].items():
        assert repr(flat[key]).startswith(facts["repr"].removesuffix("..."))


def test_hugging_face_output_has_shards_an_index_and_the_config(tmp_path):
    case = "ecosystem/verl-fsdp1-shardedtensor-w4"
    flags = "--include", "model.*", "--rename", r"^model\.=", "--max-shard-size", "2KiB"
    run("convert", fixture(case), tmp_path / "hf", "--to", "hf", *flags)
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())["weight_map"]
    found = {f"model.{key}": load_file(tmp_path / "hf" / name)[key] for key, name in index.items()}
    assert_holds(
        found, {k: v for k, v in expected(case)["tensors"].items() if k.startswith("model.")}
    )
    assert len(set(index.values())) > 2
    assert (tmp_path / "hf/config.json").exists()


def test_safetensors_holds_all_its_dtypes_and_names_what_it_cannot(tmp_path):
    run("convert", fixture("good/safetensors_dtypes"), tmp_path / "a", "--to", "safetensors")
    assert_holds(load_file(tmp_path / "a"), expected("good/safetensors_dtypes")["tensors"])
    refusal = run(
        "convert", fixture("good/conj_neg"), tmp_path / "b", "--to", "safetensors", status=2
    )
    assert "no dtype complex128" in refusal.stderr
    assert (
        "step" in run("convert", fixture("good/zstd"), tmp_path / "c", "--to", "safetensors").stderr
    )


@pytest.mark.parametrize(
    "case", ["ecosystem/fsdp1-local-dcp-origparams-w4", "ecosystem/verl-fsdp1-shardedtensor-w4"]
)
def test_flat_parameters_unflatten_also_after_resharding(tmp_path, case):
    names = "--flat-params", fixture(case).parent / "flat_params.json"
    run("reshard", fixture(case), tmp_path / "w7", "--world-size", 7, *names)
    for n, source in enumerate((fixture(case), tmp_path / "w7")):
        run("convert", source, tmp_path / f"{n}.safetensors", "--to", "safetensors", *names)
        assert_holds(load_file(tmp_path / f"{n}.safetensors"), expected(case)["unflattened"])


@pytest.mark.parametrize("target", ["float64", "float32", "float16", "bfloat16"])
def test_casts_round_as_pytorch_does(tmp_path, target):
    halves = torch.arange(-(2**15), 2**15).short()
    bits = torch.randint(-(2**31), 2**31, (300_000,), generator=torch.Generator().manual_seed(0))
    singles = torch.cat([bits, bits & ~0xFFF, bits & ~0x7FFF]).int().view(torch.float32)
    tensors = {
        "half": halves.view(torch.float16),
        "brain": halves.view(torch.bfloat16),
        "single": singles,
        "optim.double": singles.double() * (1 + 2**-30),
        "count": halves,
    }
    source = checkpoints.save(tensors, tmp_path / "in", 3)
    done = report("convert", source, tmp_path / "out", "--to", "safetensors", "--dtype", target)
    for key, found in load_file(tmp_path / "out").items():
        wanted = halves if key == "count" else tensors[key].to(getattr(torch, target))
        assert torch.equal(found.isnan(), wanted.isnan())
        assert describe(found[~found.isnan()]) == describe(wanted[~wanted.isnan()])
    if target == "float16":
        assert codes(done["warnings"]) == {"overflow", "underflow", "narrowed-state"}


def test_large_zstd_records_go_both_ways(tmp_path):
    tensors = {"w": torch.rand(1500, 700), "transposed": torch.rand(600, 900).t()}
    source = checkpoints.save(tensors, tmp_path / "in", 1, _extensions=[ZStandard()])
    flags = "--world-size", 2, "--compress", "zstd", "--memory", "8MiB"
    run("reshard", source, tmp_path / "out", *flags)
    torch.testing.assert_close(checkpoints.load(tmp_path / "out"), tensors, rtol=0, atol=0)


def test_a_flipped_bit_in_a_large_zstd_record_is_found(tmp_path):
    noise = {"w": torch.randint(256, (2_000_000,), dtype=torch.uint8)}
    source = checkpoints.save(noise, tmp_path / "in", 1, _extensions=[ZStandard()])
    data = bytearray((source / "__0_0.distcp").read_bytes())
    data[1_000_000] ^= 1
    (source / "__0_0.distcp").write_bytes(data)
    run("validate", source)
    assert "checksum" in codes(report("validate", source, "--deep", status=1)["findings"])
    assert (
        "checksum" in run("reshard", source, tmp_path / "out", "--world-size", 2, status=1).stderr
    )


class Tagged(torch.Tensor):
    pass


def test_quantized_tensors_and_unknown_subclasses_keep_their_records(tmp_path):
    dcp.save({"odd": torch.rand(6, 2).as_subclass(Tagged)}, checkpoint_id=tmp_path / "in")
    for n, source in enumerate((tmp_path / "in", fixture("good/dtypes_quantized"))):
        assert "uncut" in run("reshard", source, tmp_path / str(n), "--world-size", 3).stderr
        assert checkpoints.records(tmp_path / str(n)) == checkpoints.records(source)


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *arguments):
        raise NotImplementedError


def test_a_wrapper_of_one_plain_tensor_is_unwrapped(tmp_path):
    inner = torch.rand(6, 2)
    torch.save({"w": Wrapper(inner)}, tmp_path / "in.pt")
    assert (
        "unwrapped"
        in run("reshard", tmp_path / "in.pt", tmp_path / "out", "--world-size", 3).stderr
    )
    assert torch.equal(checkpoints.load(tmp_path / "out")["w"], inner)


def test_a_plain_optimizer_in_rank_files_is_replicated_and_keeps_its_integer_keys(tmp_path):
    state = {0: {"exp_avg": torch.rand(4, 3)}, 1: {"exp_avg": torch.rand(4)}}
    (tmp_path / "in").mkdir()
    for rank in range(2):
        torch.save({"state": state}, tmp_path / f"in/optim_world_size_2_rank_{rank}.pt")
    run("convert", tmp_path / "in", tmp_path / "out.pt", "--to", "torch")
    torch.testing.assert_close(
        torch.load(tmp_path / "out.pt")["optim"]["state"], state, rtol=0, atol=0
    )


def test_every_standard_mapping_is_flattened_as_dcp_does(tmp_path):
    state = {
        "milestones": collections.Counter([3, 5]),
        "batch": collections.UserDict(ids=torch.arange(3)),
        "unused": [collections.defaultdict(list), collections.Counter(), collections.UserDict()],
    }
    torch.save(state, tmp_path / "a.pt")
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert "equal: 3 keys" in run("diff", tmp_path / "a.pt", tmp_path / "dcp", "--values").stdout
    converted = report("convert", tmp_path / "dcp", tmp_path / "b.pt", "--to", "torch")
    [warning] = converted["warnings"]
    assert warning["code"] == "text-keys"
    assert warning["message"].endswith(": milestones.{3,5}")


def test_empty_dicts_survive_from_torch_to_torch(tmp_path):
    optimizer = torch.optim.SGD([torch.ones(2)], lr=0.1)
    state = {"optim": optimizer.state_dict(), "more": {7: [{}, {"a": {}}]}}
    torch.save(state, tmp_path / "a.pt")
    run("convert", tmp_path / "a.pt", tmp_path / "b.pt", "--to", "torch")
    assert torch.load(tmp_path / "b.pt") == state
    optimizer.load_state_dict(torch.load(tmp_path / "b.pt")["optim"])


def test_unknown_attributes_side_files_and_nesting_survive_a_rename(tmp_path):
    state = {"model": {"_orig_mod.w": torch.rand(4, 2)}, "log": [{"_orig_mod.x": 1}]}
    dcp.save(state, checkpoint_id=tmp_path / "in")
    index = read_index(tmp_path / "in")
    chunk = dcp.metadata.ChunkStorageMetadata(torch.Size([1]), torch.Size([2]))
    index.mcore_data, index.custom, index.all_local_plans = (
        {"model._orig_mod.w": 7},
        [chunk, {b"\xff"}],
        [],
    )
    (tmp_path / "in/.metadata").write_bytes(pickle.dumps(index))
    for name in ("notes.txt", "integrity.json"):
        (tmp_path / "in" / name).write_text(name)
    done = report(
        "reshard", tmp_path / "in", tmp_path / "out", "--world-size", 2, "--rename", r"_orig_mod\.="
    )
    written = read_index(tmp_path / "out")
    assert written.planner_data == {"model.w": ("model", "w"), "log.0.x": ("log", 0, "x")}
    assert (written.mcore_data, written.custom, written.version) == (
        {"model.w": 7},
        index.custom,
        "1.0.0",
    )
    assert not hasattr(written, "all_local_plans")
    assert [w["code"] for w in done["warnings"]] == ["dropped", "dropped"]
    assert sorted(f.name for f in (tmp_path / "out").glob("[a-z]*")) == ["notes.txt"]


def test_copies_that_differ_between_ranks_are_refused(tmp_path):
    source = shutil.copytree(fixture("good/verl_small"), tmp_path / "in")
    for rank in range(2):
        torch.save(
            {"buffer": torch.full((3,), rank)}, source / f"model_world_size_2_rank_{rank}.pt"
        )
    assert "replica-mismatch" in codes(report("validate", source, "--deep")["findings"])
    assert (
        "model.buffer" in run("convert", source, tmp_path / "out", "--to", "dcp", status=1).stderr
    )


@pytest.mark.parametrize(
    "case", ["dtypes_classic_2_14", "dtypes_float8_2_14", "strided_2_14", "conj_neg"]
)
def test_npy_files_and_statistics_agree_with_pytorch(tmp_path, case):
    source = fixture(f"good/{case}")
    stats = {t["key"]: t["stats"] for t in report("inspect", source, "--stats")["tensors"]}
    for key, tensor in checkpoints.load(source).items():
        run("get", source, key, "--slice", "-2:", "-o", tmp_path / "out.npy")
        lacking = tensor.dtype == torch.bfloat16 or "float8" in key
        numpy.testing.assert_array_equal(
            numpy.load(tmp_path / "out.npy"),
            (tensor.float() if lacking else tensor)[-2:].numpy(),
            strict=True,
        )
        numbers = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()
        finite = numbers[numbers.isfinite()]
        wanted = {
            "min": finite.min(),
            "max": finite.max(),
            "mean": finite.mean(),
            "std": finite.std(),
        }
        wanted |= {
            "nan": numbers.isnan().sum(),
            "inf": numbers.isinf().sum(),
            "zeros": (numbers == 0).sum(),
        }
        assert stats[key] == pytest.approx({name: value.item() for name, value in wanted.items()})


def test_what_is_not_supported_is_named(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    buffer = io.BytesIO()
    torch.save({"w": torch.ones(2)}, buffer)
    with zipfile.ZipFile(buffer) as little, zipfile.ZipFile(tmp_path / "big.pt", "w") as big:
        for name in little.namelist():
            big.writestr(name, b"big" if name.endswith("byteorder") else little.read(name))
    (tmp_path / "m.gguf").write_bytes(b"GGUF\3\0\0\0")
    for folder, name in (("paddle", "0_0.distcp"), ("orbax", "_CHECKPOINT_METADATA")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_text("x")
    names = {
        "old.pt": "pre-zip",
        "big.pt": "big-endian",
        "m.gguf": "GGUF",
        "paddle": "PaddlePaddle",
        "orbax": "Orbax",
    }
    for path, name in names.items():
        assert name in run("inspect", tmp_path / path, status=2).stderr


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


@pytest.mark.slow
def test_a_pretrained_model_goes_to_dcp_and_back_with_identical_logits(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    run("reshard", original, tmp_path / "w4", "--world-size", 4)
    run("convert", tmp_path / "w4", tmp_path / "hf", "--to", "hf", "--max-shard-size", "100MB")

    def logits(folder):
        tokens = AutoTokenizer.from_pretrained(folder)("A checkpoint is worth", return_tensors="pt")
        return AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits

    assert torch.equal(logits(tmp_path / "hf"), logits(original))
