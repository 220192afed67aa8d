"""Rank files for another mesh. interop/test_training.py has real jobs resume from them."""

import hashlib
import pickle
import random
import shutil
import subprocess
import sys

import pytest
import rank_pickles
from harness import FIXTURES, SHARDKIT, allow_loss, codes, digests, fixture, refusal, report, run
from rank_pickles import mesh_of, placements_of, text

RANKS = FIXTURES / "ranks"
TP = RANKS / "own-names-tp/ckpt"
FLAT = RANKS / "verl-fsdp2-flat/ckpt"
HYBRID = RANKS / "verl-fsdp1-hybrid/ckpt"
FLAT_PARAMS = "--flat-params", RANKS / "verl-fsdp1-hybrid/flat_params.json"


def weight(folder, world_size, rank):
    return rank_pickles.read(folder / f"model_world_size_{world_size}_rank_{rank}.pt")[
        "embed.weight"
    ]


def test_any_chain_of_meshes_keeps_every_value(tmp_path):
    rng, source = random.Random(14), TP
    for number in range(5):
        axes = [f"replicate={rng.randint(1, 2)}"] * rng.randint(0, 1)
        axes += [f"dp={rng.randint(1, 4)}", f"tp={rng.randint(1, 3)}"]
        run("reshard", source, tmp_path / str(number), "--mesh", ",".join(axes))
        source = tmp_path / str(number)
        assert digests(source) == digests(TP), axes


def test_the_split_factor_and_the_slices_follow_the_size_of_tp(tmp_path):
    run("reshard", TP, tmp_path / "a", "--mesh", "dp=2,tp=1")
    model = rank_pickles.read(tmp_path / "a/state_rank1.pt")["model"]
    assert placements_of(model["layers.0.weight"]) == [("Shard", 0), ("Shard", 0)]
    run("reshard", tmp_path / "a", tmp_path / "b", "--mesh", "dp=2,tp=3")
    model = rank_pickles.read(tmp_path / "b/state_rank4.pt")["model"]
    assert placements_of(model["layers.0.weight"]) == [("_StridedShard", 0, 3), ("Shard", 0)]
    assert mesh_of(model["layers.0.weight"])["_dim_group_names"] == ["2", "5"]
    of_slice = mesh_of(model["embed.weight"])
    assert (of_slice["_mesh_dim_names"], of_slice["_coordinate_on_dim"]) == (("dp",), (1,))
    assert of_slice["_layout"].state["axes"][0].state == {"shape": (2,), "stride": (3,)}


