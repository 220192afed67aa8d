"""What `shardkit diff` calls equal is so in every part, replica and file."""

import shutil

import checkpoints
import pytest
import torch
import torch.distributed.tensor  # Lets torch.load make DTensors.
from harness import FIXTURES, fixture, refusal, report, run
from steps import copy, flip, plain_step, said, two_part_step

VERL = FIXTURES / "ranks/verl-fsdp2-flat/ckpt"


def differences(*words):
    found = report("diff", *words, status=1)["differences"]
    return [(one["kind"], one.get("file") or one["key"] or one["part"]) for one in found]


def edit(file, change):
    content = torch.load(file, weights_only=False)
    change(content)
    torch.save(content, file)


@pytest.fixture
def twins(tmp_path):
    step = two_part_step(tmp_path / "a")
    return step, copy(step, tmp_path / "b")


def test_equal_layouts_lead_on_to_the_values(tmp_path):
    zeros = checkpoints.save({"w": torch.zeros(8, 4)}, tmp_path / "zeros", 2)
    ones = checkpoints.save({"w": torch.ones(8, 4)}, tmp_path / "ones", 2)
    assert differences(zeros, ones) == [("values", "w")]
    assert run("diff", zeros, ones, "--metadata-only").stdout == "equal: 1 key, by layout\n"
    assert "--metadata-only" in refusal("diff", zeros, ones, "--metadata-only", "--values")


def test_other_layouts_end_the_comparison(tmp_path):
    a = checkpoints.save({"w": torch.zeros(8, 4)}, tmp_path / "a", 2)
    b = checkpoints.save({"w": torch.ones(8, 4)}, tmp_path / "b", 4)
    assert report("diff", a, b, status=1)["compared"] == ["layout"]


def test_equal_sound_steps_get_one_line(twins):
    done = run("diff", *twins)
    assert (done.stdout, done.stderr) == ("equal: 5 keys of 5 parts, by layout and value\n", "")


@pytest.mark.parametrize("level", [(), ("--values",), ("--metadata-only",)])
def test_a_part_that_one_side_lacks_is_a_difference(twins, level):
    a, b = twins
    shutil.rmtree(b / "optimizer_0")
    assert differences(a, b, *level) == [("removed", "optimizer_0")]
    assert differences(b, a, *level) == [("added", "optimizer_0")]
    allowed = report("diff", a, b, *level, "--allow-partial")
    assert said(allowed["warnings"], "missing-part").endswith("has them: optimizer_0")


def test_a_lone_part_counts_only_if_a_key_of_it_is_selected(twins):
    a, b = twins
    shutil.rmtree(b / "optimizer_0")
    assert report("diff", a, b, "--include", "model.*")["warnings"] == []
    assert report("diff", a, b, "--exclude", "optimizer.*")["warnings"] == []
    assert differences(a, b, "--include", "optimizer.*") == [("removed", "optimizer_0")]
    assert differences(a, b, "--exclude", "model.*") == [("removed", "optimizer_0")]


def test_a_series_of_per_rank_files_is_one_part(twins):
    a, b = twins
    (b / "rng_state_0.pth").unlink()
    assert differences(a, b) == [("removed", "rng_state_*.pth")]
    edit(b / "rng_state_1.pth", lambda state: state["cpu"].add_(1))
    assert differences(a, b, "--allow-partial") == [("values", "cpu")]
    (b / "rng_state_1.pth").unlink()
    assert differences(a, b) == [("removed", "rng_state_*.pth")]


def test_a_job_of_fewer_ranks_has_fewer_random_states(tmp_path):
    four = two_part_step(tmp_path / "four", 4)
    run("reshard", four, tmp_path / "two", "--world-size", 2)
    for rank in (2, 3):
        (tmp_path / f"two/rng_state_{rank}.pth").unlink(missing_ok=True)
    warnings = report("diff", four, tmp_path / "two", "--values")["warnings"]
    assert "no such ranks: rng_state_{2..3}.pth" in said(warnings, "missing-part")


def test_side_files_are_named_and_change_no_exit_status(twins):
    a, b = twins
    (b / "trainer_state.json").write_text('{"global_step": 2}')
    (a / "notes.txt").write_text("a")
    (b / "log.txt").write_text("b")
    assert run("diff", a, b).stdout.splitlines()[1:] == [
        "side files that differ: trainer_state.json",
        "side files that only the first has: notes.txt",
        "side files that only the second has: log.txt",
    ]
    assert report("diff", a, b)["side_files"] == [
        {"name": "log.txt", "kind": "added"},
        {"name": "notes.txt", "kind": "removed"},
        {"name": "trainer_state.json", "kind": "bytes"},
    ]


@pytest.mark.parametrize("name", ["ema.bin", ".ema.pt", "pytorch_model_fsdp_0/__7_0.distcp"])
def test_a_file_that_cannot_be_read_is_compared_by_its_bytes(twins, name):
    a, b = twins
    (a / name).write_bytes(b"in no known format")
    assert differences(a, b, "--values") == [("removed", name)]
    assert report("diff", a, b, "--values", "--allow-partial")["warnings"] != []
    (b / name).write_bytes(b"in no known format")
    assert "and 1 other file, by value" in run("diff", a, b, "--values").stdout
    flip(b / name)
    assert differences(a, b, "--values", "--allow-partial") == [("bytes", name)]


