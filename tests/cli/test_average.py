"""The mean of several steps, judged by float64 arithmetic in PyTorch."""

import functools
import json
import math
import random
import resource

import checkpoints
import model_cases
import pytest
import s3
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    DEMO,
    allow_loss,
    bytes_read,
    codes,
    digests,
    fixture,
    key_actions,
    refusal,
    report,
    run,
    snapshot,
)
from mpi import finish, mpirun
from safetensors.torch import load_file, save_file
from steps import copy, flip
from torch.distributed.checkpoint._extension import ZStandard

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def exact_mean(tensors, weights):
    return sum(weight * t.double() for weight, t in zip(weights, tensors)) / sum(weights)


def assert_is_nearest(found, exact):
    """No neighbour in its dtype may lie nearer to the exact mean, but for float64's own error."""
    error = (found.double() - exact).abs()
    for side in (-math.inf, math.inf):
        neighbour = torch.nextafter(found, torch.full_like(found, side))
        assert (error <= (neighbour.double() - exact).abs() + 1e-14).all()


def save_somehow(choose, tensors, path):
    kind = choose.choice(["dcp", "dcp", "zstd", "torch", "safetensors"])
    if kind == "torch":
        torch.save(
            {key: t.transpose(0, -1).contiguous().transpose(0, -1) for key, t in tensors.items()},
            path,
        )
    elif kind == "safetensors":
        save_file(tensors, path)
    else:
        options = {"_extensions": [ZStandard()]} if kind == "zstd" else {}
        checkpoints.save(tensors, path, choose.randint(1, 7), choose.randint(0, 2), **options)
    return path


@pytest.mark.parametrize("seed", range(25))
def test_random_layouts_and_dtypes_give_the_nearest_number_on_any_threads(tmp_path, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [[choose.randint(1, 30) for _ in range(choose.randint(1, 3))] for _ in range(3)]
    shapes.append([choose.randint(1, 600), choose.randint(1, 600)])
    weights = [choose.choice([1, 2, 0.3, 5]) for _ in range(choose.randint(1, 5))]
    steps = [
        {
            f"w{n}": torch.randn(shape, dtype=torch.float64).to(choose.choice(FLOATS))
            for n, shape in enumerate(shapes)
        }
        for _ in weights
    ]
    sources = [save_somehow(choose, step, tmp_path / f"in{n}") for n, step in enumerate(steps)]
    dtype = choose.choice([None, *FLOATS])
    flags = ["--weights", ",".join(map(str, weights)), "--to", "dcp"]
    flags += ["--dtype", str(dtype)[6:]] if dtype else []
    flags += choose.choice([[], ["--world-size", choose.randint(1, 5), "--shard-dim", -1]])
    run("average", *sources, "-o", tmp_path / "one", *flags, "--threads", 1)
    run("average", *sources, "-o", tmp_path / "many", *flags, "--threads", 5, "--memory", "16MiB")
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "many")
    for key, found in checkpoints.load(tmp_path / "one").items():
        assert found.dtype == (dtype or steps[-1][key].dtype)
        assert_is_nearest(found, exact_mean([step[key] for step in steps], weights))


@pytest.mark.parametrize(
    "last, flags", [(torch.bfloat16, []), (torch.float32, ["--dtype", "bfloat16"])]
)
def test_it_rounds_once(tmp_path, last, flags):
    """Through float32 the mean would become a tie, and round down."""
    save_file({"w": torch.tensor([1 + 2**-7 + 2**-40], dtype=torch.float64)}, tmp_path / "a")
    save_file({"w": torch.ones(1, dtype=last)}, tmp_path / "b")
    run("average", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "out", *flags)
    assert load_file(tmp_path / "out")["w"].item() == 1 + 2**-7


def test_all_but_the_floating_tensors_is_the_last_sources(tmp_path):
    for n in (1, 3):
        state = {
            "w": torch.full((4, 2), n * (1 + 2j)),
            "count": torch.full((3,), n),
            "note": f"step {n}",
        }
        state |= {"step": torch.tensor(float(n)), "empty": torch.zeros(0, 2)}
        dcp.save(state, checkpoint_id=tmp_path / str(n), no_dist=True)
        (tmp_path / f"{n}/notes.txt").write_text(str(n))
    (tmp_path / "1/only-here.txt").write_text("x")
    found = report("average", tmp_path / "1", tmp_path / "3", "-o", tmp_path / "out")
    assert found["warnings"] == []
    wanted = checkpoints.load(tmp_path / "3") | {"w": torch.full((4, 2), 2 + 4j)}
    torch.testing.assert_close(checkpoints.load(tmp_path / "out"), wanted, rtol=0, atol=0)
    assert report("get", tmp_path / "out", "note")["value"] == "step 3"
    assert [file.read_text() for file in (tmp_path / "out").glob("*.txt")] == ["3"]


