"""`shardkit plan`, and the layout files that it shares with the writing commands."""

import json

import pytest
import torch
from harness import (
    DEMO,
    ROOT,
    codes,
    fixture,
    refusal,
    report,
    run,
    single_spaced,
    snapshot,
)


def test_only_another_world_size_gains_from_resharding(tmp_path):
    assert "would gain nothing" in run("plan", DEMO, "--world-size", 4).stdout
    assert report("plan", DEMO, "--world-size", 3, "-o", tmp_path / "plan.json")["gains"]
    assert json.loads((tmp_path / "plan.json").read_text())["world_size"] == 3


def test_a_rank_reads_from_each_chunk_that_overlaps_its_own():
    flags = "--world-size", 3, "--rank", 1, "--include", "model.output.weight"
    reads = report("plan", DEMO, *flags)["reads"]
    assert [(read["from_rank"], read["box"]) for read in reads] == [
        (1, {"offsets": [13, 0], "sizes": [7, 8]}),
        (2, {"offsets": [20, 0], "sizes": [6, 8]}),
    ]


def test_a_plan_file_of_another_checkpoint_is_refused(demo_plan):
    reason = refusal("plan", fixture("good/zstd"), "--plan", demo_plan)
    assert "does not fit" in reason
    assert "it has no 'model.w'" in reason


def test_a_plan_does_not_replace_another_kind_of_file(tmp_path):
    notes = tmp_path / "todo.txt"
    notes.write_text("keep")
    before = snapshot(tmp_path)
    assert "is another kind of file" in refusal("plan", DEMO, "-o", notes)
    assert snapshot(tmp_path) == before


def test_the_loss_of_a_mesh_is_named():
    found = report("plan", fixture("good/fsdp2_tp_2x2"), "--world-size", 3)
    assert "mesh-lost" in codes(found["warnings"])


def test_a_stack_of_layers_is_no_mesh_and_none_of_fully_shards_business():
    source = fixture("ecosystem/megatron-0.12-model-space-tp2-dp2")
    warnings = report("plan", source, "--world-size", 5)["warnings"]
    assert codes(warnings) == {"per-rank-state", "megatron-optimizer"}


def test_an_uneven_split_is_named_for_parameters_on_a_dim_that_was_asked_for():
    words = ["plan", fixture("good/fsdp2_tp_2x2"), "--world-size", 7]
    for flags in ([], ["--shard-dim", 0]):
        assert "uneven-split" not in codes(report(*words, *flags)["warnings"])
    [warning] = report(*words, "--shard-dim", 1)["warnings"]
    assert warning["code"] == "uneven-split" and "model.down.weight" in warning["message"]
    assert "optim" not in warning["message"]


def test_flat_parameters_are_shown_without_a_checkpoint():
    flat_params = ROOT / "tests/fuzz/seeds/flat_params/computed.json"
    shown = run("plan", "--flat-params", flat_params, "--world-size", 2).stdout
    assert "conv [2, 3, 2, 2] 0 0:8 8 conv [2, 3, 2, 2] 1 8:24 0" in single_spaced(shown)


def boxes(*spans):
    return [{"rank": 0, "offsets": [begin, 0], "sizes": [size, 8]} for begin, size in spans]


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (
            {"match": "*", "placement": []},
            "rule 1 ('*'): unknown field 'placement'; did you mean 'placements'",
        ),
        ({"match": "*", "placements": ["Shard(0)", "R"]}, "rule 1 ('*'): it has 2 placements"),
        ({"match": "*", "placements": ["Shard(2)"]}, "Shard(2) needs a dim"),
        (
            {"match": "x", "placements": ["Shard(0)"]},
            "no rule matches the tensor 'model.output.weight'",
        ),
        ({"match": "*", "chunks": boxes((0, 20), (19, 19))}, "overlap"),
        ({"match": "*", "chunks": boxes((0, 20))}, "no chunk holds [20:38, 0:8]"),
    ],
)
def test_a_bad_layout_names_the_file_the_rule_and_the_cause(tmp_path, rule, cause):
    layout = tmp_path / "bad.json"
    layout.write_text(json.dumps({"mesh": {"dp": 2}, "rules": [rule]}))
    reason = refusal("plan", DEMO, "--layout", layout, "--include", "model.output.weight")
    assert "bad.json" in reason
    assert cause in reason


def test_a_layout_may_be_typed_on_windows(tmp_path):
    text = '// ours\r\n{"mesh": {"dp": 3}, "rules": [{"match": "x", "placements": ["R"]},\r\n'
    text += '{"match": "*", "placements": [" shard( -1 )"]}]}'
    (tmp_path / "layout.json").write_text(text, encoding="utf-8-sig")
    found = report("plan", DEMO, "--layout", tmp_path / "layout.json")
    assert (found["world_size"], codes(found["warnings"])) == (3, {"unmatched", "uneven-split"})


def test_the_first_rule_wins_whether_it_spells_a_key_or_has_wildcards(tmp_path):
    torch.save({key: torch.zeros(4, 4) for key in ("a", "b", "c[0]", "c0")}, tmp_path / "in.pt")
    rules = [("a", 0), ("a", 1), ("c[0]", 0), ("?", 1), ("b", 0)]
    rules = [{"match": match, "placements": [f"Shard({dim})"]} for match, dim in rules]
    (tmp_path / "layout.json").write_text(json.dumps({"mesh": {"dp": 2}, "rules": rules}))
    found = report("plan", tmp_path / "in.pt", "--layout", tmp_path / "layout.json", "--rank", 0)
    sizes = {write["key"]: write["box"]["sizes"] for write in found["writes"]}
    assert sizes == {"a": [2, 4], "b": [4, 2], "c[0]": [2, 4], "c0": [2, 4]}
