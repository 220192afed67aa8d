"""`reshard` of DeepSpeed's checkpoints: its folders, warnings and refusals."""

import json
import struct
import zipfile

import pytest
import torch
from harness import codes, digests, expected_digests, fixture, refusal, report, run, snapshot
from steps import copy, flip, said, saved
from zero_files import TAG, assert_same_files, copy_fixture, edit, load_folder

WRITABLE = [
    "stage1-frozen-tied",
    "stage1-bf16-optimizer",
    "stage2-aligned-round-robin",
    "stage2-sgd",
    "stage3-sub-groups",
    "stage3-mixed-dtypes",
]
STAGE_2 = fixture("zero/stage2-sgd")


def rewrite(source, target, world):
    return ["reshard", source, target, "--world-size", world]


def optimizer_files(world, prefix="bf16_"):
    return [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(world)]


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


def storage_positions(file):
    """Where the last byte of each storage lies."""
    content = file.read_bytes()
    for member in zipfile.ZipFile(file).infolist():
        if "/data/" in member.filename and member.file_size > 0:
            name_and_extra = struct.unpack_from("<HH", content, member.header_offset + 26)
            yield member.header_offset + 30 + sum(name_and_extra) + member.file_size - 1


@pytest.mark.parametrize("case", WRITABLE)
@pytest.mark.parametrize("world", [1, 5])
def test_there_and_back_gives_what_deepspeed_wrote(tmp_path, case, world):
    source = fixture(f"zero/{case}")
    run(*rewrite(source, tmp_path / "there", world))
    assert report("inspect", tmp_path / "there")["world_size"] == world
    assert expected_digests(f"zero/{case}").items() <= digests(tmp_path / "there").items()

    run(*rewrite(tmp_path / "there", tmp_path / "back", report("inspect", source)["world_size"]))
    assert_same_files(load_folder(tmp_path / "back" / TAG), load_folder(source / TAG))


def test_a_run_folder_gives_its_pointer_and_that_tag(tmp_path):
    folder = copy_fixture("stage2-sgd", tmp_path / "run")
    copy(folder, tmp_path / "run/global_step9")
    run(*rewrite(tmp_path / "run", tmp_path / "out", 3))
    assert names_in(tmp_path / "out") == [TAG, "latest"]
    assert (tmp_path / "out/latest").read_text() == TAG
    assert names_in(tmp_path / "out" / TAG) == [*optimizer_files(3), "mp_rank_00_model_states.pt"]


def test_a_tag_folder_gives_a_tag_folder(tmp_path):
    run(*rewrite(STAGE_2 / TAG, tmp_path / "out", 3))
    assert names_in(tmp_path / "out") == [*optimizer_files(3), "mp_rank_00_model_states.pt"]
    assert names_in(tmp_path) == ["out"]


def test_other_files_in_the_tag_folder_are_carried_along(tmp_path):
    (copy_fixture("stage2-sgd", tmp_path / "run") / "notes.txt").write_text("kept")
    run(*rewrite(tmp_path / "run", tmp_path / "out", 3))
    assert (tmp_path / "out" / TAG / "notes.txt").read_text() == "kept"


def test_a_dry_run_writes_nothing(tmp_path):
    run(*rewrite(STAGE_2, tmp_path / "out", 3), "--dry-run")
    assert names_in(tmp_path) == []


def test_a_trainers_step_keeps_its_shape(tmp_path):
    step = copy(saved("trainer-deepspeed") / "checkpoint-1", tmp_path / "in/checkpoint-1")
    (step / "rng_state.pth").rename(step / "rng_state_0.pth")
    torch.save({"cpu": torch.get_rng_state()}, step / "rng_state_1.pth")
    target = tmp_path / "out/checkpoint-1"
    warnings = report(*rewrite(step, target, 3))["warnings"]

    assert "batch-size" in codes(warnings)
    assert not codes(warnings) & {"dropped", "format-changed"}
    assert names_in(target) == sorted([*names_in(step), "rng_state_2.pth"])
    before, after = snapshot(step), snapshot(target)
    for name in set(names_in(step)) - {"global_step1"}:
        assert after[name] == before[name]
    assert names_in(target / "global_step1") == [
        "mp_rank_00_model_states.pt",
        *optimizer_files(3, prefix=""),
    ]
    assert digests(target / "global_step1") == digests(step / "global_step1")
    run("validate", target, "--deep", "--against", step)
    assert "rng_state_{0..1}.pth" in said(warnings, "per-rank-state")


