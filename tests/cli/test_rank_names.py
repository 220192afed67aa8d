"""Which files of a folder are one checkpoint of rank files, and what becomes of the others."""

import hashlib
import json
import shutil

import pytest
import torch
from harness import FIXTURES, cases, codes, complaints, digests, fixture, refusal, report, run

RANKS = FIXTURES / "ranks"
FLAT = RANKS / "verl-fsdp2-flat/ckpt"


def true_digests(file):
    data = file.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    del header["__metadata__"]
    ranges = {key: facts["data_offsets"] for key, facts in header.items()}
    return {
        k: hashlib.sha256(data[start + a : start + b]).hexdigest() for k, (a, b) in ranges.items()
    }


def saved_as(folder, name_of, kind="model", source=FLAT):
    """Copies one series of a job of four ranks under other names."""
    for rank in range(4):
        target = folder / name_of(rank)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source / f"{kind}_world_size_4_rank_{rank}.pt", target)
    return folder


def names_in(folder):
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())


def findings_of(path, status):
    return [(f["code"], f.get("file")) for f in complaints(path, status=status)]


@pytest.mark.parametrize("case", cases("ranks"))
def test_every_tensor_is_read_as_the_job_held_it(case):
    run("validate", fixture(case), "--deep")
    truth = true_digests(FIXTURES / case / "truth.safetensors")
    assert truth.items() <= digests(fixture(case)).items()


