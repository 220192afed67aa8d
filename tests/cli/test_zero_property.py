"""A rewrite of a random ZeRO checkpoint equals what a model of the layouts writes at the new size."""

import os
import random
import zipfile

import pytest
import torch
from checkpoints import describe
from harness import SHARDKIT, digests, expected, fixture, run, snapshot
from zero_files import (
    TAG,
    Layout,
    Parameter,
    Training,
    assert_same_files,
    flattened,
    load_folder,
)

SEEDS = range(int(os.environ.get("SHARDKIT_ZERO_SEEDS", 36)))
SHAPES = [(), (1,), (2,), (7,), (8,), (3, 5), (4, 4), (1, 9), (2, 3, 4), (11, 13)]
EMPTY_SHAPES = [(0,), (3, 0)]
STATES = [("exp_avg", "exp_avg_sq")] * 3 + [("momentum_buffer",), ("sum", "square", "third"), ()]


def random_group(seeded, prefix, dtypes):
    """Older versions of DeepSpeed keep empty parameters in their groups."""
    count = seeded.choice([0, 1, 3, 5, 9])
    shapes = [seeded.choice(SHAPES), *seeded.choices(SHAPES + EMPTY_SHAPES, k=count)]
    names = seeded.choice(STATES)
    state_dtype = seeded.choice([torch.float32] * 3 + [torch.bfloat16])
    return [
        Parameter(
            name=f"{prefix}.{number}.weight",
            master=torch.randn(shape),
            states={name: torch.randn(shape).to(state_dtype) for name in names},
            dtype=seeded.choice(dtypes),
        )
        for number, shape in enumerate(shapes)
    ]


def random_training(seeded, stage):
    bf16 = seeded.random() < 0.7
    dtypes = [torch.bfloat16 if bf16 else torch.float32]
    zero = {"stage": stage}
    if stage < 3:
        zero["round_robin_gradients"] = seeded.random() < 0.5
        zero["parameter_alignment"] = seeded.random() < 0.5
    elif seeded.random() < 0.7:
        zero["sub_group_size"] = seeded.choice([0, 4, 10, 30.0, 1e9])
    if stage == 3 and seeded.random() < 0.2:
        dtypes.append(torch.float32)

    groups = [random_group(seeded, f"block{n}", dtypes) for n in range(seeded.randint(1, 3))]
    if stage == 3 and seeded.random() < 0.3:
        groups.insert(seeded.randint(0, len(groups)), [])
    training = Training(zero, groups, bf16=bf16)
    training.bf16_optimizer = stage == 1 and bf16 and seeded.random() < 0.5
    for number in range(seeded.randint(0, 2)):
        shape = seeded.choice(SHAPES + EMPTY_SHAPES)
        training.frozen[f"frozen{number}"] = torch.randn(shape).to(dtypes[0])
    if seeded.random() < 0.5:
        training.buffers = {"norm.mean": torch.randn(3), "norm.count": torch.tensor(2**40 + 1)}
    if seeded.random() < 0.5:
        names = [parameter.name for parameter in training.parameters()] + list(training.frozen)
        training.tied = {"head.weight": seeded.choice(names)}
    if seeded.random() < 0.3:
        training.step = 3  # as the fused optimizers count
    if seeded.random() < 0.5:
        training.client_state = {"epoch": 2, "loader": {"order": torch.randperm(5), "seen": (1, 2)}}
    return training


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rewrite_is_what_a_job_of_the_new_size_would_have_saved(tmp_path, seed):
    seeded = random.Random(seed)
    torch.manual_seed(seed)
    training = random_training(seeded, stage=1 + seed % 3)
    old, new = seeded.randint(1, 7), seeded.randint(1, 7)
    # Padding that is not zero shows if any of it is taken for data.
    source = Layout(training, old, fill=0 if old == new else 99).write(tmp_path / "in")

    found = digests(source)
    assert {key: found[key] for key in found if key.startswith(("model.", "optim.state."))} == {
        key: describe(tensor)["sha256"] for key, tensor in training.tensors().items()
    }

    for threads in (1, 3):
        target = tmp_path / f"out{threads}"
        run("reshard", source, target, "--world-size", new, "--threads", threads)
    assert snapshot(tmp_path / "out1") == snapshot(tmp_path / "out3")
    assert_same_files(load_folder(tmp_path / "out1" / TAG), dict(Layout(training, new).files()))
    for file in (tmp_path / "out1" / TAG).iterdir():
        assert zipfile.ZipFile(file).testzip() is None


