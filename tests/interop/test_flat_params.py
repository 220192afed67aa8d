"""FSDP1's flat parameters come apart into the tensors that the model had."""

import pytest
from checkpoints import assert_holds
from harness import expected, fixture, run
from safetensors.torch import load_file


@pytest.mark.parametrize(
    "case", ["ecosystem/fsdp1-local-dcp-origparams-w4", "ecosystem/verl-fsdp1-shardedtensor-w4"]
)
def test_flat_parameters_unflatten_also_after_resharding(tmp_path, case):
    names = "--flat-params", fixture(case).parent / "flat_params.json"
    run("reshard", fixture(case), tmp_path / "w7", "--world-size", 7, *names)
    for n, source in enumerate((fixture(case), tmp_path / "w7")):
        run("convert", source, tmp_path / f"{n}.safetensors", "--to", "safetensors", *names)
        assert_holds(load_file(tmp_path / f"{n}.safetensors"), expected(case)["unflattened"])
