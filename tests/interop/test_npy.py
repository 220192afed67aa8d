"""NumPy judges the files that `get -o` writes."""

import checkpoints
import numpy
import pytest
import torch
from harness import NUMERIC_CASES, expected, fixture, run


@pytest.mark.parametrize("case", NUMERIC_CASES)
def test_npy_files_hold_what_pytorch_loads(tmp_path, case):
    source = fixture(case)
    tensors = checkpoints.load(source)
    assert tensors.keys() == expected(case)["tensors"].keys()
    for key, tensor in tensors.items():
        run("get", source, key, "--slice", "-2:", "-o", tmp_path / "out.npy")
        numpy_lacks_the_dtype = tensor.dtype == torch.bfloat16 or "float8" in key
        wanted = tensor.float() if numpy_lacks_the_dtype else tensor
        found = numpy.load(tmp_path / "out.npy")
        numpy.testing.assert_array_equal(found, wanted[-2:].numpy(), strict=True)
