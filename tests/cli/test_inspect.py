"""`shardkit inspect`."""

import pytest
import torch
from harness import (
    DEMO,
    ROOT,
    digests,
    expected_digests,
    fixture,
    report,
    run,
    single_spaced,
    sound_cases,
)

DETAILED_VIEWS = "--map", "--chunks", "--files", "--stats"


def rows(table, heading):
    """The lines of a table below its heading, which must be the given one."""
    first, *rest = table.splitlines()
    assert single_spaced(first) == heading
    return rest


@pytest.mark.parametrize("case", sound_cases())
def test_digests_are_those_of_what_pytorch_saved(case):
    assert expected_digests(case).items() <= digests(fixture(case)).items()


@pytest.mark.parametrize("case", sound_cases())
def test_every_sound_checkpoint_is_shown_in_the_detailed_views(case):
    shown = run("inspect", fixture(case), *DETAILED_VIEWS).stdout
    _summary, files, chunks, *maps, statistics = shown.split("\n\n")
    listed = report("inspect", fixture(case), "--files", "--chunks")

    file_rows = rows(files, "file size chunks")
    assert [row.split()[0] for row in file_rows] == [file["name"] for file in listed["files"]]

    chunk_rows = rows(chunks, "key box rank file offset bytes")
    entries = listed["tensors"] + listed["objects"]
    assert len(chunk_rows) == sum(len(entry["chunk_list"]) for entry in entries)

    assert maps
    for drawing in maps:
        assert "|" in drawing
        assert "GAP" not in drawing and "OVERLAP" not in drawing

    # Numbered keys with equal statistics share a row.
    statistics_rows = rows(statistics, "tensor min max mean std L2 NaN Inf zeros")
    assert 0 < len(statistics_rows) <= len(listed["tensors"])


def test_the_detailed_views_give_files_boxes_owners_and_statistics():
    shown = single_spaced(run("inspect", fixture("good/zstd"), *DETAILED_VIEWS).stdout)
    assert "__0_0.distcp 4.90 KiB 3 __1_0.distcp 4.16 KiB 7" in shown
    assert "model.w [3:5, 0:3] 1 __1_0.distcp 1371 660" in shown
    assert "model.w float32 [5, 3] 0:3 0:3 | 0 | 3:5 | 1 |" in shown
    assert "model.ids 135 987 479.2 342.2 1401 0 0 0" in shown


def test_numbered_keys_share_a_line_and_small_values_are_shown():
    shown = single_spaced(run("inspect", DEMO).stdout)
    assert "model.layers.{0..1}.feed_forward.w1.weight float32 [20, 8] dim 0 in 4" in shown
    assert "step 1000" in shown


def test_repeated_settings_share_a_line_unless_verbose(tmp_path):
    groups = {"w.lr": 0.1, "b.lr": 0.1, "w.decay": 0.5, "b.decay": 0.0}
    torch.save({"step": torch.tensor(1), "param_groups": groups, "tag": "t1"}, tmp_path / "a.pt")
    shown = single_spaced(run("inspect", tmp_path / "a.pt").stdout)
    assert "param_groups.*.lr 0.1 param_groups.b.decay 0.0 param_groups.w.decay 0.5" in shown
    verbose = single_spaced(run("inspect", tmp_path / "a.pt", "-v").stdout)
    assert "param_groups.w.lr 0.1" in verbose


def test_the_map_draws_gaps_and_overlaps():
    done = run("inspect", fixture("damaged/overlap-and-gap"), "--map", status=1)
    assert "2:3 |OVERLAP|" in done.stdout
    assert "5:6 |  GAP  |" in done.stdout
    assert "error[overlap] embed" in done.stderr
    assert "error[gap] embed" in done.stderr


def test_a_plan_of_version_1_still_opens():
    shown = report("inspect", ROOT / "tests/fuzz/seeds/plan/version-1.json")
    assert (shown["format"], shown["world_size"]) == ("plan", 2)
