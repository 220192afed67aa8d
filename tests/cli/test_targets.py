"""What reshard and convert may replace, and what an interrupted run leaves."""

import os
import shutil
import signal
import subprocess

import pytest
from harness import DEMO, SHARDKIT, digests, refusal, report, run, snapshot, wait_for_copy


@pytest.fixture
def work(tmp_path):
    """A source, an earlier output, a folder of links to that output, and a user's notes."""
    shutil.copytree(DEMO, tmp_path / "in")
    run("reshard", tmp_path / "in", tmp_path / "out", "--world-size", 2)
    (tmp_path / "links").mkdir()
    for file in (tmp_path / "out").iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/todo.txt").write_text("keep")
    return tmp_path


def test_a_checkpoint_is_replaced_only_by_force(work):
    reshard = "reshard", work / "in", work / "out", "--world-size", 3
    before = snapshot(work)
    assert "exists; pass --force to replace it" in refusal(*reshard)
    assert snapshot(work) == before
    run(*reshard, "--force")
    assert report("inspect", work / "out")["world_size"] == 3


@pytest.mark.parametrize(
    ("source", "target"),
    [("in", "in"), ("in", "in/inner"), ("in", "."), ("links", "out")],
    ids=["itself", "inside", "around", "through links"],
)
def test_force_does_not_write_over_the_source(work, source, target):
    before = snapshot(work)
    reason = refusal("reshard", work / source, work / target, "--world-size", 3, "--force")
    assert f"overlaps the source {work / source}" in reason
    assert snapshot(work) == before


def test_force_does_not_replace_a_folder_of_other_files(work):
    before = snapshot(work)
    reason = refusal("reshard", work / "in", work / "notes", "--world-size", 3, "--force")
    assert "holds 'todo.txt', which is no checkpoint data" in reason
    assert snapshot(work) == before


def test_force_does_not_replace_a_file_that_is_no_checkpoint(work):
    before = snapshot(work)
    reason = refusal("convert", work / "in", work / "notes/todo.txt", "--to", "torch", "--force")
    assert "todo.txt is no checkpoint" in reason
    assert snapshot(work) == before


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name
)
def test_a_signal_leaves_the_earlier_output(tmp_path, large, stop):
    out = tmp_path / "out"
    run("reshard", DEMO, out, "--world-size", 2)
    earlier = snapshot(tmp_path)
    # This level of compression is slow, so that the signal finds the program running.
    flags = "--world-size", "3", "--force", "--compress", "zstd:19"
    process = subprocess.Popen(
        [SHARDKIT, "reshard", large, out, *flags],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for_copy(out)
    assert "another run is writing" in refusal("reshard", DEMO, out, *flags)
    process.send_signal(stop)
    assert process.wait(timeout=30) == -stop
    if stop == signal.SIGKILL:
        # A killed run cannot clear its files. The next one does, even if it is then refused.
        assert "exists; pass --force" in refusal("reshard", DEMO, out, "--world-size", 2)
    assert snapshot(tmp_path) == earlier
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("through_link", [False, True])
def test_a_source_that_a_dead_run_left_is_not_cleared(tmp_path, through_link):
    source = shutil.copytree(DEMO, tmp_path / ".out.shardkit-staging/run.disk.1/output")
    (tmp_path / "link").symlink_to(source)
    named = tmp_path / "link" if through_link else source
    run("reshard", named, tmp_path / "out", "--world-size", 3)
    assert snapshot(source) == snapshot(DEMO)
    assert digests(tmp_path / "out") == digests(DEMO)


def test_a_source_under_the_backup_name_is_not_moved(tmp_path):
    source = shutil.copytree(DEMO, tmp_path / ".out.shardkit-backup")
    run("reshard", source, tmp_path / "out", "--world-size", 3, "--force")
    assert snapshot(source) == snapshot(DEMO)
    assert report("inspect", tmp_path / "out")["world_size"] == 3


def test_a_source_that_is_the_staging_folder_is_refused(tmp_path):
    source = shutil.copytree(DEMO, tmp_path / ".out.shardkit-staging")
    assert "overlaps the source" in refusal("reshard", source, tmp_path / "out", "--world-size", 3)
    assert snapshot(source) == snapshot(DEMO)


def test_a_report_does_not_clear_its_source(tmp_path):
    source = shutil.copytree(DEMO, tmp_path / ".plan.json.shardkit-staging/run.disk.1/output")
    run("plan", source, "-o", tmp_path / "plan.json")
    assert snapshot(source) == snapshot(DEMO)


def test_missing_parents_are_made_but_not_by_a_dry_run(tmp_path):
    words = "reshard", DEMO, tmp_path / "a/b/out", "--world-size", 3
    run(*words, "--dry-run")
    assert os.listdir(tmp_path) == []
    run(*words)
    assert digests(tmp_path / "a/b/out") == digests(DEMO)
    assert os.listdir(tmp_path / "a/b") == ["out"]


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("gs://bucket/out", "it is a URL"),
        ("file/a/out", "cannot write in file: Not a directory"),
        ("broken/out", "broken is a broken link"),
        ("new/../out", "cannot write in new: it does not exist"),
    ],
)
def test_parents_are_not_made_for_a_path_that_leads_nowhere(tmp_path, target, reason):
    (tmp_path / "file").touch()
    (tmp_path / "broken").symlink_to("absent")
    assert reason in refusal("reshard", DEMO, target, "--world-size", 3, cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["broken", "file"]


def test_the_working_folder_is_filled_and_stays_the_same_folder(tmp_path):
    inode = tmp_path.stat().st_ino
    run("reshard", DEMO, ".", "--world-size", 2, cwd=tmp_path)
    assert tmp_path.stat().st_ino == inode
    assert sorted(os.listdir(tmp_path)) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert digests(tmp_path) == digests(DEMO)
