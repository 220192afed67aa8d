"""PyTorch judges the torch.save files that shardkit reads and writes."""

import argparse
import collections
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import assert_holds
from harness import (
    FIXTURES,
    cases,
    codes,
    expected,
    fixture,
    refusal,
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
    loss = {"good/odd_keys": "text-keys", "good/verl_small": "lost-state"}.get(case)
    flags = ["--allow", loss] if loss else []
    run("convert", fixture(case), tmp_path / "out.pt", "--to", "torch", *flags)
    nested = torch.load(tmp_path / "out.pt", weights_only=False, mmap=True)
    flat = dict(every_level(nested))
    assert_holds(flat, expected(case)["tensors"])
    for key, facts in expected(case)["objects"].items():
        assert repr(flat[key]).startswith(facts["repr"].removesuffix("..."))


STANDARD_MAPPINGS = {
    "milestones": collections.Counter([3, 5]),
    "batch": collections.UserDict(ids=torch.arange(3)),
    "unused": [collections.defaultdict(list), collections.Counter(), collections.UserDict()],
}


def test_every_standard_mapping_is_flattened_as_dcp_does(tmp_path):
    torch.save(STANDARD_MAPPINGS, tmp_path / "a.pt")
    dcp.save(STANDARD_MAPPINGS, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert "equal: 3 keys" in run("diff", tmp_path / "a.pt", tmp_path / "dcp", "--values").stdout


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


def test_dict_keys_of_any_type_keep_their_type(tmp_path):
    keys = [(1, "a"), 0.5, True, None, b"\xff", 2**70, frozenset([3]), torch.float16]
    state = {"by": {key: {"n": i} for i, key in enumerate(keys)}, (): {}}
    torch.save(state, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch", "--rename", "n$=m")
    found = torch.load(tmp_path / "out.pt", weights_only=False)
    assert found == {"by": {key: {"m": i} for i, key in enumerate(keys)}, (): {}}
    assert [type(key) for key in found["by"]] == [type(key) for key in keys]


def test_dict_keys_of_any_type_are_spelled_as_dcp_does(tmp_path):
    state = {"by": {key: torch.ones(1) for key in [(1, "a"), 0.5, 2.0, True, None, b"x"]}}
    torch.save(state, tmp_path / "in.pt")
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert "equal: 6 keys" in run("diff", tmp_path / "in.pt", tmp_path / "dcp", "--values").stdout


def test_a_dict_whose_keys_cannot_be_names_stays_one_object(tmp_path):
    state = {"alike": {1: "a", "1": "b"}, "state": {torch.ones(2): 1, torch.zeros(2): 2}}
    torch.save(state, tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch")
    found = torch.load(tmp_path / "out.pt")
    assert found["alike"] == state["alike"]
    assert [(key.sum(), value) for key, value in found["state"].items()] == [(2, 1), (0, 2)]


def test_a_large_sampler_state_is_within_the_limits(tmp_path):
    loader = [{"sampler": {"seen": dict.fromkeys(range(30_000), True)}}]
    state = {"loops": {"fit_loop": {"state_dict": {"combined_loader": loader}}}}
    torch.save(state, tmp_path / "in.pt")
    assert report("validate", tmp_path / "in.pt")["findings"] == []


def test_dicts_that_multiply_by_sharing_are_past_the_limits(tmp_path):
    state = {"leaf": 1}
    for _ in range(40):
        state = {"a": state, "b": state}
    torch.save(state, tmp_path / "in.pt")
    assert codes(report("validate", tmp_path / "in.pt", status=2)["findings"]) == {"limit"}


TOP_LEVEL_VALUES = {
    "none": None,
    "list": [torch.ones(2), {}, 3],
    "empty list": [],
    "tuple": (torch.ones(2), {"step": 1}),
    "tensor": torch.get_rng_state(),
    "storage": torch.ones(2).untyped_storage(),
    "object": argparse.Namespace(device=torch.device("cpu"), dtype=torch.bfloat16),
    "class": torch.nn.Linear,
    "optimizer": torch.optim.Adam([torch.ones(2)]),
    "keys alike": {1: 2, "1": 3},
}


@pytest.mark.parametrize("kind", TOP_LEVEL_VALUES)
@pytest.mark.parametrize("is_zip", [True, False])
def test_any_value_may_be_at_the_top(tmp_path, kind, is_zip):
    torch.save(TOP_LEVEL_VALUES[kind], tmp_path / "in.pt", _use_new_zipfile_serialization=is_zip)
    assert codes(report("validate", tmp_path / "in.pt", "--deep")["findings"]) <= {"no-checksum"}
    assert "value" in run("inspect", tmp_path / "in.pt").stdout


@pytest.mark.parametrize("kind", [kind for kind in TOP_LEVEL_VALUES if kind != "empty list"])
def test_the_top_level_value_is_written_back_as_it_was(tmp_path, kind):
    torch.save(TOP_LEVEL_VALUES[kind], tmp_path / "in.pt")
    run("convert", tmp_path / "in.pt", tmp_path / "out.pt", "--to", "torch")
    found = torch.load(tmp_path / "out.pt", weights_only=False)
    assert repr(found) == repr(torch.load(tmp_path / "in.pt", weights_only=False))


def test_meta_tensors_are_named_wherever_they_lie(tmp_path):
    layer = torch.nn.Linear(2, 2, device="meta")
    state = {"real": torch.ones(2), "weight": layer.weight, "layer": layer, "step": 1}
    torch.save(state, tmp_path / "in.pt")
    [finding] = report("validate", tmp_path / "in.pt")["findings"]
    assert finding["code"] == "no-data"
    assert set(finding["message"].split(": ")[1].split(", ")) == {"weight", "layer"}
    assert report("validate", tmp_path / "in.pt", "--include", "real")["findings"] == []


@pytest.mark.parametrize("case", ["good/verl_small", "ecosystem/verl-fsdp1-shardedtensor-w4"])
def test_one_ranks_file_alone_has_gaps(tmp_path, case):
    shutil.copy(next((FIXTURES / case).rglob("model_*_rank_0.pt")), tmp_path / "alone.pt")
    findings = report("validate", tmp_path / "alone.pt", status=1)["findings"]
    assert codes(findings) == {"gap"}
    assert "the other ranks' files are needed" in findings[0]["message"]
    assert "error[gap]" in refusal(
        "convert", tmp_path / "alone.pt", tmp_path / "out.pt", "--to", "torch", status=1
    )
