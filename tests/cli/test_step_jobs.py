"""`shardkit diff`, `get`, `convert` and `reshard` on steps of several parts."""

import os

import checkpoints
import pytest
import torch
from harness import codes, digests, refusal, report, run, snapshot
from steps import (
    copy,
    dcp_steps,
    flip,
    left_out,
    piece_step,
    places,
    plain_step,
    said,
    saved,
    two_part_step,
)


def test_a_difference_names_its_part(tmp_path):
    a, b = plain_step(tmp_path / "a"), plain_step(tmp_path / "b", moment=0.25)
    [difference] = report("diff", a, b, "--values", status=1)["differences"]
    assert (difference["part"], difference["key"]) == ("optimizer.pt", "state.0.exp_avg")
    assert "optimizer.pt: state.0.exp_avg" in run("diff", a, b, "--values", status=1).stdout


def test_both_jobs_name_what_an_export_lacks_of_its_source(tmp_path):
    step = plain_step(tmp_path / "step")
    written = report("convert", step, tmp_path / "export", "--to", "hf")
    assert (said(written["warnings"], "dropped"), left_out(written)) == ("", {"optimizer.pt"})
    compared = report("diff", step, tmp_path / "export", "--values", "--allow-partial")
    assert said(compared["warnings"], "missing-part").endswith("has them: optimizer.pt")


def test_steps_with_no_matching_parts_cannot_be_compared(tmp_path):
    step = two_part_step(tmp_path / "step")
    assert "no parts match for the weights" in refusal("diff", step, plain_step(tmp_path / "other"))
    assert report("diff", step / "optimizer_0", step, "--values", "--allow-partial")["equal"]


def test_the_weights_are_compared_under_whatever_name_their_part_has(tmp_path):
    step = two_part_step(tmp_path / "step")
    run("convert", step, tmp_path / "export", "--to", "hf")
    assert report("diff", step, tmp_path / "export", "--values", "--allow-partial")["equal"]
    other = two_part_step(tmp_path / "other")
    (other / "pytorch_model_fsdp_0").rename(other / "model")
    differences = report("diff", step, other, "--values", status=1)["differences"]
    assert "pytorch_model_fsdp_0" in {difference["part"] for difference in differences}


def test_another_count_of_pieces_is_a_difference(tmp_path):
    two, four = piece_step(tmp_path / "two", 2), piece_step(tmp_path / "four", 4)
    [difference] = report("diff", two, four, status=1)["differences"]
    assert difference["message"] == "2 -> 4 model-parallel pieces"


def test_get_finds_the_part_that_has_the_key(tmp_path):
    for step in (two_part_step(tmp_path / "step"), saved("trainer") / "checkpoint-2"):
        wanted = torch.load(step / "scheduler.pt")["last_epoch"]
        assert report("get", step, "last_epoch")["value"] == wanted
    assert "did you mean 'model.w'" in refusal("get", tmp_path / "step", "model.v")
    assert "rng_state_{0..1}.pth" in refusal("get", tmp_path / "step", "cpu")


def test_convert_takes_the_weights_or_the_part_that_the_globs_ask_for(tmp_path):
    step = two_part_step(tmp_path / "step")
    written = report("convert", step, tmp_path / "w.safetensors", "--to", "safetensors")
    assert digests(tmp_path / "w.safetensors") == digests(step / "pytorch_model_fsdp_0")
    assert left_out(written) >= {"optimizer_0/.metadata", "scheduler.pt", "trainer_state.json"}
    run("convert", step, tmp_path / "o.safetensors", "--to", "safetensors", "--include", "optim*")
    assert digests(tmp_path / "o.safetensors") == digests(step / "optimizer_0")


def test_two_models_in_a_step_are_not_chosen_between(tmp_path):
    dcp_steps(tmp_path / "step", "actor", "critic")
    reason = refusal("convert", tmp_path / "step", tmp_path / "out", "--to", "hf")
    assert f"name one of {tmp_path}/step/actor, {tmp_path}/step/critic" in reason


