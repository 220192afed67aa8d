"""`reshard` writes what the job would have saved, and `plan` is the same job stopped short."""

import json
import os
import subprocess

import checkpoints
import pytest
import torch
from harness import (
    DEMO,
    FIXTURES,
    SHARDKIT,
    cases,
    codes,
    digests,
    fixture,
    losses,
    refusal,
    report,
    run,
    snapshot,
)
from safetensors.torch import save_file
from steps import copy, dcp_steps, plain_step, said, saved, two_part_step

LAYOUT = '{"mesh": {"dp": 3}, "rules": [{"match": "*", "placements": ["Shard(0)"]}]}'


def actions(document):
    return {action["file"]: action["action"] for action in document["actions"]}


def test_a_zero_run_stays_a_zero_run(tmp_path):
    source, out = FIXTURES / "zero/stage2-sgd/ckpt", tmp_path / "out"
    run("reshard", source, out, "--world-size", 2)
    tag = (source / "latest").read_text()
    assert (out / "latest").read_text() == tag
    assert len(list((out / tag).glob("*_optim_states.pt"))) == 2
    run("reshard", source / tag, tmp_path / "step", "--world-size", 2)
    assert snapshot(tmp_path / "step") == snapshot(out / tag)


def test_a_megatron_run_gets_both_trackers_and_only_the_newest_step(tmp_path):
    source, out = tmp_path / "work/run", tmp_path / "out"
    dcp_steps(source, "iter_0000005", "iter_0000010")
    torch.save({"step": 10}, source / "iter_0000010/train_state.pt")
    torch.save({"step": 10}, source / "latest_train_state.pt")
    (source / "latest_checkpointed_iteration.txt").write_text("\ufeff10\r\n")
    written = report("reshard", tmp_path / "work", out, "--world-size", 3)
    assert (out / "run/latest_checkpointed_iteration.txt").read_text() == "10"
    assert torch.load(out / "run/latest_train_state.pt") == {"step": 10}
    assert [step.name for step in (out / "run").glob("iter_*")] == ["iter_0000010"]
    assert written["warnings"] == []
    assert actions(written)["../iter_0000005"] == "leave_out"


def test_megatrons_train_state_overrides_its_text_tracker(tmp_path):
    source, out = tmp_path / "run", tmp_path / "out"
    dcp_steps(source, "iter_0000005", "iter_0000010", "release")
    (source / "latest_checkpointed_iteration.txt").write_text("5")
    state = source / "latest_train_state.pt"
    for is_release, step in ((True, "release"), (False, "iter_0000010")):
        torch.save({"step": torch.tensor(10), "release": torch.tensor(is_release)}, state)
        assert report("validate", source)["step"] == str(source / step)
    run("reshard", source, out, "--world-size", 3)
    assert report("validate", out)["step"] == str(out / "iter_0000010")
    state.write_bytes(state.read_bytes()[:100])
    assert "latest_train_state.pt should name a step" in refusal("validate", source)


def test_pointers_of_two_frameworks_must_agree(tmp_path):
    dcp_steps(source := tmp_path / "run", "iter_0000010", "iter_0000020")
    (source / "latest_checkpointed_iteration.txt").write_text("20")
    (source / "latest").symlink_to("iter_0000010")
    words = "reshard", source, tmp_path / "out", "--world-size", 3
    assert "the one that is stale" in refusal(*words)
    (source / "latest_checkpointed_iteration.txt").write_text("10")
    run(*words)
    assert (tmp_path / "out/latest_checkpointed_iteration.txt").read_text() == "10"


@pytest.mark.parametrize("state", ["scheduler.pt", "optim/state.pt"])
def test_state_above_an_engines_pointer_is_part_of_the_step(tmp_path, state):
    step = tmp_path / "step"
    copy(FIXTURES / "zero/stage2-sgd/ckpt", step / "engine")
    (step / state).parent.mkdir(exist_ok=True)
    torch.save({"last_epoch": 3}, step / state)
    run("reshard", step, tmp_path / "out", "--world-size", 2)
    assert {"engine/latest", state} <= set(snapshot(tmp_path / "out"))
    (step / "engine/global_step1").mkdir()
    left = losses("reshard", step, tmp_path / "run", "--world-size", 2)["lost-state"]
    assert left.endswith(f"../../{state.split('/')[0]}\n")


