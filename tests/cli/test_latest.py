"""`shardkit latest` and `shardkit list`."""

import os
import shutil

import checkpoints
import pytest
import torch
from harness import DEMO, FIXTURES, fixture, refusal, report, run, single_spaced
from safetensors.torch import save_file
from steps import copy, dcp_steps, piece_step, plain_step, saved, two_part_step


def copy_demo(folder, *names):
    for name in names:
        shutil.copytree(DEMO, folder / name)


def test_a_run_with_only_a_damaged_step_has_no_latest(tmp_path):
    shutil.copytree(fixture("damaged/gap"), tmp_path / "step-100")
    reason = refusal("latest", tmp_path, status=1)
    assert "step-100: error[gap]" in reason
    assert "holds no step that is sound" in reason


def test_only_proven_damage_is_passed_over(tmp_path):
    copy_demo(tmp_path, "step-9", "step-10")
    shutil.copytree(fixture("damaged/gap"), tmp_path / "step-100")
    (tmp_path / "step-200").mkdir()
    (tmp_path / "tb-2026").mkdir()
    done = run("latest", tmp_path)
    assert done.stdout == f"{tmp_path}/step-10\n"
    assert "step-100: error[gap]" in done.stderr
    assert "step-200: error[missing-metadata]" in done.stderr

    shutil.copytree(fixture("damaged/flipped-bit"), tmp_path / "step-11")
    assert latest(tmp_path, "--allow-partial", "--quick") == "step-11"
    assert latest(tmp_path, "--allow-partial") == "step-10"

    shutil.copytree(fixture("damaged/unknown-transform"), tmp_path / "step-300")
    assert f"cannot judge {tmp_path}/step-300: error[unknown-transform]" in refusal(
        "latest", tmp_path
    )


def test_unfinished_steps_are_passed_over(tmp_path):
    copy_demo(tmp_path, "step-1/model", "step-1/optim", "step-2/model")
    copy_demo(tmp_path, "step-3", "step-4.tmp", "tmp-step-5")
    (tmp_path / "step-2/optim").mkdir()
    torch.save(torch.ones(1000), tmp_path / "step-3/optimizer.pt")
    os.truncate(tmp_path / "step-3/optimizer.pt", 500)
    found = report("latest", tmp_path)
    assert found["path"] == f"{tmp_path}/step-1"
    assert [(step["path"], step["finding"]["code"]) for step in found["passed_over"]] == [
        (f"{tmp_path}/tmp-step-5", "missing-metadata"),
        (f"{tmp_path}/step-4.tmp", "missing-metadata"),
        (f"{tmp_path}/step-3", "truncated-file"),
        (f"{tmp_path}/step-2", "missing-metadata"),
    ]


@pytest.mark.parametrize(
    "names",
    [
        ("warmup-0", "step-3"),
        ("loss0.5-step-900", "loss0.4-step-1000"),
        ("loss10.5-step-900", "loss9.5-step-1000"),
    ],
    ids=" and ".join,
)
def test_no_order_is_guessed_from_unlike_names_or_a_metric(tmp_path, names):
    copy_demo(tmp_path, *names)
    reason = refusal("latest", tmp_path)
    assert "must be named alike, with their number before any metric" in reason
    for name in names:
        assert f"'{name}'" in reason


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("step-900-loss0.5", "step-1000-loss0.4"),
        ("v1.5-step-900", "v1.5-step-1000"),
        ("epoch-0-step-900", "epoch-1-step-100"),
    ],
)
def test_steps_are_ordered_by_the_first_number_that_differs(tmp_path, older, newer):
    copy_demo(tmp_path, older, newer)
    assert run("latest", tmp_path).stdout == f"{tmp_path}/{newer}\n"


def test_a_newer_step_that_is_a_broken_link_cannot_be_judged(tmp_path):
    copy_demo(tmp_path, "step-9")
    (tmp_path / "step-8").symlink_to("cleaned-up")
    assert report("latest", tmp_path)["path"] == f"{tmp_path}/step-9"
    (tmp_path / "step-10").symlink_to("not-mounted")
    assert "step-10: it is a broken link" in refusal("latest", tmp_path)