def test_another_size_warns_of_the_batch_sizes_in_the_config(tmp_path):
    sizes = {"train_micro_batch_size_per_gpu": 15, "gradient_accumulation_steps": 2}
    folder = copy_fixture("stage2-sgd", tmp_path / "run")
    edit(folder, "*_states.pt", lambda content: content["ds_config"].update(sizes))
    warnings = report(*rewrite(tmp_path / "run", tmp_path / "out", 3))["warnings"]
    assert codes(warnings) == {"batch-size"}
    for name in ("train_batch_size", *sizes):
        assert name in said(warnings, "batch-size")


def test_the_same_size_needs_no_warning(tmp_path):
    assert report(*rewrite(STAGE_2, tmp_path / "out", 2))["warnings"] == []


def test_a_new_config_reaches_every_file_unless_it_changes_the_layout(tmp_path):
    words = [*rewrite(STAGE_2, tmp_path / "out", 3), "--set"]
    config = load_folder(STAGE_2 / TAG)["mp_rank_00_model_states.pt"]["ds_config"]
    other = config | {"zero_optimization": {"stage": 2, "round_robin_gradients": True}}
    assert "decide the layout" in refusal(*words, f"ds_config={json.dumps(other)}")
    assert "follows from the layout" in refusal(*words, "dp_world_size=9")
    run(*words, f"ds_config={json.dumps(config | {'steps_per_print': 7})}")
    files = load_folder(tmp_path / "out" / TAG).values()
    assert [content["ds_config"]["steps_per_print"] for content in files] == [7] * 4


@pytest.mark.parametrize("case", ["stage0", "universal-stage2", "universal-stage3"])
def test_a_checkpoint_that_has_no_ranks_is_copied(tmp_path, case):
    run(*rewrite(fixture(f"zero/{case}"), tmp_path / "out", 3))
    assert snapshot(tmp_path / "out") == snapshot(fixture(f"zero/{case}"))


@pytest.mark.parametrize("case", ["stage1-frozen-tied", "stage3-sub-groups"])
def test_a_flipped_bit_in_any_storage_stops_the_rewrite(tmp_path, case):
    folder = copy_fixture(case, tmp_path / "run")
    # The last rank has the most padding, and rank 0 the values that all ranks get.
    files = [*folder.glob("*rank_0_*"), *folder.glob("mp_rank*")]
    files += folder.glob(f"*rank_{report('inspect', folder)['world_size'] - 1}_*")
    unnoticed = []
    for file in files:
        for position in storage_positions(file):
            flip(file, position)
            done = run(*rewrite(folder, tmp_path / "out", 2), "--force", status=(0, 1))
            if done.returncode == 0:
                unnoticed.append(f"{file.name} at {position}")
            else:
                assert file.name in done.stderr and "CRC" in done.stderr
            flip(file, position)
    assert unnoticed == []
    assert names_in(tmp_path) == ["run"]


def test_a_missing_rank_stops_the_rewrite(tmp_path):
    folder = copy_fixture("stage2-sgd", tmp_path / "run")
    lost = optimizer_files(2)[1]
    (folder / lost).unlink()
    assert lost in refusal(*rewrite(folder, tmp_path / "out", 3), status=1)
    assert names_in(tmp_path) == ["run"]


@pytest.mark.parametrize(
    "case, flags, reason",
    [
        ("stage2-muon", [], "Muon"),
        ("stage2-sgd", ["--dtype", "bfloat16"], "--dtype"),
        ("stage2-sgd", ["--exclude", "optim.*"], "whole"),
        ("stage3-sub-groups", ["--include", "model.*"], "whole"),
        ("stage3-sub-groups", ["--rename", "first=last"], "whole"),
    ],
)
def test_what_deepspeed_could_not_resume_from_is_refused(tmp_path, case, flags, reason):
    assert reason in refusal(*rewrite(fixture(f"zero/{case}"), tmp_path / "out", 5), *flags)
    assert names_in(tmp_path) == []


def test_an_elastic_checkpoint_is_read_but_not_rewritten(tmp_path):
    def make_elastic(content):
        content["ds_config"]["zero_optimization"]["elastic_checkpoint"] = True
        if state := content.get("optimizer_state_dict"):
            masters = state["single_partition_of_fp32_groups"]
            state["base_optimizer_state"] = [
                {name: array[: len(masters[group])] for name, array in arrays.items()}
                for group, arrays in state["base_optimizer_state"]["state"].items()
            ]

    edit(copy_fixture("stage2-sgd", tmp_path / "run"), "*_states.pt", make_elastic)
    assert expected_digests("zero/stage2-sgd").items() <= digests(tmp_path / "run").items()
    message = refusal(*rewrite(tmp_path / "run", tmp_path / "out", 3))
    assert "elastic_checkpoint" in message.replace(str(tmp_path), "")