def test_a_plan_of_flat_parameters_as_they_are_stored_can_be_run(tmp_path):
    source = fixture("ecosystem/fsdp1-local-dcp-origparams-w4")
    flags = "--flat-params", source.parent / "flat_params.json"
    run("plan", source, *flags, "-o", tmp_path / "plan.json")
    run("reshard", source, tmp_path / "out", *flags, "--plan", tmp_path / "plan.json")
    assert report("diff", source, tmp_path / "out", "--values", *flags)["equal"]


def test_force_replaces_a_run_of_one_older_step_and_no_longer_one(tmp_path):
    source, out = tmp_path / "run", tmp_path / "out"
    words = "reshard", source, out, "--world-size", 3, "--force"
    for step in ("step-5", "step-6"):
        dcp_steps(source, step)
        (source / "latest").write_text(step)
        run(*words)
        assert sorted(os.listdir(out)) == ["latest", step]
    save_file({"w": torch.ones(2)}, out / "model.safetensors")
    assert "holds 'model.safetensors'" in refusal(*words)
    (out / "model.safetensors").unlink()
    dcp_steps(out, "step-4")
    assert "holds 'step-4'" in refusal(*words)


def test_force_lets_no_folder_of_several_steps_stand_for_another(tmp_path):
    for folder, newest in (("a", "step-30"), ("b", "step-99")):
        dcp_steps(tmp_path / folder, "step-2", newest)
        (tmp_path / folder / "latest").write_text(newest)
    save_file({"w": torch.ones(2)}, tmp_path / "a/model.safetensors")
    words = "reshard", tmp_path / "a", tmp_path / "b", "--world-size", 3, "--force"
    assert "holds 'step-99'" in refusal(*words)


def test_a_runs_own_files_keep_their_modes(tmp_path):
    source = copy(FIXTURES / "zero/stage2-sgd/ckpt", tmp_path / "run")
    (source / "zero_to_fp32.py").write_text("pass")
    for name in ("latest", "zero_to_fp32.py"):
        (source / name).chmod(0o600)
    run("reshard", source, tmp_path / "out", "--world-size", 2)
    for name in ("latest", "zero_to_fp32.py"):
        assert (tmp_path / "out" / name).stat().st_mode & 0o777 == 0o600


