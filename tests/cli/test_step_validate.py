"""`shardkit validate` and `inspect` cover every part of a step."""

import json
import os
import shutil
from collections import OrderedDict

import checkpoints
import pytest
import torch
from harness import codes, complaints, fixture, refusal, report, run, single_spaced
from safetensors.torch import save_file
from steps import copy, dcp_steps, flip, piece_step, places, plain_step, said, saved, two_part_step


def findings(*words, status):
    return complaints(*words, status=status)


def test_a_step_with_no_main_part_is_validated_whole(tmp_path):
    step = two_part_step(tmp_path / "step")
    assert f"{step}: ok (5 parts; " in run("validate", step, "--finite").stdout
    flip(step / "optimizer_0/__1_0.distcp")
    assert places(findings(step, "--deep", status=1), "checksum") == ["optimizer_0/__1_0.distcp"]
    (step / "optimizer_0/.metadata").unlink()
    assert places(findings(step, status=1), "missing-metadata") == ["optimizer_0/.metadata"]


def test_nan_in_the_optimizer_file_is_found_and_placed(tmp_path):
    step = plain_step(tmp_path / "step", moment=float("nan"))
    [found] = [f for f in findings(step, "--finite", status=1) if f["code"] == "non-finite"]
    assert (found["file"], found["key"]) == ("optimizer.pt", "state.0.exp_avg")


def test_files_are_named_from_the_step(tmp_path):
    run_folder = copy(saved("verl-lora"), tmp_path / "run")
    os.truncate(run_folder / "global_step_1/data.pt", 300)
    found = report("validate", run_folder, status=1)
    assert found["path"] == f"{run_folder}/global_step_1/actor"
    assert found["step"] == f"{run_folder}/global_step_1"
    assert places(found["findings"], "truncated-file") == ["data.pt"]


def test_zero_inside_a_trainer_step_is_a_part_with_or_without_the_weights(tmp_path):
    lost = "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    assert places(
        findings(saved("trainer-deepspeed") / "checkpoint-2", status=1), "missing-file"
    ) == [lost]

    step = copy(saved("trainer-deepspeed") / "checkpoint-1", tmp_path / "step")
    (step / "model.safetensors").unlink()
    (step / "trainer_state.json").write_text("{")
    assert places(findings(step, status=1), "bad-metadata") == ["trainer_state.json"]


@pytest.mark.parametrize(
    "text",
    [
        '{"loss": NaN, "a": [Infinity, -Infinity], "b": 1e999}',
        '{"a": 1, "a": 2, "s": "\\ud800 NaN \\" \\\\"}',
        "[1, 2]\r\n",
        '{"a": 1,}',
        '{"a": 1} // comment',
        '{"a": nan}',
        '{"a": -NaN}',
        '{"a": 1Infinity}',
        '{"a": "tab\there"}',
        '{"a": 1}\0\0',
        '{"a": [1, 2',
        '{"a": "\\',
        "",
    ],
)
def test_a_json_file_is_sound_just_if_python_parses_it(tmp_path, text):
    step = plain_step(tmp_path / "step")
    (step / "trainer_state.json").write_text(text)
    try:
        json.loads(text)
        broken = []
    except ValueError:
        broken = ["trainer_state.json"]
    assert places(findings(step, status=len(broken)), "bad-metadata") == broken


def test_logs_and_the_files_of_editors_are_no_damage(tmp_path):
    step = plain_step(tmp_path / "step")
    (step / "log.json").write_text('{"step": 1}\n{"step": 2}\n')
    (step / "config.json").write_bytes(b"\xef\xbb\xbf{}")
    (step / "._config.json").write_bytes(b"\0\5\26\7")
    (step / "._optimizer.pt").write_bytes(b"\0\5\26\7")
    (step / ".vscode").mkdir()
    (step / ".vscode/settings.json").write_text("// comment")
    assert codes(findings(step, status=0)) == set()


def test_a_link_back_into_the_step_is_passed_over_and_a_bottomless_folder_is_not(tmp_path):
    dcp_steps(tmp_path, "step")
    (tmp_path / "step/loop").mkdir()
    (tmp_path / "step/loop/again").symlink_to("..")
    assert findings(tmp_path / "step", status=0) == []
    (tmp_path / "step" / ("deep/" * 20)).mkdir(parents=True)
    assert "is nested too deeply" in refusal("validate", tmp_path / "step")


def test_weights_under_a_name_for_training_state_are_weights(tmp_path):
    dcp_steps(tmp_path / "step", "train")
    assert findings(tmp_path / "step", status=0) == []


def test_what_no_reader_takes_is_named_and_is_not_called_ok(tmp_path):
    dcp_steps(tmp_path, "step")
    step = tmp_path / "step"
    shutil.copy(step / "__1_0.distcp", step / "__7_0.distcp")
    (step / "model.onnx").write_bytes(b"\x08\x07")
    (step / "tokens.bin").write_bytes(bytes(600) + b"raw")
    torch.jit.script(torch.nn.ReLU()).save(step / "scripted.pt")
    unread = places(findings(step, status=0), "unread")
    assert sorted(unread) == ["__7_0.distcp", "model.onnx", "scripted.pt", "tokens.bin"]
    assert f"{step}: no fault found" in run("validate", step).stdout


