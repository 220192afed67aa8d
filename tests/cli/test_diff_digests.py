"""The document of `inspect --digest --json` as a side of `diff`."""

import json
import random
import shutil

import checkpoints
import pytest
import torch
from harness import DEMO, SHARDKIT, fixture, refusal, report, run
from steps import REAL_STEPS, copy, flip, piece_step, said, two_part_step


def saved(path, target, *flags):
    target.write_text(run("inspect", path, "--digest", "--json", *flags).stdout)
    return target


def differences(*words):
    found = report("diff", *words, status=1)["differences"]
    return [(one["kind"], one["part"], one["key"]) for one in found]


def as_release_0_2(file):
    document = json.loads(file.read_text())
    del document["other_files"], document["selection"]
    for part in document["parts"]:
        for name in ("tensors", "objects", "prefix", "world_size"):
            del part[name]
        part["main"] = part["name"] == "."
    for entry in document["objects"]:
        del entry["sha256"]
        entry.pop("items", None)
    file.write_text(json.dumps(document))
    return file


@pytest.fixture
def step(tmp_path):
    return two_part_step(tmp_path / "step")


@pytest.fixture
def document(step, tmp_path):
    return saved(step, tmp_path / "digests.json")


def test_digests_prove_a_copy_in_another_layout_from_either_side(step, document, tmp_path):
    run("reshard", step, tmp_path / "copy", "--world-size", 3)
    other = saved(tmp_path / "copy", tmp_path / "copy.json")
    for pair in ((document, tmp_path / "copy"), (tmp_path / "copy", document), (document, other)):
        done = run("diff", *pair, "--values")
        assert done.stdout == "equal: 5 keys of 5 parts, by digest\n"
        assert done.stderr.endswith("the other job has no such ranks: rng_state_2.pth\n")


def test_every_part_and_object_is_covered(step, document):
    parts = {part["name"]: part for part in json.loads(document.read_text())["parts"]}
    assert [one["key"] for one in parts["optimizer_0"]["tensors"]] == ["optimizer.w.exp_avg"]
    shutil.rmtree(step / "optimizer_0")
    assert differences(document, step) == [("removed", "optimizer_0", "")]
    checkpoints.save({"optimizer.w.exp_avg": torch.rand(64, 33)}, step / "optimizer_0", 2)
    torch.save({"last_epoch": 2}, step / "scheduler.pt")
    (step / "trainer_state.json").write_text('{"global_step": 2}')
    assert differences(document, step) == [
        ("values", "optimizer_0", "optimizer.w.exp_avg"),
        ("values", "scheduler.pt", "last_epoch"),
    ]
    shown = run("diff", document, step, status=1).stdout
    assert "1 -> 2" in shown and "side files that differ: trainer_state.json" in shown


def test_a_damaged_copy_is_not_equal_and_gets_no_digests(step, document):
    flip(step / "optimizer_0/__1_0.distcp")
    assert "error[checksum]" in refusal("diff", document, step, status=1)
    saved_error = run("inspect", step, "--digest", "--json", status=1).stdout
    document.write_text(saved_error)
    assert "the command that printed it failed" in refusal("diff", document, step)


def test_a_file_that_cannot_be_read_is_covered_by_its_bytes(step, tmp_path):
    (step / "ema.bin").write_bytes(b"in no known format")
    document = saved(step, tmp_path / "digests.json")
    assert report("diff", document, step)["equal"]
    flip(step / "ema.bin")
    assert differences(document, step) == [("bytes", "", "")]


def test_the_pieces_of_a_model_have_digests(tmp_path):
    pieces = piece_step(tmp_path / "pieces", 2)
    document = saved(pieces, tmp_path / "digests.json")
    assert report("diff", document, copy(pieces, tmp_path / "copy"))["equal"]
    torch.save({"wq": torch.zeros(4, 8)}, pieces / "consolidated.01.pth")
    assert differences(document, pieces) == [("values", "consolidated.01.pth", "wq")]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.quantize_per_tensor(torch.ones(4) * n, float(n), 0, torch.qint8),
        lambda n: (torch.eye(3) * n).to_sparse(),
        lambda n: (torch.full((3,), n),),
    ],
    ids=["scale", "sparse", "tensor in an object"],
)
def test_what_the_elements_do_not_show_is_covered(tmp_path, make):
    for n in (1, 2):
        torch.save({"x": make(n)}, tmp_path / f"{n}.pt")
    document = saved(tmp_path / "1.pt", tmp_path / "digests.json")
    assert report("diff", document, tmp_path / "1.pt")["equal"]
    assert differences(document, tmp_path / "2.pt") == [("values", "1.pt", "x")]


def test_a_dict_that_one_side_flattens_is_compared_item_by_item(tmp_path):
    source = fixture("good/no_flatten")
    run("convert", source, tmp_path / "a.pt", "--to", "torch")
    whole, flat = saved(source, tmp_path / "whole"), saved(tmp_path / "a.pt", tmp_path / "flat")
    for pair in ((whole, tmp_path / "a.pt"), (flat, source), (whole, flat), (flat, whole)):
        assert report("diff", *pair)["equal"]
    state = torch.load(tmp_path / "a.pt")
    state["nested"]["inner"] += 1
    torch.save(state, tmp_path / "a.pt")
    assert differences(whole, tmp_path / "a.pt") == [("values", ".", "nested.inner")]


