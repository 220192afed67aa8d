"""inspect, validate, latest, get, plan and diff: their text, JSON and exit statuses."""

import json
import os
import pickle
import shutil
import subprocess
from xml.etree import ElementTree

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import DEMO, ROOT, SHARDKIT, cases, codes, digests, expected, fixture, report, run


def words(done):
    return " ".join(done.stdout.split())


@pytest.mark.parametrize("case", cases("good") + cases("ecosystem"))
def test_a_sound_checkpoint_validates_with_pytorchs_digests(case):
    assert report("validate", fixture(case), "--deep")["ok"]
    wanted = {key: facts["sha256"] for key, facts in expected(case)["tensors"].items()}
    assert wanted.items() <= digests(fixture(case)).items()
    run("inspect", fixture(case), "--map", "--chunks", "--files", "--stats")


@pytest.mark.parametrize("case", cases("damaged"))
def test_damage_gets_its_code_and_is_not_copied(tmp_path, case):
    wanted = expected(case)
    found = report("validate", fixture(case), "--finite", status=int(wanted["finding"] is not None))
    named = {field: wanted[field] for field in ("key", "file") if wanted[field] is not None}
    if wanted["finding"] is not None:
        assert any(
            f["code"] == wanted["finding"] and named.items() <= f.items() for f in found["findings"]
        )
    if wanted["finding"] not in (None, "non-finite"):
        run("reshard", fixture(case), tmp_path / "out", "--world-size", 3, status=1)
        assert not list(tmp_path.iterdir())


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
    dcp.save(
        {"loader": {"rank_0": 1, "rank_2": 1}, "hook": RunsAProgram()},
        checkpoint_id=tmp_path / "in",
    )
    found = codes(report("validate", tmp_path / "in")["findings"])
    assert found == {"rank-hole", "suspect-callable", "not-portable"}
    run("validate", tmp_path / "in", "--strict", status=1)
    assert "not verifiable" in run("validate", fixture("good/no_crc"), "--deep").stdout


def test_against_says_whether_it_would_load(tmp_path):
    reference = checkpoints.save({"a": torch.ones(4), "b": torch.ones(4)}, tmp_path / "ref", 2)
    partial = checkpoints.save(
        {"a": torch.ones(4).half(), "extra": torch.ones(1)}, tmp_path / "partial", 1
    )
    resized = checkpoints.save({"a": torch.ones(5), "b": torch.ones(4)}, tmp_path / "resized", 1)
    found = report("validate", partial, "--against", reference, status=1)["findings"]
    assert {("missing-key", "b"), ("dtype-change", "a")} <= {(f["code"], f["key"]) for f in found}
    run("validate", partial, "--against", reference, "--allow-partial")
    assert (
        "size-mismatch"
        in run("validate", resized, "--against", reference, "--allow-partial", status=1).stdout
    )


def test_bad_keys_break_neither_json_nor_xml_nor_the_terminal(tmp_path):
    source = checkpoints.save({"<&\x1b XY": torch.ones(4)}, tmp_path / "in", 2)
    (source / ".metadata").write_bytes(
        (source / ".metadata").read_bytes().replace(b" XY", b" \xff\xfe")
    )
    assert report("inspect", source)["tensors"][0]["key"] == "<&\x1b \ufffd\ufffd"
    assert r"<&\x1b \xff\xfe" in run("inspect", source).stdout
    (source / "__1_0.distcp").unlink()
    run("validate", source, "--junit", tmp_path / "report.xml", status=1)
    assert (
        ElementTree.parse(tmp_path / "report.xml").find(".//failure").get("type") == "missing-file"
    )


def test_latest_passes_over_only_proven_damage(tmp_path):
    shutil.copytree(fixture("damaged/gap"), tmp_path / "step-100")
    run("latest", tmp_path, status=1)
    for name in ("step-9", "step-10"):
        shutil.copytree(DEMO, tmp_path / name)
    (tmp_path / "step-200").mkdir()
    (tmp_path / "tb-2026").mkdir()
    done = run("latest", tmp_path)
    assert done.stdout == f"{tmp_path}/step-10\n"
    assert "step-100: error[gap]" in done.stderr and "step-200" in done.stderr
    shutil.copytree(fixture("damaged/flipped-bit"), tmp_path / "step-11")
    assert report("latest", tmp_path)["path"].endswith("step-11")
    assert report("latest", tmp_path, "--deep")["path"].endswith("step-10")
    shutil.copytree(fixture("damaged/unknown-transform"), tmp_path / "step-300")
    assert "cannot judge" in run("latest", tmp_path, status=2).stderr