def test_a_copy_of_the_weights_that_their_library_passes_over_is_named_and_not_required(tmp_path):
    both, one = plain_step(tmp_path / "both"), plain_step(tmp_path / "one")
    torch.save({"w": torch.ones(4, 3)}, both / "pytorch_model.bin")
    assert places(findings(both, status=0), "unread") == ["pytorch_model.bin"]
    assert codes(findings(one, "--against", both, status=0)) == set()


def test_a_folder_that_a_writer_left_half_filled_is_unfinished(tmp_path):
    step = plain_step(tmp_path / "step")
    (step / ".shardkit-staging/commit").mkdir(parents=True)
    assert "died while it did" in said(findings(step, status=1), "missing-metadata")


def test_a_broken_link_is_named(tmp_path):
    step = plain_step(tmp_path / "step")
    (step / "optimizer.pt").unlink()
    (step / "optimizer.pt").symlink_to("not-fetched")
    assert places(findings(step, status=0), "unread") == ["optimizer.pt"]
    written = report("convert", step, tmp_path / "out", "--to", "hf")
    assert "optimizer.pt" in said(written["warnings"], "dropped")


def test_checkpoints_beside_a_pointer_are_checked_or_named(tmp_path):
    dcp_steps(tmp_path, "tag-1", "export")
    (tmp_path / "latest").write_text("tag-1")
    assert places(findings(tmp_path, status=0), "unread") == ["../export"]
    (tmp_path / "ema.pt").write_bytes(b"PK")
    assert places(findings(tmp_path, status=1), "truncated-file") == ["ema.pt"]


def test_the_numbered_components_of_a_pipeline_are_parts_and_no_steps(tmp_path):
    for name in ("text_encoder", "text_encoder_2", "text_encoder_3"):
        (tmp_path / name).mkdir()
        save_file({"w": torch.ones(2)}, tmp_path / name / "model.safetensors")
    assert "no fault found (3 parts; " in run("validate", tmp_path).stdout
    assert "is a checkpoint" in refusal("latest", tmp_path)


def test_a_step_of_training_state_alone_is_not_called_ok(tmp_path):
    step = two_part_step(tmp_path / "step")
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        shutil.rmtree(step / name)
    assert "none has the weights" in said(findings(step, status=1), "no-data")
    # Without a framework's sign, it may be a folder of state that was named by itself.
    (step / "trainer_state.json").unlink()
    assert "none has the weights" in said(findings(step, status=0), "no-data")


def test_a_torch_file_is_a_part_under_any_name(tmp_path):
    step = plain_step(tmp_path / "step")
    torch.save({"state": torch.ones(1000)}, step / "random_states_0.pkl")
    flip(step / "random_states_0.pkl")
    assert places(findings(step, "--deep", status=1), "checksum") == ["random_states_0.pkl"]


def test_a_folder_of_several_safetensors_files_is_a_step(tmp_path):
    for name in ("weights", "ema"):
        save_file({"w": torch.ones(40)}, tmp_path / f"{name}.safetensors")
    assert "no fault found (2 parts; " in run("validate", tmp_path).stdout


def test_a_part_without_data_gets_a_warning_and_one_of_objects_does_not(tmp_path):
    step = plain_step(tmp_path / "step")
    torch.save({"last_epoch": 1}, step / "scheduler.pt")
    torch.save({}, step / "nothing.pt")
    save_file({"a": torch.empty(0)}, step / "hollow.safetensors")
    (step / "optimizer_0").mkdir()
    found = findings(step, "--strict", status=1)
    assert sorted(places(found, "no-data")) == ["hollow.safetensors", "nothing.pt", "optimizer_0"]


def test_a_part_that_the_reference_has_must_be_there(tmp_path):
    whole = two_part_step(tmp_path / "whole")
    half = tmp_path / "half"
    copy(whole / "pytorch_model_fsdp_0", half / "pytorch_model_fsdp_0")
    missing = ["optimizer_0", "rng_state_0.pth", "rng_state_1.pth", "scheduler.pt"]
    missing.append("trainer_state.json")
    assert places(findings(half, "--against", whole, status=1), "missing-part") == missing
    lenient = findings(half, "--against", whole, "--allow-partial", status=0)
    assert places(lenient, "missing-part") == missing


def test_the_keys_of_each_part_are_held_against_its_match(tmp_path):
    old, new = two_part_step(tmp_path / "old"), two_part_step(tmp_path / "new")
    torch.save({"last_epoch": 2, "warmed_up": True}, old / "scheduler.pt")
    run("validate", new, "--against", old)
    shutil.rmtree(new / "optimizer_0")
    checkpoints.save({"optimizer.w.exp_avg": torch.rand(3, 3)}, new / "optimizer_0", 2)
    assert places(findings(new, "--against", old, status=1), "size-mismatch") == ["optimizer_0"]