@pytest.mark.parametrize(
    "case, name",
    [
        ("own-names-tp", "state_rank0.pt"),
        ("own-names-tp", "state_rank3.pt"),
        ("torch-checkpointing-tp", "model_3.pt"),
        ("torch-checkpointing-tp", "progress_3.pt"),
        ("torch-checkpointing-safetensors", "optimizer_2.safetensors"),
        ("torch-checkpointing-safetensors", "progress_2.json"),
    ],
)
def test_a_lost_or_cut_file_is_damage(tmp_path, case, name):
    source = shutil.copytree(RANKS / case / "ckpt", tmp_path / "in")
    data = (source / name).read_bytes()
    (source / name).write_bytes(data[: len(data) // 2])
    assert name in dict(findings_of(source, status=1)).values()
    (source / name).unlink()
    assert findings_of(source, status=1) == [("missing-file", name)]


@pytest.mark.parametrize("length", [0, 30, 2000])
def test_a_cut_index_of_items_is_damage(tmp_path, length):
    source = shutil.copytree(RANKS / "torch-checkpointing-tp/ckpt", tmp_path / "in")
    (source / "metadata.pkl").write_bytes((source / "metadata.pkl").read_bytes()[:length])
    assert [file for _, file in findings_of(source, status=1)] == ["metadata.pkl"]


@pytest.mark.parametrize(
    "old, new",
    [
        (lambda r: f"model_{r}.pt", ["model_0.pt", "model_1.pt"]),
        (lambda r: f"s9-{r + 1:03}-of-004.ckpt", ["s9-001-of-002.ckpt", "s9-002-of-002.ckpt"]),
        (lambda r: f"shard.{r}", ["shard.0", "shard.1"]),
        (lambda r: f"rank{r}/state.pt", ["rank0/state.pt", "rank1/state.pt"]),
    ],
)
def test_new_files_keep_the_pattern_of_their_names(tmp_path, old, new):
    source = saved_as(tmp_path / "in", old)
    run("reshard", source, tmp_path / "out", "--world-size", 5)
    run("reshard", source, tmp_path / "out", "--world-size", 2, "--force")
    assert names_in(tmp_path / "out") == new
    assert digests(tmp_path / "out") == digests(source)
    assert "embed.weight" in digests(source)


def test_names_may_hold_coordinates(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in range(4):
        name = f"in/dp{rank // 2}_tp{rank % 2}.pt"
        shutil.copy(RANKS / f"own-names-tp/ckpt/state_rank{rank}.pt", tmp_path / name)
    run("reshard", tmp_path / "in", tmp_path / "out", "--mesh", "dp=1,tp=3")
    assert names_in(tmp_path / "out") == ["dp0_tp0.pt", "dp0_tp1.pt", "dp0_tp2.pt"]


def test_names_that_tell_no_rank_are_read_but_not_written(tmp_path):
    source = saved_as(tmp_path / "in", lambda rank: f"host-{'dcba'[rank]}.pt")
    assert len(digests(source)) == 6
    assert "do not follow from" in refusal("reshard", source, tmp_path / "out", "--world-size", 2)
    (source / "host-a.pt").unlink()
    assert "rank 3 of 4 has no file" in run("validate", source, status=1).stdout


def test_a_path_to_one_file_means_its_checkpoint_unless_it_is_alone(tmp_path):
    source = saved_as(tmp_path / "in", lambda rank: f"model_{rank}.pt")
    assert digests(source / "model_2.pt") == digests(source)
    assert "is a checkpoint" in refusal("latest", source)
    shutil.copy(source / "model_0.pt", tmp_path)
    assert codes(report("validate", tmp_path / "model_0.pt", status=1)["findings"]) == {"gap"}
    items = RANKS / "torch-checkpointing-safetensors/ckpt"
    assert (
        digests(items / "model_1.safetensors") == digests(items / "metadata.pkl") == digests(items)
    )


@pytest.mark.parametrize(
    "meant, other",
    [("_final", "_0012499"), ("_step1", "_step2"), ("_step2", "_last"), ("", "_best"), ("_7", "")],
)
def test_a_path_to_one_file_means_only_the_files_of_its_save(tmp_path, meant, other):
    run("reshard", FLAT, tmp_path / "two", "--world-size", 2)
    source, kinds = tmp_path / "in", {"model": "model", "optim": "optim", "extra_state": "rng"}
    for kind, stem in kinds.items():
        saved_as(source, f"{stem}{meant}.rank_{{}}.pth".format, kind)
    alone, names = digests(source), names_in(source)
    for file in (tmp_path / "two").glob("*.pt"):
        kind, rank = file.stem.split("_world_size_2_rank_")
        shutil.copy(file, source / f"{kinds[kind]}{other}.rank_{rank}.pth")
    (source / f"optim{other}.rank_1.pth").write_bytes(b"")

    named = source / f"model{meant}.rank_1.pth"
    assert digests(named) == alone
    assert findings_of(named, status=0) == []
    run("reshard", named, tmp_path / "out", "--world-size", 4)
    assert names_in(tmp_path / "out") == names
    assert "world sizes" in refusal("inspect", source)


def test_files_that_only_look_like_another_save_are_read_with_the_named_one(tmp_path):
    source = saved_as(tmp_path, lambda rank: f"state_1_rank{rank}.pt")
    saved_as(source, lambda rank: f"state_2_rank{rank}.pt", "optim")
    saved_as(source, lambda rank: f"ema_99_rank{rank}.pt")
    assert digests(source / "state_1_rank0.pt") == digests(source)


def test_a_path_to_one_of_verls_files_chooses_its_world_size(tmp_path):
    run("reshard", FLAT, tmp_path / "in", "--world-size", 2)
    source = shutil.copytree(FLAT, tmp_path / "in", dirs_exist_ok=True)
    assert "world sizes" in refusal("inspect", source)
    assert report("inspect", source / "optim_world_size_2_rank_1.pt")["world_size"] == 2
    assert digests(source / "model_world_size_4_rank_0.pt") == digests(FLAT)


def test_series_are_told_apart_where_they_share_keys(tmp_path):
    source = saved_as(tmp_path / "in", lambda rank: f"model_rank{rank}.pt")
    saved_as(source, lambda rank: f"optim_rank{rank}.pt", "optim")
    assert {"embed.weight", "state.0.exp_avg"} <= set(digests(source))
    saved_as(source, lambda rank: f"ema_rank{rank}.pt")
    assert {"model.embed.weight", "ema.embed.weight", "state.0.exp_avg"} <= set(digests(source))
    run("reshard", source, tmp_path / "out", "--world-size", 1)
    assert names_in(tmp_path / "out") == ["ema_rank0.pt", "model_rank0.pt", "optim_rank0.pt"]
    assert digests(tmp_path / "out") == digests(source)


def test_flat_optimizer_state_is_joined_under_any_name(tmp_path):
    hybrid = RANKS / "verl-fsdp1-hybrid/ckpt"
    saved_as(tmp_path, lambda rank: f"model_{rank}.pt", source=hybrid)
    saved_as(tmp_path, lambda rank: f"adam_{rank}.pt", "optim", hybrid)
    assert digests(tmp_path)["state.0.exp_avg"] == digests(hybrid)["optim.state.0.exp_avg"]


def test_each_new_rank_gets_the_own_state_of_an_old_one(tmp_path):
    source = saved_as(tmp_path / "in", lambda rank: f"model_rank{rank}.pt")
    for rank in range(4):
        torch.save({"position": rank}, source / f"loader_rank{rank}.pt")
    (source / "log_rank0.txt").write_text("step 1")
    done = run("reshard", source, tmp_path / "out", "--world-size", 6, "--allow", "data-position")
    assert "'loader_rank#.pt' of old rank R mod 4" in done.stderr
    assert (tmp_path / "out/log_rank0.txt").exists()
    positions = [torch.load(tmp_path / f"out/loader_rank{r}.pt")["position"] for r in range(6)]
    assert positions == [0, 1, 2, 3, 0, 1]
    (source / "loader_rank3.pt").unlink()
    assert findings_of(source, status=1) == [("missing-file", "loader_rank3.pt")]


def test_files_between_the_first_and_the_last_are_of_the_ranks_that_they_tell(tmp_path):
    in_order = saved_as(tmp_path / "a", lambda rank: f"model_{rank}.pt")
    swapped = saved_as(tmp_path / "b", lambda rank: f"model_{[0, 2, 1, 3][rank]}.pt")
    assert digests(swapped) == digests(in_order)


def test_files_of_other_ranks_or_saves_are_named(tmp_path):
    source = saved_as(tmp_path / "in", lambda rank: f"model_rank{rank}.pt")
    run("reshard", source, tmp_path / "out", "--world-size", 3)
    shutil.copy(source / "model_rank3.pt", tmp_path / "out")
    assert findings_of(tmp_path / "out", status=0) == [("unread", "model_rank3.pt")]
    shutil.copy(source / "model_rank1.pt", source / "model_rank2.pt")
    assert "but rank 1 of 4 saved it" in run("validate", source, status=1).stdout


def test_the_first_replica_alone_is_whole(tmp_path):
    source = saved_as(tmp_path, lambda r: f"model_{r}.pt", source=RANKS / "verl-fsdp1-hybrid/ckpt")
    (source / "model_3.pt").unlink()
    assert findings_of(source, status=1) == [("missing-file", "model_3.pt")]
    (source / "model_2.pt").unlink()
    assert findings_of(source, status=0) == [("rank-hole", None)]


@pytest.mark.parametrize("name", ["notes_{}.txt", "eval_{}.json", "log_rank{}.txt", "m_{}_9.pt"])
def test_force_spares_numbered_files_that_lie_beside_the_shards(tmp_path, name):
    source = saved_as(tmp_path / "in", lambda rank: f"m_{rank}_8.pt")
    target = shutil.copytree(source, tmp_path / "out")
    if name.endswith(".pt"):
        saved_as(target, name.format)  # A second save.
    else:
        for rank in range(4):
            (target / name.format(rank)).write_text("{}")
    before = names_in(target)
    assert "no checkpoint data" in refusal("reshard", source, target, "--world-size", 2, "--force")
    assert names_in(target) == before


def test_force_replaces_own_state_that_the_output_has_too(tmp_path):
    source = saved_as(tmp_path / "in", lambda rank: f"model_rank{rank}.pt")
    saved_as(source, lambda rank: f"rng_rank{rank}.pt", "extra_state")
    target = shutil.copytree(source, tmp_path / "out")
    run("reshard", source, target, "--world-size", 1, "--force")
    assert names_in(target) == ["model_rank0.pt", "rng_rank0.pt"]


@pytest.mark.parametrize("numbers, warnings", [([1], []), ([0, 1], [("rank-hole", None)])])
def test_numbers_that_may_count_epochs_prove_no_missing_file(tmp_path, numbers, warnings):
    source = saved_as(tmp_path, lambda rank: f"model_{rank}.pt")
    for number in numbers:
        (source / f"eval_{number}.json").write_text("{}")
    assert findings_of(source, status=0) == warnings


@pytest.mark.parametrize(
    "job, name, count",
    [
        ("model_{}.pt", "eval_{}.json", 6),
        ("model_rank{}.pt", "eval_{}.json", 4),
        ("model_rank{}.pt", "train_rank{}.log", 4),
        ("model_world_size_4_rank_{}.pt", "sample_{}.txt", 4),
    ],
)
def test_numbered_files_that_are_no_state_of_a_rank_are_all_kept(tmp_path, job, name, count):
    source = saved_as(tmp_path / "in", job.format)
    for number in range(count):
        (source / name.format(number)).write_text(str(number))
    run("reshard", source, tmp_path / "out", "--world-size", 2)
    kept = [(tmp_path / "out" / name.format(number)).read_text() for number in range(count)]
    assert kept == [str(number) for number in range(count)]
