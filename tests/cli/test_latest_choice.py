"""`latest` gives the newest step that the job resumes from, and refuses where it would guess."""

import shutil

import checkpoints
import pytest
import torch
from harness import complaints, refusal, report, run
from safetensors.torch import save_file
from steps import copy, dcp_steps, places, plain_step, said, saved, two_part_step


def latest(folder, *flags):
    return report("latest", folder, *flags)["path"].removeprefix(f"{folder}/")


def reasons(folder, status=0):
    passed_over = report("latest", folder, status=status)["passed_over"]
    return [f"{step['finding']['file']}: {step['finding']['message']}" for step in passed_over]


def plain_run(folder, count=3):
    return [plain_step(folder / f"step-{number}") for number in range(1, count + 1)]


def test_a_pruned_step_has_no_weights(tmp_path):
    whole = saved("verl-lora") / "global_step_1"
    shutil.rmtree(copy(whole, tmp_path / "global_step_1") / "actor")
    newest = copy(whole, tmp_path / "global_step_2")
    assert latest(tmp_path) == "global_step_2"
    (newest / "actor/model_world_size_2_rank_1.pt").unlink()
    assert "none has the weights" in reasons(tmp_path, status=1)[1]


def test_a_slimmed_old_step_excuses_no_unfinished_one(tmp_path):
    for number in range(1, 6):
        step = two_part_step(tmp_path / f"checkpoint-{number}")
        if number != 2:
            shutil.rmtree(step / "optimizer_0")
    assert latest(tmp_path) == "checkpoint-2"
    assert latest(tmp_path, "--allow-partial") == "checkpoint-5"


def test_a_last_step_that_has_only_the_model_is_passed_over(tmp_path):
    weights = {"model.w": torch.ones(4, 2)}
    checkpoints.save(weights | {"optim.state.w.exp_avg": torch.ones(4, 2)}, tmp_path / "step-1", 2)
    checkpoints.save(weights, tmp_path / "step-2", 2)
    assert reasons(tmp_path) == ["None: step-1 has an optimizer's state, and the step does not"]


@pytest.mark.parametrize("name", [".complete", "_SUCCESS", "train_state_00000.json", "ema.pt"])
def test_what_the_steps_before_have_saved_is_needed(tmp_path, name):
    for step in plain_run(tmp_path)[:2]:
        if name.endswith(".pt"):
            torch.save({"w": torch.ones(2)}, step / name)
        else:
            (step / name).write_text("{}")
    [reason] = reasons(tmp_path)
    assert reason.startswith(f"{name}: step-2 has this")


@pytest.mark.parametrize("name", [".incomplete", "checkpoint-is-incomplete.txt"])
def test_a_step_that_is_marked_as_unfinished_is_damaged(tmp_path, name):
    newest = trainer_run(tmp_path)[-1]
    (newest / name).touch()
    assert latest(tmp_path) == "checkpoint-200"
    assert places(complaints(newest, status=1), "missing-metadata") == [name]


@pytest.mark.parametrize("name", ["eval_results.json", "eval/logits.pt", "hf/model.safetensors"])
def test_what_another_job_adds_to_the_steps_rolls_nothing_back(tmp_path, name):
    *older, newest = plain_run(tmp_path)
    for step in (*older, newest):
        (step / name).parent.mkdir(exist_ok=True)
    for step in older:
        if name.endswith(".json"):
            (step / name).write_text('{"loss": 1}')
        else:
            (torch.save if name.endswith(".pt") else save_file)({"w": torch.ones(99)}, step / name)
    assert latest(tmp_path) == "step-3"
    (newest / name).write_bytes((older[0] / name).read_bytes()[:-3])
    found = report("latest", tmp_path)
    assert (found["path"], [warning["file"] for warning in found["warnings"]]) == (
        str(newest),
        [name],
    )


