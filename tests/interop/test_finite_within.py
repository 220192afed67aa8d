"""`validate --finite` on the tensors inside objects, sparse tensors and subclasses."""

import argparse

import pytest
import torch
from harness import report, run
from subclasses import Tagged, Wrapper, eight_bit


def matrix(number):
    return torch.tensor([[1.0, 0.0], [0.0, number]])


def module(number):
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 2))
    model[1].weight.data = matrix(number)
    return model


def cycle(number):
    holder = argparse.Namespace(weight=matrix(number))
    holder.itself = holder
    return holder


HOLDERS = {
    "module": module,
    "tuple": lambda number: (3, (matrix(1.0), matrix(number).bfloat16())),
    "cycle": cycle,
    "float8": lambda number: (matrix(number).to(torch.float8_e5m2),),
    "coo": lambda number: matrix(number).to_sparse(),
    "csr": lambda number: matrix(number).to_sparse_csr(),
    "eight_bit": eight_bit,
    "tagged": lambda number: matrix(number).as_subclass(Tagged),
}


def findings_of(path, status):
    found = report("validate", path, "--finite", "--ignore", "not-portable", status=status)
    return found["findings"]


def saved(state, folder, form):
    torch.save(state, folder / "a.pt")
    if form == "torch":
        return folder / "a.pt"
    flags = ["--compress", "zstd"] if form == "zstd" else []
    run("convert", folder / "a.pt", folder / "dcp", "--to", "dcp", *flags)
    return folder / "dcp"


@pytest.mark.parametrize("form", ["torch", "dcp", "zstd"])
def test_just_the_holders_of_a_nan_or_an_infinity_are_reported(tmp_path, form):
    state = {
        f"{name}_{number}": make(float(number))
        for name, make in HOLDERS.items()
        for number in ("2", "nan", "inf")
    }
    findings = findings_of(saved(state, tmp_path, form), status=1)
    assert sorted((finding["code"], finding["key"]) for finding in findings) == sorted(
        ("non-finite", key) for key in state if not key.endswith("_2")
    )


def test_a_modules_tensor_is_named_as_in_its_state_dict(tmp_path):
    [finding] = findings_of(saved({"model": module(torch.nan)}, tmp_path, "torch"), status=1)
    assert "1.weight" in finding["message"]
    assert finding["message"].endswith("inside it holds 1 NaN and 0 Inf, the first at [1, 1]")


def test_a_nan_that_no_view_shows_is_no_damage(tmp_path):
    state = {"pair": (matrix(torch.nan)[0],), "rng": (torch.get_rng_state(),), "best": torch.inf}
    assert findings_of(saved(state, tmp_path, "torch"), status=0) == []


def test_floats_that_a_subclass_keeps_as_bits_are_named_as_not_looked_at(tmp_path):
    state = {"packed": Wrapper((4,), bits=torch.ones(2, dtype=torch.uint8))}
    [finding] = findings_of(saved(state, tmp_path, "torch"), status=0)
    assert (finding["code"], finding["key"]) == ("unreadable", "packed")