@pytest.fixture(scope="module", params=[2, 3], ids=["stage2", "stage3"])
def large_job(request, tmp_path_factory):
    """A Training of 16 MB with padding at every size, and its run folder on 3 ranks."""
    torch.manual_seed(0)
    group = [
        Parameter(f"w{number}", torch.randn(shape), {"momentum_buffer": torch.randn(shape)})
        for number, shape in enumerate([(1201, 1003), (5,), (700_001,)])
    ]
    frozen = {"table": torch.randn(600_001).bfloat16()}
    training = Training({"stage": request.param}, [group], frozen)
    return training, Layout(training, 3).write(tmp_path_factory.mktemp("large") / "run")


def test_arrays_larger_than_the_buffers_keep_their_values_and_crcs(tmp_path, large_job):
    training, source = large_job
    run("reshard", source, tmp_path / "out", "--world-size", 2, "--memory", "1MiB")
    assert_same_files(load_folder(tmp_path / "out" / TAG), dict(Layout(training, 2).files()))
    for file in (tmp_path / "out" / TAG).iterdir():
        assert zipfile.ZipFile(file).testzip() is None


def test_a_rewrite_reads_its_source_once(tmp_path, large_job):
    _, source = large_job
    command = [SHARDKIT, "reshard", source, tmp_path / "out", "--world-size", 2]
    # The kernel adds what a process read to its parent's count when it ends.
    printed = run("-c", '"$@" && grep rchar /proc/$$/io', "sh", *command, program="sh").stdout
    source_bytes = sum(file.stat().st_size for file in (source / TAG).iterdir())
    assert 1 <= int(printed.split()[-1]) / source_bytes <= 1.05


@pytest.mark.parametrize(
    "case",
    [
        "zero/stage1-frozen-tied",
        "zero/stage1-bf16-optimizer",
        "zero/stage2-aligned-round-robin",
        "zero/stage3-sub-groups",
        "zero/stage3-mixed-dtypes",
    ],
)
def test_the_model_lays_a_job_out_as_deepspeed_did(tmp_path, case):
    run("convert", fixture(case), tmp_path / "all.pt", "--to", "torch")
    truth = torch.load(tmp_path / "all.pt", weights_only=False)
    real = load_folder(fixture(case) / TAG)
    first = next(content for name, content in real.items() if "model_states" in name)
    trained = {name for shapes in first["param_shapes"] for name in shapes}
    groups = [[], []]
    for name, working in first["module"].items():
        if name in trained:
            master = truth["model"][name]
            parameter = Parameter(name, master, truth["optim"]["state"][name], working.dtype)
            groups[0 if master.ndim == 2 else 1].append(parameter)
    training = Training(first["ds_config"]["zero_optimization"], groups)
    training.bf16_optimizer = "bf16-optimizer" in case

    def layout_fields(content):
        if "module" in content:
            return flattened(content["param_shapes"])
        fields = dict(content["optimizer_state_dict"])
        inner = fields.pop("base_optimizer_state", None) or fields.pop("optimizer_state_dict")
        members = [settings["params"] for settings in inner["param_groups"]]
        return flattened(fields | {"state": inner["state"], "params": members})

    modelled = dict(Layout(training, expected(case)["world_size"]).files())
    assert sorted(modelled) == sorted(real)
    for name in real:
        assert layout_fields(modelled[name]) == layout_fields(real[name]), name