def test_a_lost_file_that_no_profile_knows_is_not_guessed_at(tmp_path):
    for number in (1, 2, 3):
        (step := tmp_path / f"step-{number}").mkdir()
        for name in ("generator.pt", "discriminator.pt")[: 1 if number == 3 else 2]:
            torch.save({"w": torch.ones(2)}, step / name)
    reason = refusal("latest", tmp_path)
    assert "discriminator.pt: step-2 has this part" in reason
    assert "--allow-partial" in reason
    assert latest(tmp_path, "--allow-partial") == "step-3"
    # An end marker shows that the job meant to save no more.
    (step / "DONE").touch()
    assert latest(tmp_path) == "step-3"


def save_optimizer_shards(step, ranks, elements):
    step.mkdir(exist_ok=True)
    torch.save({"w": torch.ones(8)}, step / "model.pt")
    for rank in range(ranks):
        torch.save({"exp_avg": torch.ones(elements)}, step / f"optim_rank{rank}.pt")


def test_fewer_files_of_an_optimizer_are_whole_if_they_have_grown(tmp_path):
    save_optimizer_shards(tmp_path / "step-1", 4, 3000)
    save_optimizer_shards(tmp_path / "step-2", 3, 3000)
    assert "has 3 of these per-rank files, and step-1 has 4; if" in refusal("latest", tmp_path)
    save_optimizer_shards(tmp_path / "step-2", 3, 4000)
    assert latest(tmp_path) == "step-2"


def test_the_world_size_tells_a_lost_ranks_state_from_fewer_ranks(tmp_path):
    two_part_step(tmp_path / "step-1", world=3)
    two_part_step(tmp_path / "step-2", world=2)
    (two_part_step(tmp_path / "step-3", world=2) / "rng_state_1.pth").unlink()
    assert reasons(tmp_path) == [
        "rng_state_*.pth: the step has 1 of these per-rank files, and step-2 has 2"
    ]


@pytest.mark.parametrize("name", ["trainer_state.json", "scheduler.pt", "optimizer.pt"])
def test_what_a_framework_requires_is_needed_of_a_first_step_too(tmp_path, name):
    step = copy(saved("trainer") / "checkpoint-2", tmp_path / "checkpoint-2")
    (step / name).unlink()
    needs = "the file is missing, and transformers' Trainer needs it in order to resume"
    assert reasons(tmp_path, status=1) == [f"{name}: {needs}"]
    assert said(complaints(step), "missing-part") == needs
    assert latest(tmp_path, "--allow-partial") == "checkpoint-2"


def test_a_job_that_saves_no_optimizer_is_told_so(tmp_path):
    step = copy(saved("trainer") / "checkpoint-2", tmp_path / "checkpoint-2")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
        (step / name).unlink()
    assert "no optimizer's state" in said(report("latest", tmp_path)["warnings"], "missing-part")


def test_steps_that_resume_come_before_more_numerous_exports(tmp_path):
    plain_run(tmp_path, 2)
    for number in (1, 2, 3):
        (plain_step(tmp_path / f"model-{number}") / "optimizer.pt").unlink()
    assert latest(tmp_path) == "step-2"


def test_a_later_step_under_another_name_is_not_passed_over(tmp_path):
    dcp_steps(tmp_path, "step-100", "step-200", "step-300-preempted")
    assert "'step-300-preempted' in" in refusal("latest", tmp_path)
    assert latest(tmp_path, "--steps", "*-preempted") == "step-300-preempted"
    (tmp_path / "step-300-preempted/__1_0.distcp").unlink()
    assert latest(tmp_path) == "step-200"


def test_a_kept_copy_is_given_if_its_own_count_is_the_latest(tmp_path):
    for name, count in (("epoch=1-step=20", 20), ("best", 10), ("last", 90)):
        torch.save({"w": torch.ones(2), "global_step": count}, tmp_path / f"{name}.ckpt")
    assert latest(tmp_path) == "last.ckpt"
    torch.save({"w": torch.ones(2), "global_step": 20}, tmp_path / "last.ckpt")
    assert latest(tmp_path) == "epoch=1-step=20.ckpt"


