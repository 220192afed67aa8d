"""PyTorch judges the torch.save files that shardkit reads and writes."""

import collections

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import assert_holds
from harness import (
    cases,
    expected,
    fixture,
    report,
    run,
)


def every_level(value, prefix=""):
    """Each value inside, under its dotted path; an object may be a dict or a list itself."""
    if isinstance(value, dict):
        inside = value.items()
    elif isinstance(value, list):
        inside = enumerate(value)
    else:
        return
    for name, inner in inside:
        yield f"{prefix}{name}", inner
        yield from every_level(inner, f"{prefix}{name}.")


@pytest.mark.parametrize("case", cases("good"))
def test_torch_output_loads_with_every_value(tmp_path, case):
    run("convert", fixture(case), tmp_path / "out.pt", "--to", "torch")
    nested = torch.load(tmp_path / "out.pt", weights_only=False, mmap=True)
    flat = dict(every_level(nested))
    assert_holds(flat, expected(case)["tensors"])
    for key, facts in expected(case)["objects"].items():
        assert repr(flat[key]).startswith(facts["repr"].removesuffix("..."))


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
    done = run("reshard", tmp_path / "in.pt", tmp_path / "out", "--world-size", 3)
    assert "warning[unwrapped]" in done.stderr
    assert torch.equal(checkpoints.load(tmp_path / "out")["w"], inner)


STANDARD_MAPPINGS = {
    "milestones": collections.Counter([3, 5]),
    "batch": collections.UserDict(ids=torch.arange(3)),
    "unused": [collections.defaultdict(list), collections.Counter(), collections.UserDict()],
}


def test_every_standard_mapping_is_flattened_as_dcp_does(tmp_path):
    torch.save(STANDARD_MAPPINGS, tmp_path / "a.pt")
    dcp.save(STANDARD_MAPPINGS, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert "equal: 3 keys" in run("diff", tmp_path / "a.pt", tmp_path / "dcp", "--values").stdout


def test_integer_keys_that_dcp_turned_into_text_are_named(tmp_path):
    dcp.save(STANDARD_MAPPINGS, checkpoint_id=tmp_path / "dcp", no_dist=True)
    [warning] = report("convert", tmp_path / "dcp", tmp_path / "out.pt", "--to", "torch")[
        "warnings"
    ]
    assert warning["code"] == "text-keys"
    assert warning["message"].endswith(": milestones.{3,5}")


def test_empty_dicts_survive_from_torch_to_torch(tmp_path):
    optimizer = torch.optim.SGD([torch.ones(2)], lr=0.1)
    state = {"optim": optimizer.state_dict(), "more": {7: [{}, {"a": {}}]}}
    torch.save(state, tmp_path / "a.pt")
    run("convert", tmp_path / "a.pt", tmp_path / "b.pt", "--to", "torch")
    assert torch.load(tmp_path / "b.pt") == state
    optimizer.load_state_dict(torch.load(tmp_path / "b.pt")["optim"])


@pytest.mark.parametrize(
    ("rule", "renamed"),
    [
        (r"^optimizer\.=", {"state": {0: {"7": 1}}}),
        (r"^=run.", {"run": {"optimizer": {"state": {0: {"7": 1}}}}}),
        (r"\.0\.=.5.", {"optimizer": {"state": {5: {"7": 1}}}}),
        (r"\.0\.=.first.", {"optimizer": {"state": {"first": {"7": 1}}}}),
    ],
)
def test_integer_keys_stay_integers_and_text_stays_text_at_any_new_depth(tmp_path, rule, renamed):
    torch.save({"optimizer": {"state": {0: {"7": 1}}}}, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch", "--rename", rule)
    assert torch.load(tmp_path / "out.pt") == renamed


def test_an_integer_key_and_its_spelling_stay_two_keys(tmp_path):
    state = {"state": {0: {"a": 1}, "0": {"b": 2}}}
    torch.save(state, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch")
    assert torch.load(tmp_path / "out.pt") == state
