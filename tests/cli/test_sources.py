"""The ways of naming a checkpoint, which all commands share."""

import shutil

import pytest
import torch
from harness import DEMO, digests, fixture, refusal, report
from steps import dcp_steps


def test_a_trailing_slash_the_index_and_a_link_name_the_checkpoint(tmp_path):
    (tmp_path / "link").symlink_to(DEMO)
    for path in (f"{DEMO}/", DEMO / ".metadata", tmp_path / "link"):
        assert digests(path) == digests(DEMO)


def test_a_run_folder_names_its_only_step_or_the_one_in_its_tracker_file(tmp_path):
    (tmp_path / "iter_0000007").mkdir()
    for file in DEMO.iterdir():
        (tmp_path / "iter_0000007" / file.name).symlink_to(file)
    assert digests(tmp_path) == digests(DEMO)

    shutil.copytree(fixture("good/zstd"), tmp_path / "iter_0000008")
    reason = refusal("inspect", tmp_path)
    assert f"name one of {tmp_path}/iter_0000007, {tmp_path}/iter_0000008" in reason

    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7\n")
    assert digests(tmp_path) == digests(DEMO)


@pytest.mark.parametrize(
    "text", ["\ufeffstep-1\r\n", "\tstep-1/\n", "./step-1", "/where/it/was/saved/step-1\n"]
)
def test_a_pointer_is_read_as_people_write_it(tmp_path, text):
    dcp_steps(tmp_path, "step-1", "step-2")
    (tmp_path / "latest").write_text(text)
    assert report("validate", tmp_path)["path"] == f"{tmp_path}/step-1"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"\n", "is empty"),
        ("step-1".encode("utf-16"), "save it as UTF-8"),
        (b"step-3", "names the step 'step-3', which is not there"),
        (b"..", "which is not there"),
    ],
)
def test_a_pointer_that_leads_nowhere_says_why(tmp_path, content, reason):
    dcp_steps(tmp_path, "step-1", "step-2")
    (tmp_path / "latest").write_bytes(content)
    assert reason in refusal("validate", tmp_path)


def test_a_latest_link_is_a_pointer_to_a_folder_or_a_file(tmp_path):
    dcp_steps(tmp_path, "step-1", "step-2")
    torch.save({"w": torch.ones(2)}, tmp_path / "step-3.pt")
    for name in ("step-1", "step-3.pt"):
        (tmp_path / "latest").unlink(missing_ok=True)
        (tmp_path / "latest").symlink_to(name)
        assert report("validate", tmp_path)["path"] == f"{tmp_path}/{name}"


def test_the_other_steps_of_a_run_are_no_parts_from_however_high_it_is_named(tmp_path):
    dcp_steps(tmp_path / "run", "step-1", "step-2")
    assert "holds 2 steps; name one of" in refusal("validate", tmp_path)
    (tmp_path / "run/latest").write_text("step-2")
    (tmp_path / "run/step-1/.metadata").unlink()
    assert report("validate", tmp_path)["path"] == f"{tmp_path}/run/step-2"