def test_a_part_that_cannot_be_read_is_compared_by_its_bytes(twins, tmp_path):
    a, b = twins
    for step in twins:
        torch.save({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, step / "extra.pt")
    document = tmp_path / "digests.json"
    document.write_text(run("inspect", a, "--digest", "--json").stdout)
    for side in (a, document):
        assert "and 1 other file" in run("diff", side, b).stdout
    torch.save({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}}, b / "extra.pt")
    for side in (a, document):
        assert differences(side, b) == [("bytes", "extra.pt")]
    torch.save({"a.b": torch.ones(1)}, b / "extra.pt")
    assert "cannot read" in refusal("diff", a, b, "--allow-partial")


def test_tensors_under_no_key_are_not_passed_over(tmp_path):
    for name, value in (("a.pt", 1.0), ("same.pt", 1.0), ("other.pt", 2.0)):
        weight = torch.ones(2)
        weight.main = torch.full((3,), value)
        with open(tmp_path / name, "wb") as file:
            torch.save({"w": weight}, file)
    torch.save({"w": torch.ones(2)}, tmp_path / "plain.pt")
    assert report("diff", tmp_path / "a.pt", tmp_path / "same.pt")["warnings"] == []
    assert ("bytes", "a.pt") in differences(tmp_path / "a.pt", tmp_path / "other.pt")
    assert differences(tmp_path / "a.pt", tmp_path / "plain.pt") == [("removed", "a.pt")]


def test_weights_that_are_a_link_to_nothing_are_not_equal(twins):
    for step in twins:
        (step / "ema.safetensors").symlink_to("gone")
    assert "ema.safetensors is a link to nothing" in refusal("diff", *twins)


def test_what_lies_beside_the_pointer_of_a_run_counts(tmp_path):
    for name in ("a", "b"):
        plain_step(tmp_path / name / "step-2")
        (tmp_path / name / "latest").write_text("step-2")
    plain_step(tmp_path / "a/step-1")
    warnings = report("diff", tmp_path / "a", tmp_path / "b")["warnings"]
    assert "not the other steps of its run: step-1" in said(warnings, "missing-part")
    (tmp_path / "a/final").mkdir()
    torch.save({"w": torch.ones(2)}, tmp_path / "a/final/model.pt")
    assert differences(tmp_path / "a", tmp_path / "b") == [("removed", "../final/model.pt")]


def with_odd_replica(target, value):
    """Rank 3 holds a replica of rank 1's rows."""
    run("reshard", VERL, target, "--mesh", "ddp=2,fsdp=2")
    if value is not None:
        file = target / "model_world_size_4_rank_3.pt"
        edit(file, lambda model: model["embed.weight"]._local_tensor.fill_(value))
    return target


def test_unequal_replicas_are_a_difference(tmp_path):
    sound = with_odd_replica(tmp_path / "sound", None)
    odd, other = with_odd_replica(tmp_path / "odd", 1), with_odd_replica(tmp_path / "other", 2)
    for pair in ((sound, odd), (odd, sound), (odd, other)):
        assert differences(*pair, "--values") == [("replicas", "model.embed.weight")]
    assert report("diff", odd, copy(odd, tmp_path / "copy"))["equal"]

    for step in (sound, odd):
        step.with_suffix(".json").write_text(run("inspect", step, "--digest", "--json").stdout)
    assert differences(tmp_path / "odd.json", sound) == [("replicas", "model.embed.weight")]
    assert differences(tmp_path / "sound.json", odd) == [("replicas", "model.embed.weight")]
    assert report("diff", tmp_path / "odd.json", odd)["equal"]


def test_the_own_files_of_ranks_are_compared_in_any_format(tmp_path):
    name = "extra_state_world_size_4_rank_1.pt"
    changed = copy(VERL, tmp_path / "changed")
    edit(changed / name, lambda state: state.update(more=1))
    assert differences(VERL, changed) == [("bytes", name)]
    run("convert", VERL, tmp_path / "dcp", "--to", "dcp")
    assert report("diff", VERL, tmp_path / "dcp", "--values")["warnings"] == []
    assert differences(changed, tmp_path / "dcp", "--values") == [("bytes", name)]
    run("reshard", VERL, tmp_path / "two", "--world-size", 2)
    assert report("diff", VERL, tmp_path / "two", "--values")["equal"]
    assert differences(changed, tmp_path / "two", "--values") == [("bytes", name)]
    for file in changed.glob("extra_state*"):
        file.unlink()
    assert {kind for kind, _ in differences(VERL, changed)} == {"removed"}


def test_the_working_weights_of_zero_are_compared_and_checked(tmp_path):
    source = fixture("zero/stage2-sgd")
    changed = copy(source, tmp_path / "changed")
    [file] = changed.rglob("*model_states.pt")
    edit(file, lambda content: next(iter(content["module"].values())).add_(1))
    assert differences(source, changed) == [("values", file.name)]