def test_a_models_weights_in_their_authors_format_stay_behind(tmp_path):
    (model := tmp_path / "model/original").mkdir(parents=True)
    (model / "consolidated.00.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    save_file({"w": torch.ones(4)}, model.parent / "model.safetensors")
    (model.parent / "pytorch_model.bin").symlink_to("not-fetched")
    written = report("convert", model.parent, tmp_path / "out", "--to", "dcp")
    assert actions(written)["original/consolidated.00.pth"] == "leave_out"
    assert said(written["warnings"], "dropped").endswith("left out: pytorch_model.bin")


@pytest.mark.parametrize("name", ["optimizer_0", "scheduler.pt"])
def test_a_part_behind_a_broken_link_is_not_left_out(tmp_path, name):
    dcp_steps(step := tmp_path / "step", "model")
    (step / "logs").symlink_to("nowhere")
    run("reshard", step, tmp_path / "sound", "--world-size", 3)
    (step / name).symlink_to("nowhere")
    reason = refusal("reshard", step, tmp_path / "out", "--world-size", 3)
    assert f"{name} is a link to nothing" in reason


def test_what_a_step_lacks_is_said_of_its_mirror(tmp_path):
    dcp_steps(step := tmp_path / "step", "model")
    (step / "optimizer").mkdir()
    written = report("reshard", step, tmp_path / "out", "--world-size", 3)
    assert said(written["warnings"], "no-data") == "the folder holds no files"


ADAM = {"state": {0: {"m": torch.ones(3)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def test_an_optimizer_is_known_by_its_contents(tmp_path):
    step = plain_step(tmp_path / "step")
    (step / "optimizer.pt").unlink()
    torch.save(ADAM, step / "recipe.pt")
    run("reshard", step, tmp_path / "out", "--world-size", 4)
    assert snapshot(tmp_path / "out") == snapshot(step)
    for rank in range(2):
        torch.save(ADAM, step / f"zero_rank{rank}.pt")
    assert "zero_rank{0..1}.pt" in refusal("reshard", step, tmp_path / "no", "--world-size", 4)


def test_a_step_that_has_no_ranks_cannot_be_compressed(tmp_path):
    step = plain_step(tmp_path / "step")
    reason = refusal("reshard", step, tmp_path / "out", "--world-size", 2, "--compress", "zstd")
    assert "none would be compressed" in reason


@pytest.mark.parametrize("way", ["step2", "../run/step2", "{}/run/step2"])
def test_a_pointer_that_is_a_link_stays_one(tmp_path, way):
    dcp_steps(tmp_path / "run", "step1", "step2")
    (tmp_path / "run/latest").symlink_to(way.format(tmp_path))
    for _ in range(2):
        run("reshard", tmp_path / "run", tmp_path / "out", "--world-size", 3, "--force")
        assert os.readlink(tmp_path / "out/latest") == "step2"
    assert digests(tmp_path / "out/latest") == digests(tmp_path / "run/step2")


@pytest.mark.parametrize("beside", [[], ["ema"]])
def test_a_step_keeps_its_shape_whatever_lies_beside_it(tmp_path, beside):
    step, out = tmp_path / "step", tmp_path / "out"
    dcp_steps(step, "model", *beside)
    torch.save({"state": {0: {"exp_avg": torch.rand(4, 3)}}}, step / "optimizer.pt")
    written = report("reshard", step, out, "--world-size", 4)
    assert len(checkpoints.read_index(out / "model").state_dict_metadata["w"].chunks) == 4
    assert snapshot(out)["optimizer.pt"] == snapshot(step)["optimizer.pt"]
    assert actions(written)["optimizer.pt"] == "copy"


def test_only_weights_become_dcp(tmp_path):
    step = plain_step(tmp_path / "step")
    run("reshard", step, tmp_path / "trained", "--world-size", 2)
    assert snapshot(tmp_path / "trained") == snapshot(step)

    (step / "optimizer.pt").unlink()
    written = report("reshard", step, tmp_path / "weights", "--world-size", 2)
    assert (written["format"], "format-changed" in codes(written["warnings"])) == ("dcp", True)
    run("reshard", step, tmp_path / "kept", "--world-size", 2, "--keep-format")
    assert snapshot(tmp_path / "kept") == snapshot(step)


def test_a_step_whose_one_file_has_the_optimizer_too_is_copied(tmp_path):
    step = tmp_path / "step"
    step.mkdir()
    torch.save({"net": {"w": torch.ones(3)}, "opt": ADAM}, step / "all.pt")
    (step / "job.yaml").write_text("lr: 0.1")
    run("reshard", step, tmp_path / "out", "--world-size", 2)
    assert snapshot(tmp_path / "out") == snapshot(step)


def test_a_lone_file_becomes_dcp_or_is_copied(tmp_path):
    save_file({"w": torch.ones(4)}, lone := tmp_path / "lone.safetensors")
    assert report("reshard", lone, tmp_path / "dcp", "--world-size", 2)["format"] == "dcp"
    run("reshard", lone, tmp_path / "copy.safetensors", "--world-size", 2, "--keep-format")
    assert (tmp_path / "copy.safetensors").read_bytes() == lone.read_bytes()


@pytest.mark.parametrize("name", ["ckpt_rank_{}.pt", "optim_rank{}.pt", "rank{}/model.pt"])
def test_files_that_fit_only_their_ranks_are_never_copied(tmp_path, name):
    step = tmp_path / "step"
    for rank in range(2):
        (step / name.format(rank)).parent.mkdir(parents=True, exist_ok=True)
        torch.save({"w": torch.rand(4)}, step / name.format(rank))
    if name.startswith("optim"):
        dcp_steps(step, "model")
    for flags in ([], ["--keep-format"]):
        reason = refusal("reshard", step, tmp_path / "out", "--world-size", 4, *flags)
        assert "cannot be cut for other ranks" in reason
    assert not (tmp_path / "out").exists()


def test_files_that_are_merely_numbered_are_copied_only_on_request(tmp_path):
    (step := tmp_path / "step").mkdir()
    for number in range(2):
        torch.save({"w": torch.rand(4)}, step / f"shard_{number}.pt")
    words = "reshard", step, tmp_path / "out", "--world-size", 4
    assert "--keep-format copies them" in refusal(*words)
    run(*words, "--keep-format")
    assert snapshot(tmp_path / "out") == snapshot(step)


def test_a_conversion_to_dcp_keeps_all_parts(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "out"
    written = report("convert", step, out, "--to", "dcp", "--compress", "zstd")
    assert set(snapshot(out)) == set(snapshot(step))
    assert report("diff", step, out, "--values")["warnings"] == []
    assert "leave_out" not in actions(written).values()


def every_fixture():
    kinds = ("good", "ecosystem", "ranks", "zero")
    named = {case: fixture(case) for kind in kinds for case in cases(kind)}
    for step in sorted((FIXTURES / "steps").iterdir()):
        named[f"steps/{step.name}"] = step / "ckpt"
        named |= {f"steps/{step.name}/{f.name}": f for f in (step / "ckpt").glob("checkpoint-*")}
    return named


@pytest.mark.parametrize("source", every_fixture().values(), ids=every_fixture())
@pytest.mark.parametrize("layout", [("--world-size", 3), ("--mesh", "dp=1,tp=2")], ids=str)
def test_a_plan_is_what_reshard_does(tmp_path, source, layout):
    flat = source.parent / "flat_params.json"
    flags = ["--flat-params", flat] if flat.exists() else []
    plan, out = tmp_path / "plan.json", tmp_path / "out"
    planned = run("plan", source, *layout, *flags, "-o", plan, "--json", status=(0, 1, 2))
    status = planned.returncode
    dry = report("reshard", source, out, *layout, *flags, "--dry-run", status=status)
    planned = json.loads(planned.stdout)
    if status != 0:
        assert planned["error"] == dry["error"]
        return
    assert planned["actions"] == dry["actions"]
    assert planned["world_size"] == (dry["world_size"] or planned["world_size"])
    assert all(warning in dry["warnings"] for warning in planned["warnings"])

    run("reshard", source, out, *layout, *flags)
    assert set(snapshot(out)) == {file["name"] for file in dry["files"]}
    run("reshard", source, tmp_path / "replayed", "--plan", plan, *flags)
    assert snapshot(tmp_path / "replayed") == snapshot(out)
    if "rewrite" in actions(dry).values():
        differences = report("diff", plan, out, status=(0, 1))["differences"]
        # Rank files name a value that differs by rank after its rank, so other ranks have others.
        assert [one for one in differences if not one["key"].startswith("@")] == []


@pytest.mark.parametrize(
    "case, layout",
    [
        ("ranks/own-names-tp", ("--mesh", "dp=2,tp=3")),
        ("ranks/verl-fsdp2-flat", ("--mesh", "ddp=2,fsdp=2")),
        ("zero/stage3-sub-groups", ("--mesh", "dp=5")),
        ("good/fsdp2_uneven", ("--mesh", "dp=2,tp=3")),
    ],
)
def test_like_gives_each_format_the_layout_of_another_checkpoint(tmp_path, case, layout):
    run("reshard", fixture(case), tmp_path / "first", *layout)
    run("reshard", fixture(case), tmp_path / "alike", "--like", tmp_path / "first")
    assert report("diff", tmp_path / "first", tmp_path / "alike")["equal"]
    assert set(snapshot(tmp_path / "alike")) == set(snapshot(tmp_path / "first"))


def test_a_plan_keeps_the_layout_file_that_rank_files_were_planned_by(tmp_path):
    source, plan = fixture("ranks/verl-fsdp2-flat"), tmp_path / "plan.json"
    (tmp_path / "layout.json").write_text(LAYOUT.replace('"dp"', '"fsdp"'))
    run("plan", source, "--layout", tmp_path / "layout.json", "-o", plan)
    run("reshard", source, tmp_path / "direct", "--layout", tmp_path / "layout.json")
    (tmp_path / "layout.json").unlink()
    run("reshard", source, tmp_path / "replayed", "--plan", plan)
    assert snapshot(tmp_path / "replayed") == snapshot(tmp_path / "direct")


@pytest.mark.parametrize(
    ("case", "reason"),
    [("good/verl_small", "convert --to dcp"), ("zero/stage2-sgd", "has no 'optim.param_groups'")],
)
def test_a_plan_that_the_format_cannot_hold_is_refused(tmp_path, case, reason):
    source, plan = fixture(case), tmp_path / "plan.json"
    run("convert", source, tmp_path / "dcp", "--to", "dcp")
    run("plan", tmp_path / "dcp", "--world-size", 2, "--shard-dim", 1, "-o", plan)
    assert reason in refusal("reshard", source, tmp_path / "out", "--plan", plan)
    run("convert", source, tmp_path / "out", "--to", "dcp", "--plan", plan)
    assert report("diff", plan, tmp_path / "out")["equal"]


def test_a_plan_of_the_weights_alone_gives_the_other_parts_its_ranks(tmp_path):
    step, plan = two_part_step(tmp_path / "step"), tmp_path / "plan.json"
    run("plan", step / "pytorch_model_fsdp_0", "--world-size", 3, "--shard-dim", 1, "-o", plan)
    run("reshard", step, tmp_path / "out", "--plan", plan)
    assert report("diff", plan, tmp_path / "out/pytorch_model_fsdp_0")["equal"]
    assert report("inspect", tmp_path / "out/optimizer_0")["world_size"] == 3


def test_a_plan_of_several_parts_can_be_planned_again(tmp_path):
    step, plan = two_part_step(tmp_path / "step"), tmp_path / "plan.json"
    run("plan", step, "--world-size", 3, "-o", plan)
    again, direct = (report("plan", path, "--world-size", 4) for path in (plan, step))
    assert (again["ranks"], actions(again)) == (direct["ranks"], {"plan.json": "rewrite"})


def test_an_index_is_planned_without_its_data_but_with_a_warning(tmp_path):
    (copy(DEMO, tmp_path / "step") / "__1_0.distcp").unlink()
    planned = report("plan", tmp_path / "step", "--world-size", 3)
    assert "reshard would refuse it" in said(planned["warnings"], "missing-file")


def reshard_during(change, source, work):
    """The layout comes through a pipe, so the change falls between the listing and the copy."""
    os.mkfifo(work / "layout")
    words = [SHARDKIT, "reshard", source, work / "out", "--layout", work / "layout"]
    job = subprocess.Popen(words, stderr=subprocess.PIPE, text=True)
    with open(work / "layout", "w") as pipe:
        change()
        pipe.write(LAYOUT)
    errors = job.communicate(timeout=60)[1]
    assert job.returncode == 2
    assert sorted(os.listdir(work)) == ["layout", "step"]
    return errors


def test_a_step_that_gains_a_part_meanwhile_is_refused(tmp_path):
    dcp_steps(step := tmp_path / "step", "model")
    errors = reshard_during(lambda: dcp_steps(step, "optimizer"), step, tmp_path)
    assert "optimizer/.metadata appeared" in errors


def test_a_side_file_that_is_saved_again_meanwhile_is_refused(tmp_path):
    state = two_part_step(step := tmp_path / "step") / "trainer_state.json"
    errors = reshard_during(lambda: state.write_text('{"global_step": 20}'), step, tmp_path)
    assert "trainer_state.json changed" in errors


@pytest.mark.parametrize("name", ["scheduler.pt", "trainer_state.json", "optimizer_0/__1_0.distcp"])
def test_a_step_that_loses_a_file_meanwhile_is_refused(tmp_path, name):
    step = two_part_step(tmp_path / "step")
    assert name in reshard_during((step / name).unlink, step, tmp_path)


@pytest.mark.parametrize(
    "words", [("reshard", "--world-size", 2), ("convert", "--to", "torch"), ("average", "-o")]
)
def test_a_source_whose_own_commit_was_cut_short_is_refused(tmp_path, words):
    step, (command, *flags) = copy(DEMO, tmp_path / "step"), words
    (step / ".shardkit-staging/commit").mkdir(parents=True)
    places = [*flags, tmp_path / "out"] if command == "average" else [tmp_path / "out", *flags]
    assert "still moving its output" in refusal(command, step, *places, status=1)


def test_the_rest_of_a_verl_step_comes_along(tmp_path):
    written = report("reshard", saved("verl-lora"), tmp_path / "out", "--world-size", 3)
    assert said(written["warnings"], "dropped") == ""
    assert {"latest_checkpointed_iteration.txt", "global_step_1/data.pt"} <= set(
        snapshot(tmp_path / "out")
    )