@pytest.mark.parametrize(
    "case, written",
    [("good/verl_small", "rank-files"), ("zero/stage2-sgd", "dcp"), ("good/zstd", "dcp")],
)
def test_the_mean_of_equal_steps_is_that_step(tmp_path, case, written):
    found = report("average", *[fixture(case)] * 3, "-o", tmp_path / "out")
    assert found["format"] == written
    assert ("format-changed" in codes(found["warnings"])) == case.startswith("zero")
    assert digests(tmp_path / "out") == digests(fixture(case))


def test_optimizer_state_gets_a_warning_and_the_layout_is_the_last(tmp_path):
    run("reshard", DEMO, tmp_path / "last", "--world-size", 3)
    words = "average", DEMO, tmp_path / "last", "--force", "-o", tmp_path / "out"
    assert codes(report(*words)["warnings"]) == {"averaged-optimizer"}
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "last")
    assert report(*words, "--include", "model.*")["warnings"] == []


def test_a_training_checkpoint_and_its_export_average_to_a_model(tmp_path, models):
    case = models / "megatron-qwen3"
    original = model_cases.weights(case / "hf")
    tripled = {key: tensor * 3 for key, tensor in original.items()}
    model_cases.write_model(tmp_path / "tripled", model_cases.config_of(case / "hf"), tripled)
    orders = [tmp_path / "tripled", case / "ckpt"], [case / "ckpt", tmp_path / "tripled"]
    for n, sources in enumerate(orders):
        found = report("average", *sources, "-o", tmp_path / str(n), "--model", case / "hf")
        assert found["format"] == "hf" and (tmp_path / f"{n}/config.json").exists()
        for key, mean in model_cases.weights(tmp_path / str(n)).items():
            assert_is_nearest(mean, exact_mean([original[key], tripled[key]], [1, 1]))
    assert (
        report("average", case / "hf", tmp_path / "tripled", "-o", tmp_path / "plain")["format"]
        == "hf"
    )


def test_a_weight_of_zero_keeps_nans_out(tmp_path):
    save_file({"w": torch.full((3,), math.nan)}, tmp_path / "bad")
    save_file({"w": torch.tensor([1.0, -0.0, math.inf])}, tmp_path / "good")
    run("average", tmp_path / "good", tmp_path / "bad", "-o", tmp_path / "out", "--weights", "2, 0")
    assert digests(tmp_path / "out") == digests(tmp_path / "good")


@pytest.mark.parametrize(
    "other, flags, reason",
    [
        ({"w": torch.ones(2, 3)}, [], "lacks these keys of"),
        ({"w": torch.ones(2, 3), "n": torch.ones(2).int(), "x": torch.ones(1)}, [], ": x; choose"),
        ({"w": torch.ones(3, 2), "n": torch.ones(2).int()}, [], "'w' is float32 [3, 2] in"),
        ({"w": torch.ones(2, 3), "n": torch.ones(2)}, [], "'n' is float32 [2] in"),
        (
            {"w": torch.ones(2, 3).to(torch.float8_e4m3fn), "n": torch.ones(2).int()},
            [],
            "without its scales",
        ),
        (None, ["--include", "n"], "nothing to average"),
        (None, ["--weights", "1"], "has 1 number for 2 sources"),
        (None, ["--weights", "0,0"], "one must be above 0"),
        (None, ["--weights", "1,-1"], "numbers from 0 up"),
        (None, ["--weights", "1,inf"], "must be finite"),
    ],
)
def test_what_cannot_be_averaged_is_refused(tmp_path, other, flags, reason):
    last = {"w": torch.ones(2, 3), "n": torch.ones(2).int()}
    save_file(other or last, tmp_path / "a")
    save_file(last, tmp_path / "b")
    assert reason in refusal(
        "average", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "out", *flags
    )
    assert not (tmp_path / "out").exists()


def test_damage_names_its_source_and_no_source_is_replaced(tmp_path, large):
    first = copy(large, tmp_path / "first")
    assert "overlaps the source" in refusal("average", first, large, "-o", first, "--force")
    flip(first / "__1_0.distcp")
    words = "average", first, large, "-o", tmp_path / "out"
    assert f"error[checksum] huge in {first}/__1_0.distcp" in refusal(*words, status=1)
    (first / "__1_0.distcp").unlink()
    assert f"(in {first})" in refusal(*words, status=1)
    assert not (tmp_path / "out").exists()


