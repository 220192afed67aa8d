"""The safetensors library judges the single files that shardkit writes."""

import json

import torch
from checkpoints import assert_holds, describe
from harness import expected, fixture, key_actions, refusal, report, run
from safetensors.torch import load_file


def test_every_dtype_of_safetensors_is_written(tmp_path):
    case = "good/safetensors_dtypes"
    run("convert", fixture(case), tmp_path / "out", "--to", "safetensors")
    assert_holds(load_file(tmp_path / "out"), expected(case)["tensors"])


def test_the_fnuz_floats_are_written_and_read_under_safetensors_names(tmp_path):
    dtypes = {"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz}
    tensors = {name: torch.rand(3, 2).to(dtype) for name, dtype in dtypes.items()}
    torch.save(tensors, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "safetensors")
    # The library knows these only from version 0.8 on, so the header is read here.
    written = (tmp_path / "out").read_bytes()
    header = json.loads(written[8 : 8 + int.from_bytes(written[:8], "little")])
    assert [header[name]["dtype"] for name in dtypes] == list(dtypes)
    run("convert", tmp_path / "out", tmp_path / "back.pt", "--to", "torch")
    assert_holds(torch.load(tmp_path / "back.pt"), {k: describe(t) for k, t in tensors.items()})


def test_a_dtype_that_safetensors_lacks_is_refused(tmp_path):
    reason = refusal("convert", fixture("good/conj_neg"), tmp_path / "out", "--to", "safetensors")
    assert "no dtype complex128" in reason
    assert not list(tmp_path.iterdir())


def test_objects_are_left_out_and_named(tmp_path):
    done = report("convert", fixture("good/zstd"), tmp_path / "out", "--to", "safetensors")
    assert key_actions(done).keys() == {"config.layers", "config.name", "step"}
    assert load_file(tmp_path / "out").keys() == expected("good/zstd")["tensors"].keys()
