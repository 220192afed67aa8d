"""What a writer changes beside Megatron's optimizer: its groups, its form and its manifest."""

import collections
import hashlib
import json
import shutil

import bucket_files
import checkpoints
import pytest
import torch
from bucket_files import Job, Model
from harness import DEMO, complaints, digests, fixture, key_actions, refusal, report, run
from optimizer_cases import CASES

MODEL_SPACE = fixture("ecosystem/megatron-0.12-model-space-tp2-dp2")
COMMON = "common_state/shard_0_1"


def common_state(step):
    if (step / "common.pt").exists():
        return torch.load(step / "common.pt", weights_only=False)
    return json.loads(run("get", step, COMMON).stdout)[0]


def expert_flags(optimizer):
    return [group["is_expert_parallel"] for group in optimizer["optimizer"]["param_groups"]]


def with_common_file(folder, **parallel):
    job = Job(Model(experts=4), dp=2, has_common_file=True, **parallel)
    return bucket_files.write(folder, job, bucket_files.random_state(job))


@pytest.mark.parametrize("case", CASES)
def test_a_resharded_run_has_the_state_the_steps_and_the_loss_scale(tmp_path, optimizers, case):
    source, out = optimizers / case / "run", tmp_path / "out"
    expected = json.loads((optimizers / case / "expected.json").read_text())
    done = report("reshard", source, out, "--world-size", 3)

    step = out / "iter_0000003"
    checkpoints.assert_holds(checkpoints.load(step), expected["tensors"])
    assert not [key for key in checkpoints.read_index(step).state_dict_metadata if "idx_" in key]
    common = common_state(step)
    assert common["content_metadata"]["distrib_optim_sharding_type"] == "fully_reshardable"
    is_apart = CASES[case].saved.ep > 1
    for optimizer in common["optimizer"].values() if is_apart else [common["optimizer"]]:
        assert optimizer["param_state_sharding_type"] == "fully_reshardable"
        for group in optimizer["optimizer"]["param_groups"]:
            assert [group["step"], group["lr"]] == expected["counters"]["step_and_rate"]
        assert ("grad_scaler" in optimizer) == ("float16" in case)
    assert done["resumes"].startswith("Megatron resumes the optimizer at any TP, PP")
    assert any(".bucket_idx_0.param" in key for key in key_actions(done, "rewrite"))
    assert "megatron-optimizer" not in [warning["code"] for warning in done["warnings"]]
    run("diff", source, out, "--values")


def test_the_chunks_are_dealt_out_evenly_and_not_cut_through_the_layers(tmp_path):
    job = Job(Model(hidden=32, queries_keys_values=96, ffn=64), stages=(6,), tp=2)
    source = bucket_files.write(tmp_path / "in", job, bucket_files.random_state(job))
    run("reshard", source, tmp_path / "out", "--world-size", 7)
    entries = checkpoints.read_index(tmp_path / "out").state_dict_metadata
    for prefix in ("", "optimizer.state.exp_avg."):
        chunks = entries[f"{prefix}decoder.layers.mlp.linear_fc2.weight"].chunks
        assert [tuple(chunk.sizes) for chunk in chunks] == [(1, 32, 32)] * 12
    loads = collections.Counter()
    for item, place in checkpoints.read_index(tmp_path / "out").storage_data.items():
        if item.offset is not None:
            entry = entries[item.fqn]
            elements = entry.chunks[item.index].sizes.numel()
            loads[place.relative_path] += elements * entry.properties.dtype.itemsize
    assert len(loads) == 7 and max(loads.values()) < 1.1 * min(loads.values())