def test_many_sources_are_read_once_with_few_descriptors(tmp_path):
    steps = [{"w": torch.randn(700, 512)} for _ in range(32)]
    sources = [
        checkpoints.save(step, tmp_path / str(n), 1 + n % 16, n % 2) for n, step in enumerate(steps)
    ]
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
    read = bytes_read("average", *sources, "-o", tmp_path / "out", preexec_fn=limit)
    assert 1 < read / (32 * steps[0]["w"].nbytes) < 1.05
    mean = exact_mean([step["w"] for step in steps], [1] * 32)
    assert_is_nearest(checkpoints.load(tmp_path / "out")["w"], mean)


def test_buckets_and_mpi_give_the_same_bytes(tmp_path, port, key):
    steps = [{"w": torch.randn(1500, 1600), "b": torch.randn(7)} for _ in range(2)]
    a, b = (
        checkpoints.save(steps[0], tmp_path / "a", 3, 1),
        checkpoints.save(steps[1], tmp_path / "b", 1),
    )
    run("average", a, b, "-o", tmp_path / "alone")
    remote, env = s3.upload(port, a, f"{key}/a"), s3.environment(port)
    printed = finish(
        mpirun(3, "average", remote, b, "-o", f"s3://runs/{key}/out", "--json", env=env)
    )
    assert json.JSONDecoder().raw_decode(printed)[0]["tensors"] == 2
    finish(mpirun(2, "average", a, remote, "-o", tmp_path / "same", env=env))
    assert s3.snapshot(port, f"{key}/out") == snapshot(tmp_path / "alone")
    assert digests(tmp_path / "same") == digests(a)


def test_a_mean_that_its_dtype_cannot_hold_is_refused(tmp_path):
    wide, narrow, out = tmp_path / "wide", tmp_path / "narrow", tmp_path / "out"
    torch.save({"w": torch.tensor([1e6, torch.inf])}, wide)
    torch.save({"w": torch.zeros(2).half()}, narrow)
    allow_loss("overflow", "too large for their dtype: w", out, "average", wide, narrow, "-o", out)
    assert torch.load(out)["w"].isinf().all()
    run("average", wide, narrow, "-o", out, "--dtype", "float32", "--force")
    assert torch.load(out)["w"].tolist() == [5e5, torch.inf]


def test_no_source_loses_its_optimizer_to_the_output(tmp_path):
    steps = [tmp_path / "step-1", tmp_path / "step-2"]
    for step in steps:
        for part in "model", "optimizer":
            checkpoints.save({part: torch.rand(4)}, step / part, 1)
    before = snapshot(tmp_path)
    for step in steps:
        target = step / "optimizer"
        assert "overlaps the source" in refusal("average", *steps, "-o", target, "--force")
        assert "overlaps the source" in refusal("convert", step, target, "--to", "dcp", "--force")
    assert snapshot(tmp_path) == before


def step_of(n):
    """A training state in which every number is `n`."""

    def number(*shape):
        return torch.full(shape, float(n))

    return {
        "encoder": {"w": number(2, 2), "temperature": number(), "ids": number(3).long()},
        "criterion": {"logit_scale": number()},
        "solver": {
            "state": {0: {"step": number(), "exp_avg": number()}, 1: {"step": number(1)}},
            "param_groups": [{"lr": number(), "params": [0, 1]}],
        },
        "optimizer": {"fp32_param": {"temperature": number()}, "grad_scaler": {"scale": number(1)}},
        "scaler": {"scale": number(1)},
        "scheduler": {"base_lrs": number(2)},
        "step": number(),
        "score": number(),
    }


@pytest.mark.parametrize("flags", [["--to", "torch"], ["--world-size", 2, "--dtype", "float16"]])
def test_learned_scalars_are_averaged_and_counters_are_not(tmp_path, flags):
    sources = [tmp_path / "a.pt", tmp_path / "b.pt"]
    for n, path in zip((1, 3), sources):
        torch.save(step_of(n), path)
    found = report("average", *sources, "-o", tmp_path / "out", *flags)
    stats = report("inspect", tmp_path / "out", "--stats")["tensors"]
    values = {tensor["key"]: tensor["stats"]["max"] for tensor in stats}
    means = {"encoder.w", "encoder.temperature", "criterion.logit_scale"}
    means |= {"solver.state.0.exp_avg", "optimizer.fp32_param.temperature"}
    assert values == {key: 2 if key in means else 3 for key in values}
    assert set(values) - means <= set(key_actions(found, "copy"))