def test_the_digest_of_an_object_never_changes(tmp_path):
    """Users keep their documents, so a later release must give this digest too."""
    value = (None, True, -3, 2**70, 0.5, "a", b"b", [1], {2: 3}, {4}, "c" * 99, torch.ones(2))
    torch.save({"x": value}, tmp_path / "a.pt")
    [entry] = report("inspect", tmp_path / "a.pt", "--digest")["objects"]
    assert entry["sha256"] == "4f8ee7797bd846dff8bc50e8cb867ff929ab99e84175dcfd99e0634cca37318f"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-le", "utf-16-be"])
def test_a_document_is_read_as_windows_saves_it(tmp_path, encoding):
    torch.save({"é€😀": torch.ones(2)}, tmp_path / "a.pt")
    document = report("inspect", tmp_path / "a.pt", "--digest")
    text = json.dumps(document, indent=4, ensure_ascii=False).replace("\n", "\r\n")
    mark = "" if encoding == "utf-8-sig" else "\ufeff"
    (tmp_path / "digests").write_bytes((mark + text).encode(encoding))
    assert report("diff", tmp_path / "digests", tmp_path / "a.pt", "--values")["equal"]


def test_a_document_may_come_through_a_pipe(step):
    script = '"$0" diff <("$0" inspect "$1" --digest --json) "$1"'
    assert "by digest" in run("-c", script, SHARDKIT, step, program="bash").stdout


def test_the_key_flags_apply_to_a_document(step, document, tmp_path):
    weights = checkpoints.save({"model.w": torch.ones(2)}, tmp_path / "weights", 1)
    renamed = checkpoints.save({"w": torch.ones(2)}, tmp_path / "renamed", 1)
    of_weights = saved(weights, tmp_path / "weights.json")
    assert report("diff", of_weights, renamed, "--rename", r"^model\.=")["equal"]
    shutil.rmtree(step / "optimizer_0")
    assert report("diff", document, step, "--include", "model.*")["warnings"] == []


def test_a_document_of_some_keys_says_so(step, tmp_path):
    document = saved(step, tmp_path / "digests.json", "--include", "model.*")
    warnings = report("diff", document, document)["warnings"]
    assert "tells nothing of other keys" in said(warnings, "missing-part")
    assert ("added", "optimizer_0", "optimizer.w.exp_avg") in differences(document, step)


def test_what_digests_cannot_answer_is_refused(step, document):
    assert "--rtol cannot apply" in refusal("diff", document, step, "--values", "--atol", 1)
    assert "hold no layout" in refusal("diff", document, step, "--metadata-only")
    assert "only `shardkit diff` reads" in refusal("validate", document)


def test_a_document_that_proves_nothing_is_refused(step, document):
    text = document.read_text()
    digest = json.loads(text)["tensors"][0]["sha256"]
    for content, reason in (
        (run("inspect", step, "--json").stdout, "made without --digest"),
        (text[: len(text) // 2], "cannot use"),
        (text.replace(digest, "00"), "is no SHA-256"),
        (text.replace(digest, "0" * 64, 1), "edited or damaged"),
    ):
        document.write_text(content)
        assert reason in refusal("diff", document, step, "--values")


def test_a_document_of_release_0_2_proves_what_it_holds(step, document, tmp_path):
    of_demo = as_release_0_2(saved(DEMO, tmp_path / "demo.json"))
    assert "is from shardkit 0.2" in said(report("diff", of_demo, DEMO)["warnings"], "missing-part")
    run("convert", DEMO, tmp_path / "later", "--to", "dcp", "--set", "step=1001")
    assert differences(of_demo, tmp_path / "later") == [("values", ".", "step")]

    as_release_0_2(document)
    assert "has no digests of optimizer_0" in refusal("diff", document, step)
    assert report("diff", document, step, "--allow-partial")["equal"]
    assert report("diff", document, step, "--include", "model.*")["equal"]

    torch.save({"w": torch.ones(2), "x": (torch.ones(2),)}, tmp_path / "a.pt")
    of_file = as_release_0_2(saved(tmp_path / "a.pt", tmp_path / "a.json"))
    assert "do not cover the values of x" in refusal("diff", of_file, tmp_path / "a.pt")


def members_of(node):
    """Each container in a JSON value, with each of its keys."""
    items = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in items:
        yield node, key
        if isinstance(value, (dict, list)):
            yield from members_of(value)


def test_a_document_that_was_edited_wrongly_never_crashes_the_comparison(tmp_path):
    step = REAL_STEPS["trainer-deepspeed"]
    document, seeded = report("inspect", step, "--digest"), random.Random(0)
    by_name = {
        key if isinstance(key, str) else 0: (node, key) for node, key in members_of(document)
    }
    for node, key in by_name.values():
        sound = node[key]
        node[key] = seeded.choice([None, -1, 2**63, "", "../x", [], [[-1]], {}])
        (tmp_path / "digests.json").write_text(json.dumps(document))
        node[key] = sound
        done = run("diff", tmp_path / "digests.json", step, "--values", status=(0, 1, 2))
        assert done.returncode < 2 or "digests.json" in done.stderr, (key, done.stderr)
