"""`shardkit diff`."""

import pickle

import checkpoints
import pytest
import torch
from harness import DEMO, refusal, report, run, single_spaced

ONE_EQUAL_KEY = "equal: 1 key, by value\n"


def test_a_plan_for_fewer_ranks_changes_every_rank(demo_plan):
    found = report("diff", DEMO, demo_plan, status=1)
    assert found["changed_ranks"] == [0, 1, 2, 3]
    assert {difference["kind"] for difference in found["differences"]} == {"layout"}


def test_a_glob_that_leaves_no_key_does_not_pass_as_equal():
    assert "leave no key" in refusal("diff", DEMO, DEMO, "--exclude", "*")


def test_small_values_are_shown_before_and_after(tmp_path):
    groups = {"w.lr": 0.1, "b.lr": 0.1, "w.decay": 0.5, "b.decay": 0.0}
    for name, step in (("a.pt", 1), ("b.pt", 2)):
        state = {"step": torch.tensor(step), "param_groups": groups, "tag": f"t{step}"}
        torch.save(state, tmp_path / name)
    shown = run("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--values", status=1).stdout
    assert "step values 1 -> 2 tag values 't1' -> 't2'" in single_spaced(shown)


def test_large_integers_are_compared_exactly(tmp_path):
    a = checkpoints.save({"i": torch.tensor([2**62])}, tmp_path / "a", 1)
    b = checkpoints.save({"i": torch.tensor([2**62 + 400])}, tmp_path / "b", 1)
    assert (
        "largest error 400 at [0]" in run("diff", a, b, "--values", "--atol", 399, status=1).stdout
    )
    assert run("diff", a, b, "--values", "--atol", 400).stdout == ONE_EQUAL_KEY


@pytest.fixture
def two_steps(tmp_path):
    """The later one lost a key, kept the rows of its rank 2, and has one element far off."""
    old = torch.arange(1.0, 25).view(8, 3)
    new = old + 0.5
    new[4:6] = old[4:6]
    new[7, 1] = 30
    earlier = checkpoints.save({"w": old, "gone": old}, tmp_path / "earlier", 2, dim=1)
    later = checkpoints.save({"w": new}, tmp_path / "later", 4)
    return earlier, later


def test_errors_are_measured_and_a_stale_file_is_pointed_out(two_steps):
    found = report("diff", *two_steps, "--values", status=1)
    gone, changed = found["differences"]
    assert gone["kind"] == "removed"
    assert changed["differing"] == 18
    assert changed["max_absolute"] == {"error": 7, "at": [7, 1]}
    assert changed["max_relative"] == {"error": pytest.approx(1 / 3), "at": [0, 0]}
    assert found["stale_files"] == ["__2_0.distcp"]


def test_an_error_as_large_as_the_tolerance_is_allowed(two_steps):
    compare = "diff", *two_steps, "--values", "--include", "w"
    assert run(*compare, "--atol", 7).stdout == ONE_EQUAL_KEY
    shown = run(*compare, "--atol", 6.9, status=1).stdout
    assert "1 of 24 differ;" in shown and "largest error 7 at [7, 1]" in shown


def test_another_dtype_is_a_difference_unless_a_tolerance_is_given(tmp_path):
    values = torch.arange(1.5, 25).view(8, 3)
    single = checkpoints.save({"w": values}, tmp_path / "single", 4)
    half = checkpoints.save({"w": values.half()}, tmp_path / "half", 1)
    [difference] = report("diff", single, half, "--values", status=1)["differences"]
    assert difference["kind"] == "dtype"
    assert run("diff", single, half, "--values", "--rtol", 0).stdout == ONE_EQUAL_KEY


def test_objects_are_compared_by_value(tmp_path):
    def save(name, config):
        # The tuple keeps the dict in one object; a bare dict would be flattened into keys.
        torch.save({"config": (config,)}, tmp_path / name, pickle_protocol=pickle.DEFAULT_PROTOCOL)
        return tmp_path / name

    original = save("original.pt", {1: 2, 3: 4})
    reordered = save("reordered.pt", {3: 4, 1: 2})
    changed = save("changed.pt", {3: 5, 1: 2})
    assert run("diff", original, reordered, "--values").stdout == ONE_EQUAL_KEY
    shown = run("diff", original, changed, "--values", status=1).stdout
    assert "config values ({1: 2, 3: 4},) -> ({3: 5, 1: 2},)" in single_spaced(shown)
