"""How much each tensor changed, and which changed most."""

import math

import checkpoints
import pytest
import torch
from harness import refusal, report, run, single_spaced


def pair(folder, before, after):
    return checkpoints.save(before, folder / "a", 3), checkpoints.save(after, folder / "b", 2, 1)


def measures(before, after):
    a, b = (torch.cat([t.double().flatten() for t in side]) for side in (before, after))
    figures = (b - a).norm() / a.norm(), a @ b / a.norm() / b.norm()
    return pytest.approx([figure.item() for figure in figures], rel=1e-12)


@pytest.fixture
def run_gone_wrong(tmp_path):
    torch.manual_seed(0)
    keys = "calm", "tripled", "still", "nan", "mask", "zero", "gone"
    before = {key: torch.randn(40, 25) * 0.02 for key in keys}
    before["calm"][0, 0], before["mask"][1, 1], before["zero"][:] = 1.001e-4, -math.inf, 0
    after = {key: tensor.clone() for key, tensor in before.items() if key != "gone"}
    after["calm"] -= 1e-4
    after["tripled"] *= 3
    after["mask"] *= 1.5
    after["zero"] += 1
    after["nan"][7, 3:6] = torch.tensor([math.nan, math.inf, math.nan])
    return before, after, pair(tmp_path, before, after)


def test_new_nans_come_first_and_an_unchanged_infinity_is_no_change(run_gone_wrong):
    before, after, paths = run_gone_wrong
    found = report("diff", *paths, "--values", "--top", 9, status=1)["differences"]
    assert [one["key"] for one in found] == ["nan", "zero", "tripled", "mask", "calm", "gone"]
    nan, zero, tripled, mask, calm, _ = found
    assert nan["non_finite"] == {"a": {"nan": 0, "inf": 0}, "b": {"nan": 2, "inf": 1}}
    assert (nan["relative_l2"], zero["relative_l2"], zero["cosine"]) == ("inf", "inf", None)
    assert mask["non_finite"] == {"a": {"nan": 0, "inf": 1}, "b": {"nan": 0, "inf": 1}}
    assert mask["relative_l2"] == pytest.approx(0.5)
    assert [calm["relative_l2"], calm["cosine"]] == measures([before["calm"]], [after["calm"]])
    assert calm["max_relative"]["error"] > 100 * tripled["max_relative"]["error"]


def test_the_text_has_bars_and_says_what_it_leaves_out(run_gone_wrong):
    shown = run("diff", *run_gone_wrong[2], "--values", "--top", 4, status=1).stdout
    assert [single_spaced(line) for line in shown.splitlines()[:8]] == [
        "tensor relative L2 cosine change",
        "nan inf 1.0000 NaN 0 -> 2, Inf 0 -> 1",
        "zero inf - was all zeros",
        "tripled 2 1.0000 " + "#" * 20,
        "mask 0.5 1.0000 " + "#" * 5,
        "",
        "different: 6 differences in 7 keys",
        "not shown: 2 differences, 1 of them in keys, dtypes or shapes",
    ]
    assert "apart from 3 changes to or from NaN or Inf" in shown
    in_order = run("diff", *run_gone_wrong[2], "--values", status=1).stdout
    assert "0 NaN and 0 Inf -> 2 NaN and 1 Inf, the first change at [7, 3]" in in_order
    assert "--values" in refusal("diff", *run_gone_wrong[2], "--top", 1)


def test_the_whole_change_counts_equal_tensors_but_no_integers(tmp_path):
    before = {"a": torch.randn(9, 4), "b": torch.randn(5, 7).bfloat16(), "n": torch.arange(6)}
    after = before | {"a": before["a"] + 0.25, "n": before["n"] + 1000}
    found = report("diff", *pair(tmp_path, before, after), "--values", "--top", 1, status=1)
    floats = [[side["a"], side["b"]] for side in (before, after)]
    assert [found["relative_l2"], found["cosine"]] == measures(*floats)
    assert (found["difference_count"], len(found["differences"])) == (2, 1)


def test_no_figure_depends_on_the_threads(tmp_path):
    before = {"w": torch.randn(2500, 1700) + 3, "turned": torch.randn(900, 1100).t()}
    a, b = pair(tmp_path, before, {key: t + torch.randn(t.shape) for key, t in before.items()})
    for memory in ("512MiB", "6MiB"):
        flags = [("--memory", memory, "--threads", threads) for threads in (1, 2, 7, 40)]
        assert (
            len({run("diff", a, b, "--values", "--json", *f, status=1).stdout for f in flags}) == 1
        )
        assert len({run("inspect", a, "--stats", "--json", *f).stdout for f in flags}) == 1
    norms = {t["key"]: t["stats"]["l2"] for t in report("inspect", a, "--stats")["tensors"]}
    assert norms == pytest.approx(
        {k: t.double().norm().item() for k, t in before.items()}, rel=1e-12
    )
