"""`shardkit validate`."""

import json
import os
import shutil

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import DEMO, cases, codes, expected, fixture, refusal, report, run, sound_cases

DETECTABLE = [case for case in cases("damaged") if expected(case)["finding"] is not None]
UNDETECTABLE = [case for case in cases("damaged") if expected(case)["finding"] is None]


def errors(found):
    return [finding for finding in found["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize("case", sound_cases())
def test_a_sound_checkpoint_has_no_errors(case):
    found = report("validate", fixture(case), "--deep")
    assert found["ok"]
    assert errors(found) == []


@pytest.mark.parametrize("case", DETECTABLE)
def test_damage_gets_its_code_and_its_place(case):
    damage = expected(case)
    wanted = {"code": damage["finding"]}
    for field in ("key", "file"):
        if damage[field] is not None:
            wanted[field] = damage[field]
    # These two say only that shardkit cannot tell.
    status = 2 if damage["finding"] in ("limit", "unknown-transform") else 1
    found = report("validate", fixture(case), "--finite", status=status)
    assert not found["ok"]
    assert any(wanted.items() <= error.items() for error in errors(found))


@pytest.mark.parametrize("case", UNDETECTABLE)
def test_damage_that_leaves_every_record_intact_passes(case):
    found = report("validate", fixture(case), "--finite")
    assert found["ok"]
    assert codes(found["findings"]) == {"not-portable"}


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("metadata-lfs-pointer", "Git LFS pointer"),
        ("metadata-not-pickle", "error of a failed download"),
        ("metadata-truncated", "cut short"),
        ("metadata-tmp-only", "only .metadata.tmp"),
        ("missing-file", "damaged, 1 error"),
        ("rank-metadata-missing", "damaged, 1 error"),
        ("overlap-and-gap", "no chunk holds"),
    ],
)
def test_damage_is_called_what_it_is(case, text):
    assert text in run("validate", fixture(f"damaged/{case}"), status=1).stdout


def test_an_html_page_is_called_one(tmp_path):
    (tmp_path / ".metadata").write_text("\n<!DOCTYPE html><title>404</title>")
    assert "HTML page" in run("validate", tmp_path, status=1).stdout


def test_many_faults_make_a_capped_list_with_totals(tmp_path):
    source = checkpoints.save({f"w{n}": torch.ones(2) for n in range(150)}, tmp_path / "in", 2)
    for file in source.glob("*.distcp"):
        file.write_bytes(bytes(file.stat().st_size))
    found = report("validate", source, "--ignore", "not-portable", status=1)
    assert (len(found["findings"]), found["totals"]) == (100, {"bad-record": 300})
    assert "and 290 more" in run("validate", source, status=1).stdout


class RunsAProgram:
    def __reduce__(self):
        return os.system, ("true",)


def test_warnings_fail_only_under_strict(tmp_path):
    state = {"loader": {"rank_0": 1, "rank_2": 1}, "hook": RunsAProgram()}
    dcp.save(state, checkpoint_id=tmp_path / "in")
    found = report("validate", tmp_path / "in")
    assert codes(found["findings"]) == {"rank-hole", "suspect-callable", "not-portable"}
    strict = run("validate", tmp_path / "in", "--strict", status=1)
    assert "refused by --strict, 2 warnings" in strict.stdout
    assert "not-portable" not in strict.stdout
    assert "note[not-portable]" in run("validate", tmp_path / "in", "-v").stdout


def test_records_without_a_crc_are_called_not_verifiable():
    [line] = run("validate", fixture("good/no_crc"), "--strict").stdout.splitlines()
    assert line.endswith("no fault found (read every byte; some data has no checksum)")


@pytest.fixture
def reference(tmp_path):
    return checkpoints.save({"a": torch.ones(4), "b": torch.ones(4)}, tmp_path / "reference", 2)


def test_against_fails_on_a_missing_key_unless_partial_loads_are_allowed(tmp_path, reference):
    tensors = {"a": torch.ones(4).half(), "extra": torch.ones(1)}
    partial = checkpoints.save(tensors, tmp_path / "partial", 1)
    findings = report("validate", partial, "--against", reference, status=1)["findings"]
    found = {(finding["code"], finding["key"]) for finding in findings}
    assert {("missing-key", "b"), ("dtype-change", "a")} <= found
    allowed = run("validate", partial, "--against", reference, "--allow-partial").stdout
    assert "warning[missing-key] b" in allowed
    assert f"{partial}: no fault found" in allowed


def test_against_fails_on_another_shape_even_if_partial_loads_are_allowed(tmp_path, reference):
    resized = checkpoints.save({"a": torch.ones(5), "b": torch.ones(4)}, tmp_path / "resized", 1)
    shown = run("validate", resized, "--against", reference, "--allow-partial", status=1).stdout
    assert "error[size-mismatch] a" in shown
    assert "would not load" in shown


@pytest.mark.parametrize("content", [b"", bytes(900)], ids=["empty", "zeros"])
def test_a_side_file_that_was_never_filled_is_damage(tmp_path, content):
    (shutil.copytree(DEMO, tmp_path / "in") / "optimizer.pt").write_bytes(content)
    damage = report("validate", tmp_path / "in", status=1)["findings"][0]
    assert (damage["code"], damage["file"]) == ("bad-metadata", "optimizer.pt")


def test_a_glob_that_leaves_no_key_does_not_pass_as_sound():
    assert "leave no key" in refusal("validate", DEMO, "--include", "modle.*")


def test_a_plan_file_is_sound_as_it_was_written(demo_plan):
    assert run("validate", demo_plan, "--strict").stdout == f"{demo_plan}: ok (read the plan)\n"


def test_a_plan_file_that_lost_a_chunk_has_a_gap(demo_plan):
    plan = json.loads(demo_plan.read_text())
    plan["entries"][0]["chunks"].pop()
    demo_plan.write_text(json.dumps(plan))
    assert codes(report("validate", demo_plan, status=1)["findings"]) == {"gap"}


def test_an_unknown_code_to_ignore_gets_a_warning_that_fails_nothing():
    flags = ("--strict", "--ignore", "not-portable", "--ignore", "no-chekcsum")
    document = report("validate", DEMO, *flags)
    assert (document["ok"], document["findings"]) == (True, [])
    [warning] = document["warnings"]
    assert warning["code"] == "unmatched"
    assert warning["message"] == (
        "--ignore 'no-chekcsum' is no finding code; did you mean 'no-checksum'?"
    )