def latest(*words):
    return os.path.basename(report("latest", *words)["path"])


def verdicts(*words, status):
    steps = report("list", *words, status=status)["steps"]
    return {os.path.basename(s["path"]): s["ok"] or s["finding"]["code"] for s in steps}


@pytest.mark.parametrize(
    ("case", "sound", "broken", "code"),
    [
        ("trainer", "checkpoint-2", "checkpoint-4", "missing-part"),
        ("trainer-deepspeed", "checkpoint-1", "checkpoint-2", "missing-file"),
        ("megatron-legacy", "iter_0000010", "iter_0000020", "truncated-file"),
    ],
)
def test_the_broken_steps_of_real_runs_are_passed_over(case, sound, broken, code):
    assert latest(saved(case)) == sound
    assert verdicts(saved(case), status=1) == {sound: True, broken: code}


def test_a_step_must_have_what_the_sound_steps_before_it_have(tmp_path):
    whole = two_part_step(tmp_path / "checkpoint-2")
    # The oldest is damaged, so what it has besides is no measure.
    torch.save({}, copy(whole, tmp_path / "checkpoint-1") / "extra.pt")
    (tmp_path / "checkpoint-1/optimizer_0/.metadata").unlink()
    torch.save({"a": 1}, copy(whole, tmp_path / "checkpoint-3") / "ema.pt")
    two_part_step(tmp_path / "checkpoint-4", world=1)
    (copy(whole, tmp_path / "checkpoint-5") / "trainer_state.json").unlink()
    copy(whole / "pytorch_model_fsdp_0", tmp_path / "checkpoint-6/pytorch_model_fsdp_0")
    assert verdicts(tmp_path, status=1) == {
        "checkpoint-1": "missing-metadata",
        "checkpoint-2": True,
        "checkpoint-3": True,
        "checkpoint-4": True,
        "checkpoint-5": "missing-part",
        "checkpoint-6": "missing-part",
    }
    assert latest(tmp_path) == "checkpoint-4"
    assert latest(tmp_path, "--allow-partial") == "checkpoint-6"


def test_a_step_that_has_only_its_config_so_far_is_passed_over_and_a_strange_one_is_not(tmp_path):
    copy(saved("trainer") / "checkpoint-2", tmp_path / "checkpoint-2")
    (tmp_path / "checkpoint-4").mkdir()
    shutil.copy(tmp_path / "checkpoint-2/config.json", tmp_path / "checkpoint-4")
    assert latest(tmp_path) == "checkpoint-2"
    (tmp_path / "checkpoint-4/weights.xyz").write_text("another format")
    assert "checkpoint-4: it holds files, but no checkpoint" in refusal("latest", tmp_path)
    assert verdicts(tmp_path, status=2) == {"checkpoint-2": True, "checkpoint-4": "unread"}


def test_a_step_with_fewer_pieces_is_passed_over(tmp_path):
    piece_step(tmp_path / "step-1", 4)
    (piece_step(tmp_path / "step-2", 4) / "consolidated.03.pth").unlink()
    assert latest(tmp_path) == "step-1"


@pytest.mark.parametrize(
    "weights",
    [{}, {"a": torch.empty(0)}, {"a": torch.ones(2, device="meta")}],
    ids=["none", "empty", "meta"],
)
def test_a_step_whose_weights_hold_no_data_is_passed_over(tmp_path, weights):
    for name, tensors in (("step-1", {"a": torch.ones(2)}), ("step-2", weights)):
        (tmp_path / name).mkdir()
        torch.save(tensors, tmp_path / name / "model.pt")
        torch.save({"exp_avg": torch.ones(2)}, tmp_path / name / "optimizer.pt")
    assert verdicts(tmp_path, "--allow-partial", status=1) == {"step-1": True, "step-2": "no-data"}


