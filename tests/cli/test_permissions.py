"""Who may read an output, and what a user without privileges can write."""

import os
import shutil
import stat
import struct
import tempfile
from pathlib import Path

import pytest
from harness import DEMO, SHARDKIT, digests, refusal, report, run, snapshot

NOBODY = 65534


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def file_modes(folder):
    return {mode(path) for path in folder.rglob("*") if path.is_file()}


def copy_demo(path, folder_mode, file_mode):
    shutil.copytree(DEMO, path)
    for file in path.iterdir():
        file.chmod(file_mode)
    path.chmod(folder_mode)
    return path


def reshard(source, target, *flags, **options):
    return run("reshard", source, target, "--world-size", 3, *flags, **({"umask": 0o22} | options))


@pytest.mark.parametrize(
    ("source", "umask", "wanted"),
    [
        ((0o700, 0o600), 0o022, (0o700, 0o600)),
        ((0o750, 0o640), 0o002, (0o750, 0o640)),
        ((0o755, 0o644), 0o022, (0o755, 0o644)),
        ((0o755, 0o644), 0o077, (0o700, 0o600)),
        ((0o555, 0o444), 0o022, (0o755, 0o644)),
    ],
    ids=["private", "group", "public", "strict umask", "read-only"],
)
def test_an_output_is_no_more_readable_than_its_source(tmp_path, source, umask, wanted):
    reshard(copy_demo(tmp_path / "in", *source), tmp_path / "out", umask=umask)
    assert mode(tmp_path / "out") == wanted[0]
    assert file_modes(tmp_path / "out") == {wanted[1]}


def test_a_lone_file_keeps_out_those_whom_the_source_folder_did(tmp_path):
    source = copy_demo(tmp_path / "in", 0o700, 0o644)
    run("convert", source, tmp_path / "out.pt", "--to", "torch", umask=0o22)
    run("get", source, "model.output.weight", "-o", tmp_path / "out.npy", umask=0o22)
    assert mode(tmp_path / "out.pt") == mode(tmp_path / "out.npy") == 0o600


def test_a_private_side_file_stays_private_and_hides_nothing_else(tmp_path):
    source = copy_demo(tmp_path / "in", 0o755, 0o644)
    (source / "token.txt").touch(0o600)
    (source / "keys").mkdir(0o700)
    (source / "keys/key.txt").touch(0o644)
    out = tmp_path / "out"
    reshard(source, out)
    assert (mode(out / "token.txt"), mode(out / "keys")) == (0o600, 0o700)
    assert (mode(out), mode(out / ".metadata")) == (0o755, 0o644)


def another_group():
    """One that new files do not get. A user with no second group has only its own to offer."""
    if os.geteuid() == 0:
        return NOBODY
    return next((group for group in os.getgroups() if group != os.getegid()), os.getegid())


def test_a_prepared_or_replaced_folder_keeps_its_mode_and_group(tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    os.chown(out, -1, another_group())
    out.chmod(0o2770)
    for flags in ([], ["--force"]):
        reshard(DEMO, out, *flags)
        assert mode(out) == 0o2770
        assert {path.stat().st_gid for path in (out, *out.iterdir())} == {another_group()}


def test_a_replaced_file_keeps_its_mode_and_group(tmp_path):
    out = tmp_path / "out.pt"
    run("convert", DEMO, out, "--to", "torch")
    os.chown(out, -1, another_group())
    out.chmod(0o640)
    run("convert", DEMO, out, "--to", "torch", "--force")
    assert (mode(out), out.stat().st_gid) == (0o640, another_group())


def test_a_prepared_folder_keeps_its_access_list(tmp_path):
    # The owner, one named user, the group, the mask and others, each as (tag, rights, id).
    entries = [(1, 7, -1), (2, 5, os.geteuid()), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (tmp_path / "out").mkdir()
    os.setxattr(tmp_path / "out", "system.posix_acl_access", access)
    reshard(DEMO, tmp_path / "out")
    assert os.getxattr(tmp_path / "out", "system.posix_acl_access") == access


@pytest.fixture
def home():
    """A folder with a checkpoint `in`, and the options that run the program as its owner.

    Root ignores modes, so under root that owner is another user, with a copy of the program.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        copy_demo(folder / "in", 0o755, 0o644)
        as_owner = {}
        if os.geteuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
            as_owner = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            as_owner["program"] = shutil.copy(SHARDKIT, folder)
        yield folder, as_owner


def test_an_empty_target_is_filled_in_a_parent_that_cannot_be_written(home):
    folder, as_owner = home
    out = folder / "locked/out"
    out.mkdir(parents=True)
    out.chmod(0o777)
    out.parent.chmod(0o555)
    words = "reshard", folder / "in", out.parent / "other", "--world-size", 3
    for flags in ([], ["--dry-run"]):
        assert f"write in {out.parent}: Permission denied" in refusal(*words, *flags, **as_owner)

    reshard(folder / "in", out, **as_owner)
    assert digests(out) == digests(DEMO)
    assert not (out / ".shardkit-staging").exists()

    before = snapshot(out)
    reason = refusal("reshard", folder / "in", out, "--world-size", 2, "--force", **as_owner)
    assert "since its parent cannot be written" in reason
    assert snapshot(out) == before


def test_a_closed_folder_in_the_old_output_is_named(home):
    folder, as_owner = home
    (folder / "in/tokenizer").mkdir()
    (folder / "in/tokenizer/vocab.txt").write_text("a")
    words = "reshard", folder / "in", folder / "out", "--world-size", 3, "--force"
    run(*words, **as_owner)
    (folder / "out/tokenizer").chmod(0)
    assert "out/tokenizer: Permission denied" in refusal(*words, **as_owner)
    (folder / "out/tokenizer").chmod(0o755)


def test_a_read_only_folder_in_the_old_output_blocks_no_run(home):
    folder, as_owner = home
    (folder / "in/tokenizer").mkdir()
    (folder / "in/tokenizer/vocab.txt").write_text("a")
    for _ in range(3):
        words = "reshard", folder / "in", folder / "out", "--world-size", 3, "--force"
        assert report(*words, **as_owner)["warnings"] == []
        assert list(folder.glob(".out*")) == []
        (folder / "out/tokenizer").chmod(0o555)