def test_the_scalars_of_a_flat_file_go_by_their_names(tmp_path):
    for n in 1, 3:
        scalars = {
            key: torch.tensor(float(n)) for key in ("gate", "global_step", "best_loss", "lr")
        }
        save_file(scalars | {"w": torch.ones(2)}, tmp_path / str(n))
    run("average", tmp_path / "1", tmp_path / "3", "-o", tmp_path / "out")
    found = {key: t.item() for key, t in load_file(tmp_path / "out").items() if key != "w"}
    assert found == {"gate": 2, "global_step": 3, "best_loss": 3, "lr": 3}


@pytest.mark.parametrize(
    "codes_key, dtype, scales_key, scales_dtype",
    [
        ("up.qweight", torch.int32, "up.scales", torch.float16),
        ("up.weight", torch.uint8, "up.weight.absmax", torch.float32),
        ("up.weight", torch.int8, "up.SCB", torch.float32),
        ("up.B", torch.int32, "up.s", torch.float16),
        ("up.indices", torch.int16, "up.centroids.weight", torch.float16),
        ("up.weight._data", torch.int8, "up.weight._scale", torch.float32),
        ("moe.up_blocks", torch.uint8, "moe.up_scales", torch.uint8),
        ("optim.state.0.state1", torch.uint8, "optim.state.0.absmax1", torch.float32),
    ],
)
def test_packed_tensors_are_refused(tmp_path, codes_key, dtype, scales_key, scales_dtype):
    packed = {codes_key: torch.ones(4, 4, dtype=dtype), scales_key: torch.ones(4).to(scales_dtype)}
    save_file(packed | {"norm.weight": torch.ones(4)}, tmp_path / "a")
    said = refusal("average", tmp_path / "a", tmp_path / "a", "-o", tmp_path / "out")
    assert f"means nothing without its scales: {codes_key};" in said


def test_an_integer_buffer_beside_a_scale_is_not_packed(tmp_path):
    buffers = {"attn.bias": torch.ones(1, 4, 4).byte(), "attn.index": torch.ones(4, 4).int()}
    buffers["state.index"] = torch.ones(4).int()
    save_file(buffers | {"attn.scale": torch.ones(4), "state.scale": torch.ones(4)}, tmp_path / "a")
    found = report("average", tmp_path / "a", tmp_path / "a", "-o", tmp_path / "out")
    assert set(key_actions(found, "copy")) == set(buffers)


def packed_weight():
    return torch.quantize_per_tensor(torch.rand(4, 4), 0.01, 0, torch.qint8), None


@pytest.mark.parametrize(
    "hide", [lambda: (torch.rand(3), 1), lambda: torch.nn.Linear(2, 2), packed_weight]
)
def test_weights_inside_objects_are_a_loss_unless_they_are_equal(tmp_path, hide):
    constant = (torch.rand(3), 1)
    for n, name in enumerate("ab"):
        state = {"w": torch.full((2,), float(n)), "head": hide(), "mean": constant}
        torch.save(state, tmp_path / name)
    out = tmp_path / "out"
    allow_loss(
        "unaveraged",
        "last source's: head\n",
        out,
        "average",
        tmp_path / "a",
        tmp_path / "b",
        "-o",
        out,
    )
    found = torch.load(out, weights_only=False)
    assert found["w"].tolist() == [0.5, 0.5] and str(found["head"]) == str(state["head"])


def test_the_weights_of_a_further_part_are_a_loss_unless_they_are_equal(tmp_path):
    for name, head in ("a", 1.0), ("b", 1.0), ("c", 2.0):
        model_cases.write_model(tmp_path / name, {"model_type": "other"}, {"w": torch.rand(2)})
        save_file({"v.weight": torch.full((2,), head)}, tmp_path / name / "value_head.safetensors")
    run("average", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "same")
    out = tmp_path / "out"
    allow_loss(
        "unaveraged", "value_head", out, "average", tmp_path / "a", tmp_path / "c", "-o", out
    )
    assert load_file(out / "value_head.safetensors")["v.weight"].tolist() == [2, 2]


def test_flat_buckets_must_be_cut_alike(tmp_path):
    state = {"w": torch.rand(12), "optimizer.distributed.dp_group_idx_0.param": torch.rand(12)}
    two, three = (checkpoints.save(state, tmp_path / name, n) for name, n in (("a", 2), ("b", 3)))
    words = "-o", tmp_path / "out", "--force"
    assert "cut these flat arrays differently" in refusal("average", two, three, *words)
    run("average", two, three, *words, "--include", "w")
    run("average", two, two, *words)