def test_parts_match_with_step_numbers_aside(tmp_path):
    old = saved("trainer-deepspeed") / "checkpoint-1"
    new = copy(old, tmp_path / "checkpoint-9")
    (new / "global_step1").rename(new / "global_step9")
    (new / "latest").write_text("global_step9")
    assert "missing-part" not in codes(findings(new, "--against", old, status=0))


def test_pieces_must_match_in_count_and_per_rank_files_need_not(tmp_path):
    two, four = two_part_step(tmp_path / "two"), two_part_step(tmp_path / "four", world=4)
    found = findings(two, "--against", four, status=0)
    assert (
        said(found, "missing-part")
        == "the step has 2 of these per-rank files, and the reference has 4"
    )

    two, four = piece_step(tmp_path / "tp2", 2), piece_step(tmp_path / "tp4", 4)
    for step, reference in ((two, four), (four, two)):
        found = findings(step, "--against", reference, status=1)
        assert places(found, "missing-part") == ["consolidated.*.pth"]


def test_a_hole_among_pieces_is_damage_and_one_piece_is_not_the_model(tmp_path):
    step = piece_step(tmp_path / "step", 4)
    (step / "consolidated.01.pth").unlink()
    assert "none for rank 1" in said(findings(step, status=1), "missing-file")
    alone = findings(step / "consolidated.00.pth", status=0)
    assert places(alone, "unread") == ["consolidated.02.pth", "consolidated.03.pth"]


def test_a_universal_checkpoint_needs_the_weight_of_each_moment(tmp_path):
    (tmp_path / "zero/w").mkdir(parents=True)
    for name in ("exp_avg", "exp_avg_sq"):
        torch.save({"param": torch.ones(2)}, tmp_path / f"zero/w/{name}.pt")
    assert places(findings(tmp_path, status=1), "missing-file") == ["zero/w/fp32.pt"]


def test_the_files_of_one_sharded_model_are_not_called_damaged_one_by_one(tmp_path):
    for rank in range(2):
        source = fixture("good/verl_small") / f"model_world_size_2_rank_{rank}.pt"
        shutil.copy(source, tmp_path / f"model_rank_{rank}.pt")
    assert findings(tmp_path, status=0) == []
    dcp_steps(tmp_path, ".")
    assert places(findings(tmp_path, status=0), "unread") == ["model_rank_0.pt", "model_rank_1.pt"]


def test_files_of_other_hosts_are_hinted_at(tmp_path):
    dcp_steps(tmp_path, "step")
    (tmp_path / "step/.metadata").unlink()
    assert "other hosts" in run("validate", tmp_path / "step", status=1).stdout


def test_a_glob_is_unmatched_only_if_no_part_has_a_match(tmp_path):
    step = two_part_step(tmp_path / "step")
    found = findings(step, "--include", "optimizer.*", "--include", "typo.*", status=0)
    assert said(found, "unmatched") == "--include 'typo.*' matches no key"
    assert "leave no key" in refusal("validate", step, "--include", "typo.*")


def test_inspect_shows_the_weights_and_lists_the_parts(tmp_path):
    step = two_part_step(tmp_path / "step")
    shown = report("inspect", step)
    assert [tensor["key"] for tensor in shown["tensors"]] == ["model.w"]
    assert {part["name"]: part["format"] for part in shown["parts"]} == {
        "optimizer_0": "dcp",
        "pytorch_model_fsdp_0": "dcp",
        "rng_state_0.pth": "torch",
        "rng_state_1.pth": "torch",
        "scheduler.pt": "torch",
    }
    [scheduler] = [part for part in shown["parts"] if part["name"] == "scheduler.pt"]
    assert scheduler["bytes"] == (step / "scheduler.pt").stat().st_size
    assert "rng_state_{0..1}.pth" in single_spaced(run("inspect", step).stdout)


@pytest.mark.parametrize("case", ["megatron-legacy", "zero-pipeline"])
def test_pieces_are_listed_and_checked_but_not_joined(case):
    parts = report("inspect", saved(case))["parts"]
    assert len(parts) > 1
    assert all(part["piece"] for part in parts)
    assert f"({len(parts)} parts; read every byte)" in run("validate", saved(case), "--deep").stdout
    assert "model-parallel" in refusal("inspect", saved(case), "--digest")


@pytest.mark.parametrize("owner", ["tensor", "parameter", "dict"])
def test_a_tensor_that_is_an_attribute_is_named_by_each_job(tmp_path, owner):
    state = OrderedDict(tensor=torch.ones(2), parameter=torch.nn.Parameter(torch.ones(2)))
    state.get(owner, state).main = torch.full((3,), float("nan"))
    torch.save(state, tmp_path / "a.pt")
    assert "no fault found" in run("validate", tmp_path / "a.pt", "--finite").stdout
    flags = ["--to", "dcp", "--allow", "keyless"]
    written = report("convert", tmp_path / "a.pt", tmp_path / "b", *flags)
    compared = report("diff", tmp_path / "a.pt", tmp_path / "b", "--values", "--allow-partial")
    for warnings in (written["warnings"], compared["warnings"]):
        assert "it has tensors under no key" in said(warnings, "unread")
