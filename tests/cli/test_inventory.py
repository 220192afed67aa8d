"""A path is listed once, and what each file is comes from its contents and the profiles."""

import json
import os
from collections import Counter

import checkpoints
import pytest
import torch
from harness import BUILD, DEMO, digests, fixture, refusal, report, run, snapshot
from steps import dcp_steps, saved, two_part_step

SOURCES = {
    "dcp": DEMO,
    "own names": fixture("ranks/own-names-tp"),
    "torch_checkpointing": fixture("ranks/torch-checkpointing-tp"),
    "zero": fixture("zero/stage3-sub-groups"),
    "verl": saved("verl-lora"),
    "accelerate": saved("accelerate"),
    "trainer": saved("trainer-deepspeed") / "checkpoint-1",
    "hub": fixture("good/hf_index"),
}


def calls_beneath(source, log, *words):
    """How often the program opens each file of the source, and lists each folder."""
    env = {"LD_PRELOAD": str(BUILD / "tests/liblogged-opens.so"), "OPEN_LOG": str(log)}
    env["ASAN_OPTIONS"] = "verify_asan_link_order=0:exitcode=86"
    run(*words, env=os.environ | env)
    calls = [line.split(" ", 1) for line in log.read_text().splitlines()]
    return [
        Counter(path for verb, path in calls if verb == kind and path.startswith(str(source)))
        for kind in ("open", "list")
    ]


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
@pytest.mark.parametrize(
    "command", ["inspect", "validate --deep", "convert --to torch --allow lost-state"]
)
def test_a_command_lists_each_folder_once_and_opens_each_file_once(tmp_path, source, command):
    name, *flags = command.split()
    target = [tmp_path / "out.pt"] if name == "convert" else []
    opened, listed = calls_beneath(source, tmp_path / "log", name, source, *target, *flags)
    assert set(opened.values()) == {1}
    # A writer looks once more before its commit, to prove that the step has not changed.
    assert max(listed.values()) == (2 if target else 1)


@pytest.mark.parametrize("stem", ["partial_fc-step", "lstmp-step", "temp0_step", "attempt"])
def test_an_innocent_name_marks_no_unfinished_save(tmp_path, stem):
    dcp_steps(tmp_path, f"{stem}-100", f"{stem}-200")
    assert report("latest", tmp_path)["path"] == f"{tmp_path}/{stem}-200"


@pytest.mark.parametrize(
    "name", ["step-3.tmp", "tmp_step-3", "partial-step-3", "step-3_incomplete"]
)
def test_a_word_marks_an_unfinished_save_where_the_other_steps_lack_it(tmp_path, name):
    dcp_steps(tmp_path, "step-1", "step-2", name)
    found = report("latest", tmp_path)
    assert found["path"] == f"{tmp_path}/step-2"
    assert "has not finished" in found["passed_over"][0]["finding"]["message"]


def test_no_network_is_chosen_by_a_piece_of_its_name(tmp_path):
    (tmp_path / "gan").mkdir()
    for name in ("upscaler.pt", "discriminator.pt"):
        torch.save({"w": torch.ones(2)}, tmp_path / "gan" / name)
    reason = refusal("convert", tmp_path / "gan", tmp_path / "out", "--to", "safetensors")
    assert "name one of" in reason


def test_inspect_marks_the_weights_and_names_the_framework_and_the_roles(tmp_path):
    step = two_part_step(tmp_path / "step")
    shown = report("inspect", step)
    assert [part["name"] for part in shown["parts"] if part["main"]] == ["pytorch_model_fsdp_0"]
    assert shown["framework"] == "transformers' Trainer"
    assert [tensor["role"] for tensor in shown["tensors"]] == ["weight"]
    assert report("inspect", step / "optimizer_0")["tensors"][0]["role"] == "optimizer_state"


KILN = {
    "version": 1,
    "name": "Kiln",
    "recognized_by": ["kiln.toml"],
    "pointers": [{"file": "NEWEST", "step": "firing_####"}],
    "needs": ["kiln.toml"],
    "names": {"optimizer": ["moments*"], "marker": ["COOLED"]},
}


def with_profile(folder, text):
    (folder / "kiln.json").write_text(text)
    return {"env": os.environ | {"SHARDKIT_FRAMEWORKS": str(folder / "kiln.json")}}


@pytest.fixture
def kiln(tmp_path):
    """A run of a framework that no built-in profile knows."""
    for number in (5, 10):
        step = tmp_path / f"run/firing_{number:04}"
        checkpoints.save({"w": torch.rand(6, 2)}, step / "clay", 2)
        checkpoints.save({"m": torch.rand(6, 2)}, step / "moments", 2)
        (step / "kiln.toml").write_text("heat = 1200")
        (step / "COOLED").touch()
    (tmp_path / "run/NEWEST").write_text("10\n")
    return tmp_path / "run"


def test_a_new_framework_needs_one_profile(tmp_path, kiln):
    newest, out = kiln / "firing_0010", tmp_path / "out"
    assert "holds 2 steps" in refusal("reshard", kiln, out, "--world-size", 3)
    assert "name one of" in refusal("convert", newest, out, "--to", "safetensors")

    taught = with_profile(tmp_path, json.dumps(KILN))
    assert report("inspect", kiln, **taught)["framework"] == "Kiln"
    run("reshard", kiln, out, "--world-size", 3, **taught)
    assert (out / "NEWEST").read_text() == "10"
    assert {"firing_0010/COOLED", "firing_0010/moments/__2_0.distcp"} <= set(snapshot(out))
    run("convert", kiln, tmp_path / "w.safetensors", "--to", "safetensors", **taught)
    assert digests(tmp_path / "w.safetensors") == digests(newest / "clay")


@pytest.mark.parametrize("lost", ["COOLED", "kiln.toml"])
def test_a_profile_says_what_a_step_cannot_do_without(tmp_path, kiln, lost):
    (kiln / "firing_0010" / lost).unlink()
    assert report("latest", kiln)["path"].endswith("firing_0010")
    found = report("latest", kiln, **with_profile(tmp_path, json.dumps(KILN)))
    assert found["path"].endswith("firing_0005")
    assert found["passed_over"][0]["finding"]["file"] == lost


def test_a_profile_may_be_typed_on_windows(tmp_path, kiln):
    text = "\ufeff// ours\r\n" + json.dumps(KILN, indent=2).replace("\n", "\r\n")
    assert report("inspect", kiln, **with_profile(tmp_path, text))["framework"] == "Kiln"


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"version": 2}, "reads version 1"),
        ({"pointer": []}, "did you mean 'pointers'"),
        ({"names": {"optimiser": ["x"]}}, "did you mean 'optimizer'"),
        ({"needs": "kiln.toml"}, "'needs'"),
        ({"pointers": [{"file": "../NEWEST"}]}, "must be one name"),
        ({"pointers": [{"file": "NEWEST", "step": "a#_b#"}]}, "one run of '#'"),
        ({"resume_blockers": [{"keys": "a", "code": "oops", "message": ""}]}, "no finding code"),
    ],
)
def test_a_bad_profile_names_the_file_and_the_cause(tmp_path, change, reason):
    said = refusal("inspect", DEMO, **with_profile(tmp_path, json.dumps(KILN | change)))
    assert "kiln.json" in said
    assert reason in said
