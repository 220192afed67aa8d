"""Values that are no plain tensors: how they are shown, and what it takes to load them."""

import argparse
import sys
import types

import checkpoints
import numpy as np
import pytest
import torch
from harness import report, run, single_spaced
from subclasses import Tagged, Wrapper, eight_bit
from torch.distributed.checkpoint.metadata import TensorProperties

GRID = np.arange(6).reshape(2, 3)
NUMPY_VALUES = {
    "float": np.float64(0.75),
    "half": np.float16(-1.5),
    "integer": np.int64(-7),
    "largest": np.uint64(2**64 - 1),
    "flag": np.bool_(True),
    "rows": GRID.astype("float32"),
    "columns": np.asfortranarray(GRID.astype("int16")),
    "big_endian": GRID.astype(">u4"),
    "no_dims": np.array(2.5),
    "empty": np.zeros((2, 0)),
}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_get_gives_numpy_values_as_tolist_does(tmp_path, protocol):
    torch.save(NUMPY_VALUES, tmp_path / "a.pt", pickle_protocol=protocol)
    found = {key: report("get", tmp_path / "a.pt", key)["value"] for key in NUMPY_VALUES}
    assert found == {key: value.tolist() for key, value in NUMPY_VALUES.items()}


def test_inspect_shows_numpy_values_as_numbers(tmp_path):
    state = {
        "best": np.float64(0.75),
        "mean": np.float32([0.5, 2]),
        "large": np.ones((70, 70), "i1"),
    }
    torch.save(state, tmp_path / "a.pt")
    objects = report("inspect", tmp_path / "a.pt")["objects"]
    assert {item["key"]: item["repr"] for item in objects} == {
        "best": "np.float64(0.75)",
        "mean": "array([0.5, 2.0], dtype=float32)",
        "large": "array(int8 [70, 70])",
    }


def test_inspect_shows_a_sparse_tensor_by_its_dtype_and_shape(tmp_path):
    dense = torch.eye(2, 3)
    torch.save({"coo": dense.to_sparse(), "csr": dense.to_sparse_csr()}, tmp_path / "a.pt")
    objects = report("inspect", tmp_path / "a.pt")["objects"]
    assert [item["repr"] for item in objects] == ["sparse tensor(float32 [2, 3])"] * 2


def test_a_numpy_array_of_objects_is_shown_as_any_other_object(tmp_path):
    torch.save({"names": np.array(["a", None])}, tmp_path / "a.pt")
    assert report("get", tmp_path / "a.pt", "names")["value"]["class"].endswith("_reconstruct")


def test_verbose_inspect_names_tensor_subclasses(tmp_path):
    state = {
        "plain": torch.ones(4),
        "coded": eight_bit(1.0),
        "tagged": torch.ones(4).as_subclass(Tagged),
        "wrapped": Wrapper((4,), inner=torch.ones(4)),
    }
    torch.save(state, tmp_path / "a.pt")
    tensors = report("inspect", tmp_path / "a.pt", "-v")["tensors"]
    assert {tensor["key"]: tensor.get("subclass") for tensor in tensors} == {
        "plain": None,
        "coded": "subclasses.Wrapper",
        "tagged": "subclasses.Tagged",
        "wrapped": "subclasses.Wrapper",
    }
    shown = single_spaced(run("inspect", tmp_path / "a.pt", "-v").stdout)
    assert "coded subclasses.Wrapper as float32 [4]" in shown


def portability(path):
    findings = report("validate", path)["findings"]
    return [finding["message"] for finding in findings if finding["code"] == "not-portable"]


class Names:
    """Pickles as a call of any global, whether or not this Python has it."""

    def __init__(self, monkeypatch, module, name):
        self.function = lambda: None
        self.function.__module__, self.function.__qualname__ = module, name
        holder = types.ModuleType(module)
        setattr(holder, name, self.function)
        monkeypatch.setitem(sys.modules, module, holder)

    def __reduce__(self):
        return self.function, ()


@pytest.mark.parametrize(
    ("module", "name", "need"),
    [
        ("pathlib._local", "PosixPath", "Python 3.13 or later"),
        ("numpy._core.somewhere", "scalar", "NumPy 1.26 or later"),
        ("omegaconf", "DictConfig", "the package omegaconf"),
    ],
)
def test_a_value_that_needs_more_than_pytorch_is_not_portable(
    tmp_path, monkeypatch, module, name, need
):
    state = {"w": torch.ones(2), "setting": Names(monkeypatch, module, name)}
    torch.save(state, tmp_path / "a.pt")
    run("convert", tmp_path / "a.pt", tmp_path / "dcp", "--to", "dcp")
    assert portability(tmp_path / "a.pt") == [f"its values load only with {need}"]
    assert portability(tmp_path / "dcp") == [f"these load only with {need}: setting"]


def test_values_of_the_standard_library_are_portable(tmp_path):
    state = {"w": torch.ones(2), "args": argparse.Namespace(seen={1}, dtype=torch.half, raw=b"a")}
    torch.save(state, tmp_path / "a.pt")
    assert report("validate", tmp_path / "a.pt", "--strict")["findings"] == []


def test_an_index_with_strides_needs_a_newer_pytorch_until_it_is_rewritten(tmp_path, monkeypatch):
    tensors = {"w": torch.rand(4, 2)}
    five_fields = TensorProperties.__getstate__
    with monkeypatch.context() as patch:
        patch.setattr(TensorProperties, "__getstate__", lambda p: (*five_fields(p)[:5], (2, 1)))
        source = checkpoints.save(tensors, tmp_path / "in", 2)
    [message] = portability(source)
    assert "a PyTorch newer than 2.14, such as 2.16" in message
    run("reshard", source, tmp_path / "out", "--world-size", 2)
    assert portability(tmp_path / "out") == []
    torch.testing.assert_close(checkpoints.load(tmp_path / "out"), tensors, rtol=0, atol=0)