@pytest.mark.parametrize(
    "source, flags, reason",
    [
        (TP, ["--mesh", "dp=4"], "sharded on the axis 'tp', so it cannot be dropped"),
        (TP, ["--mesh", "tp=2,dp=2"], "cannot change their order"),
        (TP, ["--world-size", 6], "how the mesh dp=2,tp=2 is to change"),
        (FLAT, ["--mesh", "fsdp=2,tp=2"], "only a replicate axis can be added"),
        (FLAT, ["--mesh", "fsdp=2,fsdp=2"], "a name of its own"),
        (FLAT, ["--mesh", "2x2"], "such as ddp=2,fsdp=3"),
        (FLAT, ["--mesh", "a=4096,fsdp=4096"], "must have from 1 to"),
        (HYBRID, ["--mesh", "fsdp=3"], "--flat-params"),
        (fixture("zero/stage2-sgd"), ["--mesh", "dp=2,tp=2"], "has only one axis"),
        (fixture("ecosystem/verl-fsdp1-shardedtensor-w4"), ["--mesh", "a=2,b=2"], "has no mesh"),
        (RANKS / "torch-checkpointing-safetensors/ckpt", ["--world-size", 2], "is only read"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(tmp_path, source, flags, reason):
    assert reason in refusal("reshard", source, tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())


def test_hybrid_flat_state_is_padded_for_the_shards_and_not_for_the_ranks(tmp_path):
    run("reshard", HYBRID, tmp_path / "out", "--mesh", "ddp=3,fsdp=2", *FLAT_PARAMS)
    assert digests(tmp_path / "out") == digests(HYBRID)
    # With as many shards as before, the pieces stay as they are.
    run("reshard", HYBRID, tmp_path / "one", "--mesh", "fsdp=2")
    assert digests(tmp_path / "one", *FLAT_PARAMS) == digests(HYBRID, *FLAT_PARAMS)


def test_group_names_that_the_source_cannot_show_get_a_warning(tmp_path):
    added = report("reshard", FLAT, tmp_path / "a", "--mesh", "ddp=2,fsdp=2")
    assert "group-names" in codes(added["warnings"])
    assert placements_of(weight(tmp_path / "a", 4, 1)) == [("Replicate",), ("Shard", 0)]
    assert mesh_of(weight(tmp_path / "a", 4, 1))["_dim_group_names"] == ["2", "3"]
    dropped = report("reshard", tmp_path / "a", tmp_path / "b", "--mesh", "fsdp=3")
    assert "group-names" not in codes(dropped["warnings"])
    assert mesh_of(weight(tmp_path / "b", 3, 1))["_dim_group_names"] == ["0"]


@pytest.mark.parametrize("evidence", ["optim*", "fsdp_config.json"])
def test_guessed_group_names_are_a_loss_unless_the_files_are_fsdp2s(tmp_path, evidence):
    source, out = shutil.copytree(FLAT, tmp_path / "in"), tmp_path / "out"
    for file in {*source.glob("optim*"), source / "fsdp_config.json"} - {*source.glob(evidence)}:
        file.unlink()
    mesh = "--mesh", "ddp=2,fsdp=2"
    assert codes(report("plan", source, *mesh)["warnings"]) == {"group-names"}
    for file in list(source.glob(evidence)):
        file.unlink()
    allow_loss("guessed-groups", "may be FSDP1's", out, "reshard", source, out, *mesh)
    assert mesh_of(weight(out, 4, 1))["_dim_group_names"] == ["2", "3"]


def test_a_verl_job_without_replicas_gets_a_mesh_of_one_axis(tmp_path):
    run("reshard", FLAT, tmp_path / "hybrid", "--mesh", "ddp=2,fsdp=2")
    done = report("reshard", tmp_path / "hybrid", tmp_path / "out", "--world-size", 3)
    assert "mesh-lost" in codes(done["warnings"])
    tensor = weight(tmp_path / "out", 3, 1)
    assert tuple(mesh_of(tensor)["_mesh_dim_names"]) == ("fsdp",)
    assert placements_of(tensor) == [("Shard", 0)]
    assert digests(tmp_path / "out") == digests(FLAT)


def test_a_replicate_axis_that_is_not_verls_stays_with_the_size_one(tmp_path):
    run("reshard", FLAT, tmp_path / "hybrid", "--mesh", "replicate=2,fsdp=2")
    done = run("reshard", tmp_path / "hybrid", tmp_path / "out", "--world-size", 3)
    assert "is now replicate=1,fsdp=3" in done.stderr
    assert placements_of(weight(tmp_path / "out", 3, 1)) == [("Replicate",), ("Shard", 0)]


def with_group_names(tmp_path, ddp, fsdp):
    """A 2 x 2 job whose rank 0 has these groups. A rewrite goes by rank 0's alone."""
    run("reshard", FLAT, tmp_path / "in", "--mesh", "ddp=2,fsdp=2", "--include", "model.*")
    rank_pickles.edit(
        tmp_path / "in/model_world_size_4_rank_0.pt",
        lambda data: data.replace(text("1") + text("3"), text(ddp) + text(fsdp)),
    )
    return tmp_path / "in"


def sha1(name):
    return hashlib.sha1(name.encode()).hexdigest()


def test_hashed_group_names_are_made_for_the_new_groups(tmp_path):
    source = with_group_names(tmp_path, sha1("0_2_1"), sha1("0_1_2"))
    done = report("reshard", source, tmp_path / "out", "--mesh", "ddp=2,fsdp=25")
    assert "group-names" not in codes(done["warnings"])
    wide = "_".join(map(str, range(25, 50)))
    names = mesh_of(weight(tmp_path / "out", 50, 26))["_dim_group_names"]
    assert names == [sha1("1_26_1"), sha1(f"{wide}_2")]


@pytest.mark.parametrize(
    "old, new, reason",
    [
        (("5", "7"), ["6", "9"], "made 4 groups before"),
        (("mine", "yours"), ["unknown-0", "unknown-1"], "not understood"),
    ],
)
def test_group_names_that_may_be_wrong_get_a_warning(tmp_path, old, new, reason):
    source = with_group_names(tmp_path, *old)
    done = run("reshard", source, tmp_path / "out", "--mesh", "ddp=2,fsdp=3")
    assert reason in done.stderr
    assert mesh_of(weight(tmp_path / "out", 6, 4))["_dim_group_names"] == new


@pytest.mark.parametrize(
    "old, new, warns",
    [
        ([0, 1, 0, 1], [0, 1, 0, 1, 0, 1], False),
        ([0, 0, 0, 0], [0] * 6, False),
        ([0, 1, 2, 3], [0, 1, 2], False),
        ([0, 1, 2, 3], [0, 1, 2, 3, 0, 1], True),
        ([4, 5, 6, 7], [4, 5], False),
    ],
)
def test_each_rank_gets_its_gpu_by_the_pattern_of_the_source(tmp_path, old, new, warns):
    source = shutil.copytree(FLAT, tmp_path / "in", ignore=shutil.ignore_patterns("optim*"))
    for rank, index in enumerate(old):
        rank_pickles.move_to_gpu(source / f"model_world_size_4_rank_{rank}.pt", index)
    done = run("reshard", source, tmp_path / "out", "--world-size", len(new))
    assert ("map_location" in done.stderr) == warns
    for rank, index in enumerate(new):
        tensor = weight(tmp_path / "out", len(new), rank)
        assert rank_pickles.devices_of(tensor) == (("cuda", index), f"cuda:{index}")
        assert mesh_of(tensor)["_device_type"] == "cuda"


def test_the_index_of_items_comes_back_as_torch_checkpointing_wrote_it(tmp_path):
    source = RANKS / "torch-checkpointing-tp/ckpt"
    run("reshard", source, tmp_path / "a", "--mesh", "dp=3,tp=1")
    run("reshard", tmp_path / "a", tmp_path / "b", "--mesh", "dp=2,tp=2")
    original, other, back = (
        pickle.loads((folder / "metadata.pkl").read_bytes())
        for folder in (source, tmp_path / "a", tmp_path / "b")
    )
    assert back == original
    assert other["world_size"] == 3
    assert (tmp_path / "a/progress_2.pt").exists()


def test_the_index_of_items_follows_the_key_flags_and_a_cast(tmp_path):
    flags = "--exclude", "optimizer.*", "--exclude", "model.layers.*", "--dtype", "bfloat16"
    run(
        "reshard",
        RANKS / "torch-checkpointing-tp/ckpt",
        tmp_path / "a",
        "--mesh",
        "dp=1,tp=2",
        *flags,
    )
    items = pickle.loads((tmp_path / "a/metadata.pkl").read_bytes())["metadata"]
    assert list(items) == ["model"]
    tensors = items["model"]["nested_path_to_metadata"]
    assert set(tensors) == {'["embed.weight"]', '["head.weight"]'}
    assert tensors['["head.weight"]'][1]["sharding_metadata"]["data"]["dtype"] == "torch.bfloat16"


def peak_bytes(*words):
    """A small launcher keeps this process's own memory out of the figure."""
    launcher = (
        "import os, sys; pid = os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
        "_, status, usage = os.wait4(pid, 0); print(status, usage.ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, SHARDKIT, *map(str, words)]
    status, kibibytes = subprocess.check_output(command).split()[-2:]
    assert int(status) == 0
    return int(kibibytes) * 1024


@pytest.mark.slow
def test_the_pickles_of_many_ranks_are_not_all_in_memory(tmp_path):
    source, out = fixture("ecosystem/verl-fsdp1-shardedtensor-w4"), tmp_path / "out"
    keys = "--include", "model.*layers.0.mlp.*"
    writing = peak_bytes("reshard", source, out, "--world-size", 800, "--threads", 2, *keys)
    pickles = sum(file.stat().st_size for file in out.glob("model_*"))
    assert max(writing, peak_bytes("validate", out, "--threads", 2)) < pickles / 2
    assert digests(out) == digests(source, *keys)
