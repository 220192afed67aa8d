"""The safetensors library judges the single files that shardkit writes."""

from checkpoints import assert_holds
from harness import expected, fixture, refusal, run
from safetensors.torch import load_file


def test_every_dtype_of_safetensors_is_written(tmp_path):
    case = "good/safetensors_dtypes"
    run("convert", fixture(case), tmp_path / "out", "--to", "safetensors")
    assert_holds(load_file(tmp_path / "out"), expected(case)["tensors"])


def test_a_dtype_that_safetensors_lacks_is_refused(tmp_path):
    reason = refusal("convert", fixture("good/conj_neg"), tmp_path / "out", "--to", "safetensors")
    assert "no dtype complex128" in reason
    assert not list(tmp_path.iterdir())


def test_objects_are_left_out_and_named(tmp_path):
    done = run("convert", fixture("good/zstd"), tmp_path / "out", "--to", "safetensors")
    assert "3 values are left out: config.layers, config.name, step" in done.stderr
    assert load_file(tmp_path / "out").keys() == expected("good/zstd")["tensors"].keys()