def test_latest_takes_no_unfinished_step_and_does_not_guess_an_order(tmp_path):
    for name in (
        "step-1/model",
        "step-1/optim",
        "step-2/model",
        "step-3",
        "step-4.tmp",
        "tmp-step-5",
    ):
        shutil.copytree(DEMO, tmp_path / name)
    (tmp_path / "step-2/optim").mkdir()
    torch.save(torch.ones(1000), tmp_path / "step-3/optimizer.pt")
    os.truncate(tmp_path / "step-3/optimizer.pt", 500)
    found = report("latest", tmp_path)
    assert (found["path"], len(found["passed_over"])) == (f"{tmp_path}/step-1", 4)
    shutil.copytree(DEMO, tmp_path / "warmup-0")
    assert "named alike" in run("latest", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    "older, newer, status",
    [
        ("loss0.5-step-900", "loss0.4-step-1000", 2),
        ("loss10.5-step-900", "loss9.5-step-1000", 2),
        ("step-900-loss0.5", "step-1000-loss0.4", 0),
        ("v1.5-step-900", "v1.5-step-1000", 0),
        ("epoch-0-step-900", "epoch-1-step-100", 0),
    ],
)
def test_latest_does_not_order_steps_by_a_metric(tmp_path, older, newer, status):
    for name in (older, newer):
        shutil.copytree(DEMO, tmp_path / name)
    assert run("latest", tmp_path, status=status).stdout == (
        "" if status else f"{tmp_path}/{newer}\n"
    )


def test_latest_cannot_judge_a_newer_step_that_is_a_broken_link(tmp_path):
    shutil.copytree(DEMO, tmp_path / "step-9")
    (tmp_path / "step-8").symlink_to("cleaned-up")
    assert report("latest", tmp_path)["path"] == f"{tmp_path}/step-9"
    (tmp_path / "step-10").symlink_to("not-mounted")
    assert "step-10: it is a broken link" in run("latest", tmp_path, status=2).stderr


@pytest.mark.parametrize(
    "content, code", [(b"", "truncated-file"), (bytes(900), "bad-record")], ids=["empty", "zeros"]
)
def test_a_side_file_that_was_never_filled_is_damage(tmp_path, content, code):
    (shutil.copytree(DEMO, tmp_path / "in") / "optimizer.pt").write_bytes(content)
    assert code in codes(report("validate", tmp_path / "in", status=1)["findings"])


def test_finite_names_the_objects_whose_floats_it_did_not_look_at(tmp_path):
    state = {"module": torch.nn.Linear(2, 2), "rng": (torch.get_rng_state(),), "dtype": torch.half}
    torch.save(state, tmp_path / "a.pt")
    [finding] = report("validate", tmp_path / "a.pt", "--finite")["findings"]
    assert finding["code"] == "unreadable"
    assert finding["message"].endswith(": module")


def test_a_glob_that_leaves_no_key_passes_no_check():
    assert "leave no key" in run("validate", DEMO, "--include", "modle.*", status=2).stderr
    assert "leave no key" in run("diff", DEMO, DEMO, "--exclude", "*", status=2).stderr


def test_diff_shows_small_values_and_inspect_folds_repeated_settings(tmp_path):
    for name, step in (("a.pt", 1), ("b.pt", 2)):
        groups = {"w.lr": 0.1, "b.lr": 0.1, "w.decay": 0.5, "b.decay": 0.0}
        torch.save(
            {"step": torch.tensor(step), "param_groups": groups, "tag": f"t{step}"}, tmp_path / name
        )
    shown = words(run("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--values", status=1))
    assert "step values 1 -> 2 tag values 't1' -> 't2'" in shown
    shown = words(run("inspect", tmp_path / "a.pt"))
    assert "param_groups.*.lr 0.1 param_groups.b.decay 0.0 param_groups.w.decay 0.5" in shown
    assert "param_groups.w.lr 0.1" in words(run("inspect", tmp_path / "a.pt", "-v"))


def test_large_integers_are_compared_exactly(tmp_path):
    a, b = (
        checkpoints.save({"i": torch.tensor([2**62 + n])}, tmp_path / str(n), 1) for n in (0, 400)
    )
    run("diff", a, b, "--values", "--atol", 399, status=1)
    run("diff", a, b, "--values", "--atol", 400)


def test_inspect_folds_keys_shows_values_and_draws_faults():
    text = words(run("inspect", DEMO))
    assert "model.layers.{0..1}.feed_forward.w1.weight float32 [20, 8] dim 0 in 4" in text
    assert "step 1000" in text
    drawn = run("inspect", fixture("damaged/overlap-and-gap"), "--map", status=1).stdout
    assert "GAP" in drawn and "OVERLAP" in drawn