@pytest.mark.parametrize(
    "names, counts, last",
    [
        (["step-1000.pt", "step-1500.pt", "step-500.pt"], None, 1),
        (["run/step-10/model/w.pt", "run/step-9/model/w.pt"], None, 0),
        (["epoch=10-loss=0.1.ckpt", "epoch=9-loss=0.3.ckpt"], None, 0),
        (["model_1000.pt", "model_500.pt"], None, 0),
        (["1000/w.pt", "500/w.pt"], None, 0),
        (["last.pt", "step-500.pt"], [900, 500], 0),
        (["ckpt-0.pt", "ckpt-1.pt"], [900, 500], 0),
        (["base/w.pt", "run/step-20.pt", "run/step-10.pt"], None, 1),
        (["loss=0.40-epoch=10.ckpt", "loss=0.51-epoch=9.ckpt"], None, 0),
        (["epoch=1-loss=0.2.ckpt", "epoch=1-loss=0.3.ckpt"], [900, 500], 0),
        (["ep0-ba1000-rank0.pt", "ep0-ba500-rank0.pt"], None, 0),
        (["checkpoint_1_1000.pt", "checkpoint_1_500.pt"], None, 0),
        (["seed42_1000.pt", "seed42_500.pt"], None, 0),
        # The others are no steps of one run.
        (["a/step-20.pt", "b/step-10.pt"], [20, 10], 1),
        (["run1/step-20.pt", "run2/step-10.pt"], [20, 10], 1),
        (["seed-10.pt", "seed-9.pt"], [900, 500], 1),
        (["lr1-step-20.pt", "lr3-step-10.pt"], None, 1),
        (["lr0.01-step-20.pt", "lr0.1-step-10.pt"], None, 1),
        (["run1_seed10.pt", "run1_seed9.pt"], [900, 500], 1),
        (["math/w.pt", "code/w.pt"], [900, 500], 1),
        (["m2.pt", "m1.pt"], None, 1),
    ],
)
def test_the_steps_of_one_run_are_taken_oldest_first(tmp_path, names, counts, last):
    sources = [tmp_path / name for name in names]
    for n, path in enumerate(sources):
        path.parent.mkdir(parents=True, exist_ok=True)
        count = {"step": counts[n]} if counts else {}
        torch.save({"w": torch.full((2,), float(n)), "source": n} | count, path)
    words = "average", *sources, "-o", tmp_path / "out", "--force"
    run(*words)
    assert torch.load(tmp_path / "out")["source"] == last
    weights = "--weights", ",".join(str(n + 1) for n in range(len(names)))
    if last == len(names) - 1:
        run(*words, *weights)
    else:
        assert refusal(*words, *weights).rstrip().endswith(str(sources[last]))


def test_a_mean_on_ranks_keeps_its_config_and_can_be_exported(tmp_path, models):
    case = models / "megatron-qwen3"
    flags = "--model", case / "hf", "--world-size", 2
    run("average", case / "ckpt", case / "hf", "-o", tmp_path / "mean", *flags)
    assert report("convert", tmp_path / "mean", tmp_path / "hf", "--to", "hf")["warnings"] == []
    assert model_cases.config_of(tmp_path / "hf") == model_cases.config_of(case / "hf")
    assert digests(tmp_path / "hf") == digests(case / "hf")


@pytest.mark.parametrize("with_head", ["a", "b"])
def test_weights_that_the_model_has_no_place_for_are_a_loss_in_any_source(tmp_path, with_head):
    config, out = {"model_type": "other"}, tmp_path / "out"
    for n, name in enumerate(["base", "a", "b"]):
        head = {"head.weight": torch.ones(2, 3)} if name == with_head else {}
        tensors = {"fc.weight": torch.full((2, 2), float(n))} | head
        model_cases.write_model(tmp_path / name, config, tensors)
    words = "average", tmp_path / "a", tmp_path / "b", "-o", out, "--model", tmp_path / "base"
    allow_loss("unplaced", "head.weight", out, *words)
    model_cases.assert_same(model_cases.weights(out), {"fc.weight": torch.full((2, 2), 1.5)})


def test_a_module_may_be_named_like_training_state(tmp_path):
    for n in 1, 3:
        model = torch.nn.ModuleDict({"loops": torch.nn.MultiheadAttention(2, 1)})
        torch.nn.utils.vector_to_parameters(torch.full((24,), float(n)), model.parameters())
        state = {"gen": model.state_dict(), "scheduler": {"base_lrs": torch.full((2,), float(n))}}
        torch.save(state, tmp_path / str(n))
    run("average", tmp_path / "1", tmp_path / "3", "-o", tmp_path / "out")
    found = torch.load(tmp_path / "out")
    assert all((tensor == 2).all() for tensor in found["gen"].values())
    assert found["scheduler"]["base_lrs"].tolist() == [3, 3]