def test_the_manifest_lists_the_new_files(tmp_path, optimizers):
    source = optimizers / "float32-tp2-pp2/run/iter_0000003"
    done = report("reshard", source, tmp_path / "out", "--world-size", 2, "--compress", "zstd")

    manifest = json.loads((tmp_path / "out/integrity.json").read_text())
    names = [".metadata", "__0_0.distcp", "__1_0.distcp", "metadata.json"]
    sums = [hashlib.sha256((tmp_path / "out" / name).read_bytes()).hexdigest() for name in names]
    assert manifest == {"algorithm": "sha256", "files": dict(zip(names, sums))}
    assert done["bytes"] == sum(file.stat().st_size for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize("name", ["metadata.json", "__1_0.distcp"])
def test_a_new_manifest_does_not_vouch_for_a_file_that_fails_the_old(tmp_path, optimizers, name):
    source = shutil.copytree(optimizers / "float32-tp2-pp2/run/iter_0000003", tmp_path / "in")
    (source / name).write_bytes((source / name).read_bytes() + b"\n")
    said = refusal("reshard", source, tmp_path / "out", "--world-size", 2, status=1)
    assert name in said and "does not have the SHA-256" in said


def test_a_common_file_is_rewritten_and_takes_the_key_flags_too(tmp_path):
    source = with_common_file(tmp_path / "in")
    run("reshard", source, tmp_path / "out", "--world-size", 2, "--set", "iteration=9")
    common = common_state(tmp_path / "out")
    assert common["iteration"] == 9
    assert common["optimizer"]["optimizer"]["param_groups"][0]["step"] == bucket_files.STEP
    assert common["content_metadata"]["chained_optim_avoid_prefix"] is True


@pytest.mark.parametrize("saved_ep", [1, 2])
def test_experts_are_given_an_optimizer_or_lose_it(tmp_path, saved_ep):
    source = with_common_file(tmp_path / "in", ep=saved_ep)
    other = "together" if saved_ep > 1 else "apart"
    said = run("reshard", source, tmp_path / "as-saved", "--world-size", 2).stdout
    assert f"for another job give --experts {other}" in said

    # The second source is in today's form already.
    for name in ("in", "as-saved"):
        for experts in ("apart", "together"):
            flags = ("--world-size", 2, "--experts", experts, "--force")
            run("reshard", tmp_path / name, tmp_path / experts, *flags)
        apart, together = (
            common_state(tmp_path / one)["optimizer"] for one in ("apart", "together")
        )
        assert {number: expert_flags(one) for number, one in apart.items()} == {
            0: [False],
            1: [True],
        }
        assert expert_flags(together) == [False]


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        (DEMO, ["--experts", "apart"], "no distributed optimizer that --experts applies to"),
        (DEMO, ["--upgrade-optimizer"], "no distributed optimizer that --upgrade-optimizer"),
        (DEMO, ["--experts", "alone"], "apart or together"),
        (MODEL_SPACE, ["--experts", "together"], "`reshard --upgrade-optimizer` writes today's"),
        (MODEL_SPACE, ["--upgrade-optimizer", "--experts", "apart"], "its model has no experts"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused_by_plan_too(tmp_path, source, flags, reason):
    assert reason in refusal("reshard", source, tmp_path / "out", "--world-size", 2, *flags)
    assert reason in refusal("plan", source, "--world-size", 2, *flags)


def in_the_shape_of(weight, blocks):
    grid = blocks.shape[:-1]
    block = [size // count for size, count in zip(weight.shape, grid)]
    interleaved = [dim for n in range(len(grid)) for dim in (n, n + len(grid))]
    return blocks.reshape(*grid, *block).permute(interleaved).reshape(weight.shape)


@pytest.mark.parametrize("is_cut_anew", [False, True])
def test_the_model_space_form_is_kept_unless_it_is_upgraded(tmp_path, is_cut_anew):
    warnings = report("reshard", MODEL_SPACE, tmp_path / "kept", "--world-size", 3)["warnings"]
    assert "--upgrade-optimizer" in json.dumps(warnings)
    assert digests(tmp_path / "kept") == digests(MODEL_SPACE)

    source = tmp_path / "kept" if is_cut_anew else MODEL_SPACE
    run("reshard", source, tmp_path / "out", "--world-size", 2, "--upgrade-optimizer")

    stored, wanted = checkpoints.load(tmp_path / "kept"), {}
    for key, tensor in stored.items():
        weight = stored[key.split(".", 3)[3]] if key.startswith("optimizer.") else None
        new_key = key.replace(".fp32_param.", ".param.")
        wanted[new_key] = tensor if weight is None else in_the_shape_of(weight, tensor)
    found = checkpoints.load(tmp_path / "out")
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key], wanted[key]) for key in wanted)
    common = report("inspect", tmp_path / "out/common.pt", "--include", "optimizer.param_state*")
    assert [one["repr"] for one in common["objects"]] == ["'fully_reshardable'"]
    assert common["tensors"] == []
    assert complaints(tmp_path / "out") == []


def test_an_optimizer_that_is_not_distributed_gets_no_warning(tmp_path):
    weight = torch.rand(4, 2)
    state = {"w": weight.bfloat16(), "optimizer.state.fp32_param.w": weight}
    assert complaints(checkpoints.save(state, tmp_path / "in", 2)) == []