def test_every_way_of_naming_a_checkpoint_works(tmp_path):
    (tmp_path / "link").symlink_to(DEMO)
    (tmp_path / "run/iter_0000007").mkdir(parents=True)
    for file in DEMO.iterdir():
        (tmp_path / "run/iter_0000007" / file.name).symlink_to(file)
    for path in (f"{DEMO}/", DEMO / ".metadata", tmp_path / "link", tmp_path / "run"):
        assert digests(path) == digests(DEMO)
    shutil.copytree(fixture("good/zstd"), tmp_path / "run/iter_0000008")
    assert "iter_0000007, " in run("inspect", tmp_path / "run", status=2).stderr
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("7\n")
    assert digests(tmp_path / "run") == digests(DEMO)


def test_get_prints_slices_and_objects(tmp_path):
    source = checkpoints.save(
        {"weight": torch.arange(12.0).view(2, 2, 3)}, tmp_path / "in", 2, dim=2
    )
    assert (
        run("get", source, "weight", "--slice", "-1,:,1:").stdout
        == "[[7.0, 8.0],\n [10.0, 11.0]]\n"
    )
    assert report("get", source, "weight")["value"] == torch.arange(12.0).view(2, 2, 3).tolist()
    assert "did you mean 'weight'" in run("get", source, "wieght", status=2).stderr
    run("get", source, "weight", "--slice", "::2", status=2)
    values = {
        "tuple": [1, "a", 2.5],
        "bytes": {"bytes": "00ff"},
        "big": str(2**80),
        "set": [3],
        "nan": "nan",
    }
    for key, value in values.items():
        assert json.loads(run("get", fixture("good/objects"), key).stdout) == value
    run("get", fixture("damaged/flipped-bit"), "embed", status=1)


@pytest.mark.parametrize(
    "words, start",
    [
        (["get", DEMO, "model.output.weight", "-o"], b"\x93NUMPY"),
        (["plan", DEMO, "-o"], b'{"format"'),
        (["validate", DEMO, "--junit"], b"<?xml"),
    ],
)
def test_a_pipe_or_standard_output_gets_just_what_a_file_would(tmp_path, words, start):
    run(*words, tmp_path / "file")
    wanted = (tmp_path / "file").read_bytes()
    assert wanted.startswith(start)
    with open(tmp_path / "redirected", "wb") as output:
        subprocess.run([SHARDKIT, *words, "/dev/stdout"], stdout=output, check=True)
    assert (tmp_path / "redirected").read_bytes() == wanted
    assert "error" in report(*words, "/dev/stdout", status=2)
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        run(*words, tmp_path / "pipe")
        assert (tmp_path / "pipe").is_fifo()
        assert pipe.read() == wanted


def test_a_large_index_is_read_as_python_reads_it_in_every_protocol(tmp_path):
    """Some MiB, so that the memo is scanned in parts and objects lie across pickle frames."""
    tensors = {f"w{n}": torch.empty(3, 70_000, device="meta") for n in range(200)}
    plans, index = checkpoints.plan(tensors, 200, 1)
    # Each rank's items pass through a pickle of their own in a real job, and so share no strings.
    items = [pickle.loads(pickle.dumps([item.index for item in plan.items])) for plan in plans]
    index.storage_data = {
        item: dcp.filesystem._StorageInfo(f"__{rank}_0.distcp", n * 2**25, 5000 + rank)
        for rank, of_rank in enumerate(items)
        for n, item in enumerate(of_rank)
    }
    wanted = {
        (item.fqn, *item.offset): (where.relative_path, where.offset, where.length)
        for item, where in index.storage_data.items()
    }
    for protocol, threads in [(2, 2), (4, 1), (5, 3)]:
        (tmp_path / ".metadata").write_bytes(pickle.dumps(index, protocol))
        assert (tmp_path / ".metadata").stat().st_size > 2**22
        shown = report("inspect", tmp_path, "--chunks", "--threads", threads, status=1)
        assert codes(shown["errors"]) == {"missing-file"}
        found = {
            (tensor["key"], *chunk["offsets"]): (chunk["file"], *chunk["bytes"].values())
            for tensor in shown["tensors"]
            for chunk in tensor["chunk_list"]
        }
        assert found == wanted


def test_a_plan_is_written_compared_validated_and_run(tmp_path):
    assert "would gain nothing" in run("plan", DEMO, "--world-size", 4).stdout
    assert report("plan", DEMO, "--world-size", 3, "-o", tmp_path / "plan.json")["gains"]
    reads = report(
        "plan", DEMO, "--world-size", 3, "--rank", 1, "--include", "model.output.weight"
    )["reads"]
    assert [(r["from_rank"], r["box"]["offsets"][0], r["box"]["sizes"][0]) for r in reads] == [
        (1, 13, 7),
        (2, 20, 6),
    ]
    run("validate", tmp_path / "plan.json", "--strict")
    run("reshard", DEMO, tmp_path / "out", "--plan", tmp_path / "plan.json")
    run("diff", tmp_path / "plan.json", tmp_path / "out")
    assert report("diff", DEMO, tmp_path / "plan.json", status=1)["changed_ranks"] == [0, 1, 2, 3]
    assert (
        "does not fit"
        in run("plan", fixture("good/zstd"), "--plan", tmp_path / "plan.json", status=2).stderr
    )
    plan = json.loads((tmp_path / "plan.json").read_text())
    plan["entries"][0]["chunks"].pop()
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert codes(report("validate", tmp_path / "plan.json", status=1)["findings"]) == {"gap"}