def test_one_shard_of_a_model_is_no_step(tmp_path):
    for shard in (1, 2):
        for epoch in range(3):
            torch.save({f"layers.{shard}": torch.ones(3)}, tmp_path / f"model_{shard}_{epoch}.pt")
    assert "share no key, so they may be shards" in refusal("latest", tmp_path)


def test_a_number_before_the_step_must_not_turn_the_order(tmp_path):
    dcp_steps(tmp_path, "seed1-step900", "seed2-step100")
    assert "cannot tell whether 'seed2-step100' or" in refusal("latest", tmp_path)


def test_the_index_of_the_step_before_may_take_the_place_of_a_lost_one(tmp_path):
    dcp_steps(tmp_path, "step-1", "step-2")
    want = checkpoints.load(tmp_path / "step-2")
    (tmp_path / "step-2/.metadata").unlink()
    [reason] = reasons(tmp_path)
    assert f"{tmp_path}/step-1/.metadata may fit" in reason
    shutil.copy(tmp_path / "step-1/.metadata", tmp_path / "step-2")
    assert latest(tmp_path) == "step-2"
    assert torch.equal(checkpoints.load(tmp_path / "step-2")["w"], want["w"])
    checkpoints.save({"w": torch.ones(400, 3)}, tmp_path / "step-3", 2)
    (tmp_path / "step-3/.metadata").unlink()
    assert "may fit" not in reasons(tmp_path)[0]


def test_list_says_that_it_reads_no_data(tmp_path):
    plain_run(tmp_path, 1)
    assert "--deep checks the data" in run("list", tmp_path).stderr
    assert run("list", tmp_path, "--deep").stderr == ""
    assert [report("list", tmp_path, *flags)["read_data"] for flags in ([], ["--deep"])] == [
        False,
        True,
    ]


def trainer_run(folder, count=3):
    steps = [folder / f"checkpoint-{number}00" for number in range(1, count + 1)]
    return [copy(saved("trainer") / "checkpoint-2", step) for step in steps]


def put(file, value):
    file.parent.mkdir(exist_ok=True)
    if isinstance(value, str):
        file.write_text(value)
    else:
        (save_file if file.suffix == ".safetensors" else torch.save)(value, file)


@pytest.mark.parametrize(
    ("name", "value", "steps"),
    [
        ("optimizer_old.pt", {"exp_avg": torch.ones(2)}, 1),
        ("trainer_state_old.json", "{}", 1),
        ("trainer_log.jsonl", "{}", 2),
        ("ema_samples.png", "a picture", 2),
        ("mmlu/_SUCCESS", "", 2),
        ("awq/model.safetensors", {"a.weight": torch.ones(2)}, 2),
        ("embeddings.pt", {"vectors": torch.ones(2)}, 2),
    ],
)
def test_a_stray_file_in_older_steps_rolls_nothing_back(tmp_path, name, value, steps):
    for step in trainer_run(tmp_path)[2 - steps : 2]:
        put(step / name, value)
    assert latest(tmp_path) == "checkpoint-300"


@pytest.mark.parametrize(
    ("name", "chosen"),
    [
        ("mmlu.json", 300),
        ("tokenizer.json", 200),
        ("2_Dense/model.safetensors", 200),
        ("optimizer_unsharded.pt", 200),
    ],
)
def test_an_ended_step_is_passed_over_only_for_a_broken_file_of_its_own(tmp_path, name, chosen):
    (file := trainer_run(tmp_path)[-1] / name).parent.mkdir(exist_ok=True)
    file.write_text("PK\x03\x04, and no more")
    assert latest(tmp_path) == f"checkpoint-{chosen}"


def test_a_lost_second_model_is_not_guessed_at(tmp_path):
    for step in trainer_run(tmp_path)[:2]:
        put(step / "mm_projector.bin", {"proj.weight": torch.ones(2, 2)})
    assert "mm_projector.bin: checkpoint-200 has this part" in refusal("latest", tmp_path)