def test_the_final_model_at_the_top_is_no_step(tmp_path):
    plain_step(tmp_path / "checkpoint-500")
    for name in ("model-00001-of-00002", "model-00002-of-00002", "model.fp16"):
        save_file({name: torch.ones(1)}, tmp_path / f"{name}.safetensors")
    assert latest(tmp_path) == "checkpoint-500"


@pytest.mark.parametrize(
    "case",
    [
        "trainer/ckpt/checkpoint-2",
        "trainer-deepspeed/ckpt/checkpoint-1",
        "accelerate/ckpt",
        "megatron-legacy/ckpt/iter_0000010",
    ],
)
def test_a_step_is_not_taken_for_a_run(case):
    assert "is a checkpoint; name the folder" in refusal(
        "latest", saved("trainer").parents[1] / case
    )


def test_the_steps_are_the_largest_family_unless_a_glob_says_otherwise(tmp_path):
    dcp_steps(tmp_path, "step-500", "step-1000", "step-1000-w6", "hf-bf16")
    for day in range(3):
        (tmp_path / f"logs-{day}").mkdir()
        (tmp_path / f"logs-{day}/events").write_text("")
    done = run("latest", tmp_path)
    assert done.stdout == f"{tmp_path}/step-1000\n"
    assert "left aside: step-1000-w6" in done.stderr
    assert latest(tmp_path, "--steps", "*-w6") == "step-1000-w6"
    dcp_steps(tmp_path, "step-500-w6")
    assert "choose some with --steps" in refusal("latest", tmp_path)


def test_last_files_are_no_rivals_of_the_steps(tmp_path):
    for name in ("epoch=0-step=5", "last", "last-v1", "last-v2"):
        torch.save({"w": torch.ones(2)}, tmp_path / f"{name}.ckpt")
    assert latest(tmp_path) == "epoch=0-step=5.ckpt"
    torch.save({"w": torch.ones(2)}, tmp_path / "epoch=1-step=9-last.ckpt")
    assert latest(tmp_path) == "epoch=1-step=9-last.ckpt"


def test_a_marker_beside_a_step_says_that_it_is_unfinished(tmp_path):
    dcp_steps(tmp_path, "step=1", "step=2")
    (tmp_path / "step=2-unfinished").write_text("")
    assert latest(tmp_path) == "step=1"


def test_finite_passes_over_a_step_that_diverged(tmp_path):
    plain_step(tmp_path / "checkpoint-1")
    plain_step(tmp_path / "checkpoint-2", moment=float("nan"))
    assert latest(tmp_path) == "checkpoint-2"
    assert latest(tmp_path, "--finite") == "checkpoint-1"


def test_list_gives_each_step_with_its_facts_oldest_first(tmp_path):
    dcp_steps(tmp_path, "step-9")
    checkpoints.save({"w": torch.ones(4, 3)}, tmp_path / "step-10", 4)
    (tmp_path / "step-10/notes.txt").write_text("counted too")
    size = sum(file.stat().st_size for file in (tmp_path / "step-10").iterdir())
    older, newer = report("list", tmp_path)["steps"]
    assert older["path"] == f"{tmp_path}/step-9"
    assert newer == {
        "path": f"{tmp_path}/step-10",
        "ok": True,
        "bytes": size,
        "format": "dcp",
        "world_size": 4,
    }
    assert single_spaced(run("list", tmp_path).stdout).endswith("KiB dcp 4 ok")
    assert report("list", saved("trainer-deepspeed"), status=1)["steps"][0]["world_size"] == 2


def test_a_folder_without_steps_has_nothing_to_list(tmp_path):
    assert "holds no step" in refusal("list", tmp_path, status=1)


@pytest.mark.parametrize("case", ["ecosystem/deepspeed-zero2-w3", "good/verl_small"])
def test_rank_files_without_those_of_their_optimizer_are_passed_over(tmp_path, case):
    for name in ("step-1", "step-2"):
        copy(FIXTURES / case / "ckpt", tmp_path / name)
    for file in (tmp_path / "step-2").rglob("*optim*"):
        file.unlink()
    assert verdicts(tmp_path, status=1) == {"step-1": True, "step-2": "missing-part"}


