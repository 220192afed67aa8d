"""`shardkit convert`. The tests in tests/interop judge the formats that it writes."""

from harness import DEMO, digests, refusal, run


def test_a_rename_that_touches_no_parameter_name_gets_no_warning(tmp_path):
    done = run("convert", DEMO, tmp_path / "out", "--to", "dcp", "--rename", "^optim=optimizer")
    assert done.stderr == ""
    assert {key.split(".")[0] for key in digests(tmp_path / "out")} == {"model", "optimizer"}


def test_a_rename_that_gives_two_keys_one_name_is_refused(tmp_path):
    reason = refusal("convert", DEMO, tmp_path / "out", "--to", "dcp", "--rename", r"w\d=w")
    assert "--rename gives both" in reason
    assert "the name 'model.layers.0.feed_forward.w.weight'" in reason
    assert not list(tmp_path.iterdir())


def test_a_glob_that_leaves_no_key_is_refused(tmp_path):
    reason = refusal("convert", DEMO, tmp_path / "out", "--to", "dcp", "--include", "nothing")
    assert "--include 'nothing' matches no key" in reason
    assert "there is nothing to write" in reason
    assert not list(tmp_path.iterdir())


def test_safetensors_without_a_tensor_is_refused(tmp_path):
    reason = refusal("convert", DEMO, tmp_path / "out", "--to", "safetensors", "--include", "step")
    assert "safetensors holds only tensors, and no key is one" in reason
    assert not list(tmp_path.iterdir())