def test_a_consolidated_copy_of_sharded_weights_is_not_needed(tmp_path):
    for number in (1, 2, 3):
        step = two_part_step(tmp_path / f"step-{number}")
        if number < 3:
            put(step / "model.safetensors", {"a.weight": torch.ones(2)})
    assert latest(tmp_path) == "step-3"


def test_many_steps_without_the_marker_do_not_excuse_the_next(tmp_path):
    (plain_run(tmp_path, 5)[0] / ".done").touch()
    assert latest(tmp_path) == "step-1"


def test_fewer_files_of_random_state_are_a_smaller_job(tmp_path):
    for step, ranks in zip(plain_run(tmp_path), (4, 4, 2)):
        for rank in range(ranks):
            put(step / f"rng_{rank}.pt", {"seed": rank})
    assert latest(tmp_path) == "step-3"


def test_a_kept_copy_of_a_trainers_step_counts_in_its_json(tmp_path):
    last = copy(trainer_run(tmp_path)[0], tmp_path / "last-checkpoint")
    (last / "trainer_state.json").write_text('{"global_step": 350, "best_metric": NaN}')
    assert latest(tmp_path) == "last-checkpoint"


@pytest.mark.parametrize(
    ("counts", "reason"),
    [
        ({"ckpt_0": 40, "ckpt_1": 20, "ckpt_2": 30}, "has saved a higher count of steps"),
        ({"step-800k": 1, "step-900k": 2, "step-1M": 3}, "'step-1M.pt' in"),
        ({"ckpt_12-31_step200": 1, "ckpt_01-01_step300": 2}, "cannot tell whether"),
        ({"last": 2, "best": 1}, "none that is numbered like a step"),
    ],
)
def test_names_that_do_not_give_the_order_are_refused(tmp_path, counts, reason):
    for name, count in counts.items():
        put(tmp_path / f"{name}.pt", {"w": torch.ones(2), "step": count})
    assert reason in refusal("latest", tmp_path)


def test_a_folder_of_runs_is_no_run(tmp_path):
    for seed in (1, 2):
        plain_run(tmp_path / f"seed{seed}", 2)
    assert "seed2 holds 2 steps" in refusal("latest", tmp_path)


def test_an_empty_file_that_the_framework_needs_is_damage(tmp_path):
    dcp_steps(tmp_path, "iter_0000001")
    (tmp_path / "iter_0000001/run_config.yaml").touch()
    assert reasons(tmp_path, status=1) == ["run_config.yaml: it is empty"]


def test_a_broken_model_in_a_subfolder_may_be_the_jobs_own(tmp_path):
    put(trainer_run(tmp_path)[-1] / "critic/model.safetensors", "cut")
    assert "critic/model.safetensors" in refusal("latest", tmp_path)
    assert latest(tmp_path, "--allow-partial") == "checkpoint-300"


def test_many_broken_results_hide_no_damage_of_the_steps_own(tmp_path):
    newest = trainer_run(tmp_path)[-1]
    for number in range(120):
        put(newest / f"eval/{number}.json", "{")
    put(newest / "trainer_state.json", "{")
    assert reasons(tmp_path) == ["trainer_state.json: it is cut short in the middle of its JSON"]


@pytest.mark.parametrize("name", ["last", "step-9-preempted"])
def test_a_sound_other_checkpoint_keeps_a_job_from_starting_anew(tmp_path, name):
    dcp_steps(tmp_path, "step-1", "step-2", name)
    for step in ("step-1", "step-2"):
        (tmp_path / step / "__1_0.distcp").unlink()
    assert f"but '{name}' may resume the job" in refusal("latest", tmp_path)


def test_weights_behind_a_broken_link_cannot_be_judged(tmp_path):
    [step] = trainer_run(tmp_path, 1)
    (step / "model.safetensors").unlink()
    (step / "model.safetensors").symlink_to("not-mounted")
    for words in (("validate", step), ("latest", tmp_path)):
        assert "model.safetensors: it is a link to nothing" in refusal(*words)