def test_an_export_inside_an_old_step_does_not_roll_the_run_back(tmp_path):
    for number in range(1, 5):
        plain_step(tmp_path / f"checkpoint-{number}")
    torch.save({"w": torch.ones(2)}, tmp_path / "checkpoint-1/ema.pt")
    assert latest(tmp_path) == "checkpoint-4"
    # A part that the run has gone on saving is needed.
    for number in (2, 3):
        torch.save({"w": torch.ones(2)}, tmp_path / f"checkpoint-{number}/ema.pt")
    assert latest(tmp_path) == "checkpoint-3"


def test_a_step_that_lacks_the_file_of_one_rank_is_passed_over(tmp_path):
    for name in ("step1", "step2"):
        copy(FIXTURES / "ecosystem/olmo-core-fsdp2-w2/ckpt", tmp_path / name)
    (tmp_path / "step2/train/rank0.pt").unlink()
    assert verdicts(tmp_path, status=1) == {"step1": True, "step2": "rank-hole"}


def test_a_step_with_fewer_rank_files_of_its_model_is_passed_over(tmp_path):
    for name, ranks in (("step-1", 3), ("step-2", 2)):
        (tmp_path / name).mkdir()
        for rank in range(ranks):
            torch.save({"w": torch.ones(2)}, tmp_path / name / f"model_rank_{rank}.pt")
    assert latest(tmp_path) == "step-1"


@pytest.mark.parametrize(
    "names",
    [
        ("trainer_1.pt", "trainer_2.pt"),
        ("optim_step_1.pt", "optim_step_2.pt"),
        ("moe_expert_8_step_100.pt", "moe_expert_8_step_200.pt"),
        ("model.pt", "model_1.pt", "model_2.pt"),
        ("checkpoint-1.pth.tar", "checkpoint-2.pth.tar"),
        ("epoch=0-step=10.ckpt", "epoch=1-step=20.ckpt", "epoch=2-step=30-v1.ckpt"),
    ],
    ids=lambda names: names[-1],
)
def test_steps_may_be_single_files_under_many_names(tmp_path, names):
    for name in names:
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    assert latest(tmp_path) == names[-1]


def test_one_ranks_file_is_not_given_as_a_step(tmp_path):
    for name in ("ba10-rank0", "ba10-rank1", "ba20-rank0"):
        torch.save({"w": torch.ones(2)}, tmp_path / f"{name}.pt")
    assert "are the ranks of one save" in refusal("latest", tmp_path)


def test_a_key_that_is_infinite_by_design_can_be_left_out(tmp_path):
    torch.save({"w": torch.ones(2), "best": torch.tensor(float("inf"))}, tmp_path / "step-1.pt")
    assert "error[non-finite] best" in refusal("latest", tmp_path, "--finite", status=1)
    assert latest(tmp_path, "--finite", "--exclude", "best") == "step-1.pt"


@pytest.mark.parametrize("metric", ["-0.20", "1.2e-05", "3e+04", "nan", "inf", "-inf"])
@pytest.mark.parametrize("pattern", ["epoch={}-val_loss={}.ckpt", "model_{}_{}.pt"])
def test_a_metric_is_one_number_however_it_is_spelled(tmp_path, pattern, metric):
    for step, loss in enumerate(["0.61", "0.50", metric], start=8):
        torch.save({"w": torch.ones(2)}, tmp_path / pattern.format(step, loss))
    done = run("latest", tmp_path)
    assert (done.stdout, done.stderr) == (f"{tmp_path / pattern.format(10, metric)}\n", "")


def test_a_setting_before_the_step_number_is_no_metric(tmp_path):
    for name in ("gpt2_lr1e-4_step10.pt", "gpt2_lr1e-4_step20.pt", "gpt2_lr0.1_step5.pt"):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    assert report("latest", tmp_path)["path"] == f"{tmp_path}/gpt2_lr1e-4_step20.pt"
