"""A step whose tensors are all sound may still lack what a job needs to resume from it."""

import json

import pytest
import torch
from harness import complaints, refusal, report, run
from safetensors.torch import save_file
from steps import copy, places, plain_step, said, saved


def sharded_model(path):
    path.mkdir(parents=True)
    files = {key: f"model-0000{n}-of-00002.safetensors" for n, key in enumerate("ab", start=1)}
    for key, name in files.items():
        save_file({key: torch.ones(2)}, path / name)
    (path / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    (path / "config.json").write_text("{}")
    return path


def adapter(path):
    path.mkdir(parents=True)
    save_file({"lora_A.weight": torch.ones(2)}, path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text("{}")
    return path


def deepspeed_trainer(path):
    return copy(saved("trainer-deepspeed") / "checkpoint-1", path)


def torch_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"w": torch.ones(2)}, folder / name)
    return folder


def passed_over_for(folder, newest_sound):
    done = run("latest", folder)
    assert done.stdout == f"{folder / newest_sound}\n"
    return done.stderr


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (sharded_model, "model.safetensors.index.json"),
        (sharded_model, "config.json"),
        (adapter, "adapter_config.json"),
        (deepspeed_trainer, "latest"),
        (deepspeed_trainer, "trainer_state.json"),
    ],
)
def test_a_step_without_a_needed_side_file_is_passed_over(tmp_path, make, name):
    old, new = make(tmp_path / "step-1"), make(tmp_path / "step-2")
    assert places(report("validate", new, "--against", old)["findings"], "missing-part") == []
    (new / name).unlink()
    assert f"error[missing-part] {name}" in passed_over_for(tmp_path, "step-1")
    assert report("latest", tmp_path, "--allow-partial")["path"] == str(new)
    assert places(report("validate", new, "--against", old)["findings"], "missing-part") == [name]


@pytest.mark.parametrize("tag", ["", "global_step7"])
def test_a_step_whose_own_pointer_leads_nowhere_is_passed_over(tmp_path, tag):
    deepspeed_trainer(tmp_path / "step-1")
    (deepspeed_trainer(tmp_path / "step-2") / "latest").write_text(tag)
    assert "a pointer that leads to its checkpoint" in passed_over_for(tmp_path, "step-1")


def test_a_model_in_one_file_needs_no_index(tmp_path):
    sharded_model(tmp_path / "step-1")
    (tmp_path / "step-2").mkdir()
    save_file({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "step-2/model.safetensors")
    (tmp_path / "step-2/config.json").write_text("{}")
    assert passed_over_for(tmp_path, "step-2") == ""


def test_a_conversion_need_not_have_the_side_files_of_its_source(tmp_path):
    model = sharded_model(tmp_path / "model")
    run("convert", model, tmp_path / "one.pt", "--to", "torch")
    assert report("validate", tmp_path / "one.pt", "--against", model)["findings"] == []


@pytest.mark.parametrize(
    ("others", "pattern", "newest_sound"),
    [
        ([], "model_rank_{}.pt", "step-1"),
        ([], "rank{}/weights.pt", "step-1"),
        (["model.pt"], "rng_rank{}.pt", "step-2"),
        (["model.pt"], "rank_{}.pt", "step-2"),
    ],
)
def test_the_last_ranks_file_is_needed_if_it_holds_shards(tmp_path, others, pattern, newest_sound):
    torch_files(tmp_path / "step-1", *others, *map(pattern.format, range(3)))
    torch_files(tmp_path / "step-2", *others, *map(pattern.format, range(2)))
    notes = passed_over_for(tmp_path, newest_sound)
    assert ("has 2 of these per-rank files" in notes) == (newest_sound == "step-1")
    # Two such steps in a row show that the job has gone on with fewer ranks.
    torch_files(tmp_path / "step-3", *others, *map(pattern.format, range(2)))
    assert "passed over" not in passed_over_for(tmp_path, "step-3")


@pytest.mark.parametrize("newest", ["model_30.pt", "optim_30.pt"])
def test_half_of_a_save_in_two_files_is_not_given_as_a_step(tmp_path, newest):
    torch_files(tmp_path, "model_10.pt", "optim_10.pt", "model_20.pt", "optim_20.pt", newest)
    assert f"'{newest}' in {tmp_path} has no file like" in refusal("latest", tmp_path)


@pytest.mark.parametrize("stray", ["optim_10.pt", "optimizer_best_20.pt", "optim_30.pt"])
def test_one_state_file_beside_the_steps_does_not_roll_the_run_back(tmp_path, stray):
    torch_files(tmp_path, "model_10.pt", "model_20.pt", "model_30.pt", stray)
    assert stray in passed_over_for(tmp_path, "model_30.pt")


def test_a_config_that_no_job_needs_does_not_roll_the_run_back(tmp_path):
    (adapter(tmp_path / "peft/step-1") / "config.json").write_text("{}")
    adapter(tmp_path / "peft/step-2")
    assert passed_over_for(tmp_path / "peft", "step-2") == ""

    for number in (1, 2, 3):
        plain_step(tmp_path / f"plain/step-{number}")
        sharded_model(tmp_path / f"plain/step-{number}/export")
    (tmp_path / "plain/step-1/config.json").write_text("{}")
    (tmp_path / "plain/step-3/export/config.json").unlink()
    assert passed_over_for(tmp_path / "plain", "step-3") == ""


@pytest.mark.parametrize("name", ["checkpoint-00200-of-00900.pt", "model-fold-01-of-05.pt"])
def test_a_count_of_steps_or_folds_is_no_count_of_files(tmp_path, name):
    assert report("validate", torch_files(tmp_path, name))["findings"] == []


def test_files_whose_names_count_them_must_all_be_there(tmp_path):
    step = torch_files(tmp_path, "model.pt", "optimizer-00001-of-00002.pt")
    found = report("validate", step, status=1)["findings"]
    assert said(found, "missing-file") == "the step has 1 of the 2 files that their names count"
    run("validate", torch_files(step, "optimizer-00002-of-00002.pt"), "--strict")


def test_a_pipelines_model_without_weights_is_named(tmp_path):
    for name in ("text_encoder", "vae"):
        sharded_model(tmp_path / name)
    (tmp_path / "unet").mkdir()
    (tmp_path / "unet/config.json").write_text("{}")
    assert complaints(tmp_path) == []
    (tmp_path / "model_index.json").write_text("{}")
    assert places(report("validate", tmp_path)["findings"], "missing-part") == ["unet"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("optimizer.bin", bytes(999)), ("random_states_0.pkl", b""), ("scheduler.bin", b"PK")],
)
def test_a_blank_file_under_one_of_accelerates_names_is_damage(tmp_path, name, content):
    step = sharded_model(tmp_path / "step")
    (step / name).write_bytes(content)
    [finding] = complaints(step, status=1)
    assert (finding["severity"], finding["file"]) == ("error", name)
    words = ("reshard", step, tmp_path / "out", "--world-size", 2)
    assert f"[{finding['code']}] {name}" in refusal(*words, status=1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokens.bin", bytes(999)),
        ("spiece.bin", b"x\n"),
        ("optimizer.pth.gz", b"\x1f\x8b\x08\x00"),
        ("ema.safetensors.zst", b"\x28\xb5\x2f\xfd"),
        ("last.ckpt.tmp", b""),
    ],
)
def test_raw_data_and_packed_weights_are_unread_and_no_damage(tmp_path, name, content):
    step = sharded_model(tmp_path / "step")
    (step / name).write_bytes(content)
    assert places(report("validate", step)["findings"], "unread") == [name]
