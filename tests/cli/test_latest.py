"""`shardkit latest`."""

import os
import shutil

import pytest
import torch
from harness import DEMO, fixture, refusal, report, run


def copy_demo(folder, *names):
    for name in names:
        shutil.copytree(DEMO, folder / name)


def test_a_run_with_only_a_damaged_step_has_no_latest(tmp_path):
    shutil.copytree(fixture("damaged/gap"), tmp_path / "step-100")
    reason = refusal("latest", tmp_path, status=1)
    assert "step-100: error[gap]" in reason
    assert "holds no step that is sound" in reason


def test_only_proven_damage_is_passed_over(tmp_path):
    copy_demo(tmp_path, "step-9", "step-10")
    shutil.copytree(fixture("damaged/gap"), tmp_path / "step-100")
    (tmp_path / "step-200").mkdir()
    (tmp_path / "tb-2026").mkdir()
    done = run("latest", tmp_path)
    assert done.stdout == f"{tmp_path}/step-10\n"
    assert "step-100: error[gap]" in done.stderr
    assert "step-200: error[missing-metadata]" in done.stderr

    shutil.copytree(fixture("damaged/flipped-bit"), tmp_path / "step-11")
    assert report("latest", tmp_path)["path"] == f"{tmp_path}/step-11"
    assert report("latest", tmp_path, "--deep")["path"] == f"{tmp_path}/step-10"

    shutil.copytree(fixture("damaged/unknown-transform"), tmp_path / "step-300")
    assert f"cannot judge {tmp_path}/step-300: error[unknown-transform]" in refusal(
        "latest", tmp_path
    )


def test_unfinished_steps_are_passed_over(tmp_path):
    copy_demo(tmp_path, "step-1/model", "step-1/optim", "step-2/model")
    copy_demo(tmp_path, "step-3", "step-4.tmp", "tmp-step-5")
    (tmp_path / "step-2/optim").mkdir()
    torch.save(torch.ones(1000), tmp_path / "step-3/optimizer.pt")
    os.truncate(tmp_path / "step-3/optimizer.pt", 500)
    found = report("latest", tmp_path)
    assert found["path"] == f"{tmp_path}/step-1"
    assert [(step["path"], step["finding"]["code"]) for step in found["passed_over"]] == [
        (f"{tmp_path}/tmp-step-5", "missing-metadata"),
        (f"{tmp_path}/step-4.tmp", "missing-metadata"),
        (f"{tmp_path}/step-3", "bad-record"),
        (f"{tmp_path}/step-2", "missing-metadata"),
    ]


@pytest.mark.parametrize(
    "names",
    [
        ("warmup-0", "step-3"),
        ("loss0.5-step-900", "loss0.4-step-1000"),
        ("loss10.5-step-900", "loss9.5-step-1000"),
    ],
    ids=" and ".join,
)
def test_no_order_is_guessed_from_unlike_names_or_a_metric(tmp_path, names):
    copy_demo(tmp_path, *names)
    reason = refusal("latest", tmp_path)
    assert "must be named alike, with their number before any metric" in reason
    for name in names:
        assert f"'{name}'" in reason


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("step-900-loss0.5", "step-1000-loss0.4"),
        ("v1.5-step-900", "v1.5-step-1000"),
        ("epoch-0-step-900", "epoch-1-step-100"),
    ],
)
def test_steps_are_ordered_by_the_first_number_that_differs(tmp_path, older, newer):
    copy_demo(tmp_path, older, newer)
    assert run("latest", tmp_path).stdout == f"{tmp_path}/{newer}\n"


def test_a_newer_step_that_is_a_broken_link_cannot_be_judged(tmp_path):
    copy_demo(tmp_path, "step-9")
    (tmp_path / "step-8").symlink_to("cleaned-up")
    assert report("latest", tmp_path)["path"] == f"{tmp_path}/step-9"
    (tmp_path / "step-10").symlink_to("not-mounted")
    assert "step-10: it is a broken link" in refusal("latest", tmp_path)