@pytest.mark.parametrize("case", ["megatron-legacy", "zero-pipeline"])
def test_pieces_are_refused_as_model_parallel(tmp_path, case):
    for command, *flags in (["convert", "--to", "hf"], ["reshard", "--world-size", 2]):
        reason = refusal(command, saved(case), tmp_path / "out", *flags)
        assert "model-parallel pieces" in reason
        assert "name one of" not in reason
    assert list(tmp_path.iterdir()) == []


def test_each_part_of_a_step_is_resharded_or_copied(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "new/out"
    written = report("reshard", step, out, "--world-size", 3)
    for part in ("pytorch_model_fsdp_0", "optimizer_0"):
        [entry] = checkpoints.read_index(out / part).state_dict_metadata.values()
        assert len(entry.chunks) == 3
        [before], [after] = (checkpoints.load(side / part).values() for side in (step, out))
        assert torch.equal(before, after)
    copied = {name: digest for name, digest in snapshot(step).items() if "/" not in name}
    copied["rng_state_2.pth"] = copied["rng_state_0.pth"]
    assert {name: digest for name, digest in snapshot(out).items() if "/" not in name} == copied
    assert {file["name"] for file in written["files"]} == set(snapshot(out))
    assert "per-rank-state" not in codes(written["warnings"])
    assert "dropped" not in codes(written["warnings"])

    run("reshard", step, out, "--world-size", 4, "--force")
    run("reshard", step, tmp_path / "alike", "--like", out)
    assert report("diff", out, tmp_path / "alike")["equal"]


def test_a_step_that_is_only_copied_is_not_said_to_have_no_tensors(tmp_path):
    step = plain_step(tmp_path / "step")
    done = run("reshard", step, tmp_path / "out", "--world-size", 3, "--keep-format")
    assert "the layout changes none of these" in done.stderr
    assert done.stdout.startswith("wrote") and "0 tensors" not in done.stdout
    assert snapshot(tmp_path / "out") == snapshot(step)


def test_a_part_inside_another_is_resharded_once(tmp_path):
    dcp_steps(tmp_path, "step", "step/optimizer")
    (tmp_path / "step/optimizer/notes.txt").write_text("kept")
    run("reshard", tmp_path / "step", tmp_path / "out", "--world-size", 4)
    for part in ("out", "out/optimizer"):
        assert len(checkpoints.read_index(tmp_path / part).state_dict_metadata["w"].chunks) == 4
    assert (tmp_path / "out/optimizer/notes.txt").read_text() == "kept"


def test_a_part_that_the_globs_empty_is_left_out_by_name(tmp_path):
    step = two_part_step(tmp_path / "step")
    written = report(
        "reshard", step, tmp_path / "out", "--world-size", 3, "--exclude", "optimizer.*"
    )
    assert {name.split("/")[0] for name in left_out(written)} == {"optimizer_0"}
    assert not (tmp_path / "out/optimizer_0").exists()


@pytest.mark.parametrize("name", ["optimizer_0/__1_0.distcp", "rng_state_1.pth"])
def test_damage_in_any_part_stops_the_whole_step(tmp_path, name):
    step = two_part_step(tmp_path / "step")
    flip(step / name)
    refused = report("reshard", step, tmp_path / "out", "--world-size", 3, status=1)
    assert places(refused["error"]["findings"], "checksum") == [name]
    assert os.listdir(tmp_path) == ["step"]


def test_a_damaged_side_file_stops_only_a_writer_that_would_copy_it(tmp_path):
    step = copy(saved("lightning"), tmp_path / "step")
    torch.save({"buffer": torch.ones(50_000)}, step / "trainer.pt")
    flip(step / "trainer.pt")
    refused = report("reshard", step, tmp_path / "out", "--world-size", 3, status=1)
    assert places(refused["error"]["findings"], "checksum") == ["trainer.pt"]
    run("convert", step, tmp_path / "one.pt", "--to", "torch", "--allow", "lost-state")