def test_a_plan_of_version_1_still_opens():
    assert report("inspect", ROOT / "tests/fuzz/seeds/plan/version-1.json")["world_size"] == 2


def test_plan_shows_flat_parameters_without_a_checkpoint():
    text = words(
        run(
            "plan",
            "--flat-params",
            ROOT / "tests/fuzz/seeds/flat_params/computed.json",
            "--world-size",
            2,
        )
    )
    assert "conv [2, 3, 2, 2] 0 0:8 8 conv [2, 3, 2, 2] 1 8:24 0" in text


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
    (tmp_path / "bad.json").write_text(json.dumps({"mesh": {"dp": 2}, "rules": [rule]}))
    error = run(
        "plan",
        DEMO,
        "--layout",
        tmp_path / "bad.json",
        "--include",
        "model.output.weight",
        status=2,
    ).stderr
    assert "bad.json" in error and cause in error


def test_a_layout_may_be_typed_on_windows(tmp_path):
    text = '// ours\r\n{"mesh": {"dp": 3}, "rules": [{"match": "x", "placements": ["R"]},\r\n'
    text += '{"match": "*", "placements": [" shard( -1 )"]}]}'
    (tmp_path / "layout.json").write_text(text, encoding="utf-8-sig")
    found = report("plan", DEMO, "--layout", tmp_path / "layout.json")
    assert (found["world_size"], codes(found["warnings"])) == (3, {"unmatched", "uneven-split"})


def test_diff_values_measures_errors_and_points_out_a_stale_file(tmp_path):
    old = torch.arange(1.0, 25).view(8, 3)
    new = old + 0.5
    new[4:6], new[7, 1] = old[4:6], 30
    a = checkpoints.save({"w": old, "gone": old}, tmp_path / "a", 2, dim=1)
    b = checkpoints.save({"w": new}, tmp_path / "b", 4)
    found = report("diff", a, b, "--values", status=1)
    gone, changed = found["differences"]
    assert (gone["kind"], changed["differing"], found["stale_files"]) == (
        "removed",
        18,
        ["__2_0.distcp"],
    )
    assert changed["max_absolute"] == {"error": 7, "at": [7, 1]}
    assert changed["max_relative"] == {"error": pytest.approx(1 / 3), "at": [0, 0]}
    run("diff", a, b, "--values", "--include", "w", "--atol", 7)
    run("diff", a, b, "--values", "--include", "w", "--atol", 6.9, status=1)
    half = checkpoints.save({"w": new.half()}, tmp_path / "half", 1)
    assert report("diff", b, half, "--values", status=1)["differences"][0]["kind"] == "dtype"
    run("diff", b, half, "--values", "--rtol", 0)


def test_objects_are_compared_by_value(tmp_path):
    for name, value in (("a", ({1: 2, 3: 4},)), ("b", ({3: 4, 1: 2},)), ("c", ({3: 5, 1: 2},))):
        torch.save(
            {"config": value}, tmp_path / f"{name}.pt", pickle_protocol=pickle.DEFAULT_PROTOCOL
        )
    run("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--values")
    run("diff", tmp_path / "a.pt", tmp_path / "c.pt", "--values", status=1)


def test_mistakes_get_a_suggestion_and_json_gets_a_document():
    assert "did you mean 'inspect'" in run("inpsect", DEMO, status=2).stderr
    assert "did you mean '--world-size'" in run("plan", DEMO, "--worldsize", 2, status=2).stderr
    assert "--memory takes a size" in run("inspect", DEMO, "--memory", "lots", status=2).stderr
    assert "no such file" in report("inspect", "nowhere", status=2)["error"]["message"]
    assert "CKPT is required" in report("inspect", status=2)["error"]["message"]


def test_a_closed_pipe_is_quiet_and_a_full_one_is_an_error():
    reader, writer = os.pipe()
    os.close(reader)
    assert (
        subprocess.run([SHARDKIT, "inspect", DEMO], stdout=writer, stderr=subprocess.PIPE).stderr
        == b""
    )
    os.close(writer)
    with open("/dev/full", "w") as full:
        assert (
            subprocess.run(
                [SHARDKIT, "inspect", DEMO], stdout=full, stderr=subprocess.PIPE
            ).returncode
            == 2
        )
