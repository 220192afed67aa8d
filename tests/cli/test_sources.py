"""The ways of naming a checkpoint, which all commands share."""

import shutil

from harness import DEMO, digests, fixture, refusal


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
