"""Megatron's default optimizer checkpoint is read as each parameter's state, or not at all."""

import json
import math
import random
import shutil

import bucket_files
import checkpoints
import pytest
import torch
from bucket_files import Job, Model
from harness import allow_loss, bytes_read, codes, complaints, digests, refusal, report, run
from optimizer_cases import CASES

MASTER = "optimizer.state.param."
FC2 = "decoder.layers.mlp.linear_fc2.weight"


def digests_of(state):
    return {key: checkpoints.describe(tensor)["sha256"] for key, tensor in state.items()}


def saved(folder, job, edit=lambda state: None):
    torch.manual_seed(0)
    state = bucket_files.random_state(job)
    edit(state)
    return bucket_files.write(folder, job, state), state


def why_in_buckets(source, out):
    """The reason that `reshard` gives for keeping the buckets, which it must keep whole."""
    warnings = report("reshard", source, out, "--world-size", 2)["warnings"]
    [warning] = [one for one in warnings if one["code"] == "megatron-optimizer"]
    assert digests(out) == digests(source)
    assert any(".bucket_idx_" in key for key in digests(out))
    assert complaints(source) == []
    return warning["message"]


def flip_a_bit(step, place):
    with open(step / place.relative_path, "r+b") as file:
        file.seek(place.offset)
        record = file.read(place.length)
        nan = torch.tensor(torch.nan).numpy().tobytes()
        file.seek(place.offset + record.index(nan))
        file.write(b"\x01")


@pytest.mark.parametrize("case", CASES)
def test_the_state_is_that_of_megatrons_own_save_by_parameter(optimizers, case):
    expected = json.loads((optimizers / case / "expected.json").read_text())["tensors"]
    tensors = report("inspect", optimizers / case / "run", "--digest")["tensors"]
    fields = ("dtype", "shape", "sha256")
    assert {one["key"]: {name: one[name] for name in fields} for one in tensors} == expected
    assert complaints(optimizers / case / "run", "--finite") == []


def random_job(rng):
    pp = rng.choice([1, 2, 3])
    stages = [rng.randint(1, 2) for _ in range(pp * (rng.choice([1, 2]) if pp > 1 else 1))]
    experts, tp = rng.choice([0, 4]), rng.choice([1, 2, 4])
    ep = rng.choice([1, 2]) if experts else 1
    is_tied, has_engine, is_grouped = (rng.random() < 0.5 for _ in range(3))
    # Norms of 4 and of 8 elements then tell the orders apart, or do not.
    model = Model(rng.choice([4, 8]), 16, 12, 20, experts, is_tied, has_engine, is_grouped)
    dp, bucket_size = ep * rng.randint(1, 3), rng.choice([math.inf, 1, 300])
    return Job(model, stages, tp, pp, dp, ep, bucket_size, has_common_file=rng.random() < 0.5)


@pytest.mark.parametrize("seed", range(12))
def test_any_parallelism_and_either_order_gives_each_parameter_its_state(tmp_path, seed):
    source, state = saved(tmp_path / "in", random_job(random.Random(seed)))
    run("reshard", source, tmp_path / "out", "--world-size", 1 + seed % 3)
    assert digests_of(checkpoints.load(tmp_path / "out")) == digests_of(state)


def test_get_and_diff_speak_of_parameters(tmp_path):
    def change_a_moment(state):
        state[f"optimizer.state.exp_avg.{FC2}"][1, 2, 7] = 5

    before, _ = saved(tmp_path / "a", Job(tp=2, dp=3))
    after, _ = saved(tmp_path / "b", Job(stages=(1, 1), pp=2), change_a_moment)
    assert run("get", after, f"optimizer.state.exp_avg.{FC2}", "--slice", "1,2,7").stdout == "5.0\n"
    said = run(
        "diff", before, after, "--values", "--top", 1, "--include", "optimizer.*", status=1
    ).stdout
    assert f"optimizer.state.exp_avg.{FC2}" in said


def test_a_record_that_views_a_larger_storage_is_read_from_its_offset(tmp_path, monkeypatch):
    def behind_other_values(tensor):
        return torch.stack([tensor + 1, tensor])[1]

    monkeypatch.setattr(torch.Tensor, "clone", behind_other_values)
    source, state = saved(tmp_path / "in", Job(dp=2))
    monkeypatch.undo()
    assert digests(source) == digests_of(state)


def test_nan_in_a_parameter_is_damage_and_nan_between_them_is_not(tmp_path):
    key = f"optimizer.state.exp_avg_sq.{FC2}"
    source, _ = saved(tmp_path / "in", Job(), lambda state: state[key][1, 0, 3].fill_(torch.nan))
    [found] = complaints(source, "--finite", status=1)
    assert (found["code"], found["key"]) == ("non-finite", key)
    assert "1 NaN and 0 Inf, the first at [1, 0, 3]" in found["message"]


def test_damage_in_the_padding_is_found(tmp_path):
    source, _ = saved(tmp_path / "in", Job(model=Model(vocabulary=16, is_tied=True)))
    places = checkpoints.read_index(source).storage_data
    gap = next(at for item, at in places.items() if "exp_avg" in item.fqn and item.offset == (8,))
    flip_a_bit(source, gap)
    [found] = complaints(source, status=1)
    assert found["code"] == "checksum" and found["key"].endswith("exp_avg[8:64]")


def test_a_file_of_another_save_is_damage(tmp_path):
    job = Job(tp=2, dp=2)
    source, _ = saved(tmp_path / "in", job)
    later = bucket_files.write(tmp_path / "later", job, bucket_files.random_state(job))
    shutil.copy(later / "__3_0.distcp", source)
    [mixed] = [one for one in complaints(source, status=1) if one["code"] == "mixed-saves"]
    # Each rank of the two holds weights whose master weights the other has.
    assert mixed["file"] == "__1_0.distcp" and "between it and __3_0.distcp," in mixed["message"]
    said = refusal("reshard", source, tmp_path / "out", "--world-size", 2, status=1)
    assert "master weights do not round" in said


@pytest.mark.parametrize(("overlaps", "code"), [(False, "mixed-saves"), (True, "unlike-master")])
def test_two_files_that_disagree_are_damage_unless_the_weights_may_lag(tmp_path, overlaps, code):
    job = Job(dp=2, settings={"overlap_param_gather": overlaps})
    source, _ = saved(tmp_path / "in", job)
    later = bucket_files.write(tmp_path / "later", job, bucket_files.random_state(job))
    shutil.copy(later / "__1_0.distcp", source)
    assert codes(complaints(source, status=int(not overlaps))) == {code}


def test_copies_that_have_drifted_are_a_loss_and_no_damage(tmp_path):
    job, out = Job(tp=2), tmp_path / "out"
    source, state = saved(tmp_path / "in", job)
    key = f"{MASTER}decoder.final_layernorm.weight"
    drifted = bucket_files.write(tmp_path / "drifted", job, state | {key: state[key] + 1})
    shutil.copy(drifted / "__1_0.distcp", source)
    assert codes(complaints(source)) == {"replica-mismatch"}
    allow_loss("drifted-copies", key, out, "reshard", source, out, "--world-size", 2)
    assert digests(out) == digests_of(state)


@pytest.mark.parametrize(
    ("job", "reason", "flags"),
    [
        (Job(Model(experts=4), tp=2), "buckets for TP 1, PP 1, virtual PP 1, EP 1", []),
        (Job(Model(experts=4), bucket_size=1), "other buckets than the job has", []),
        (Job(Model(experts=4), dp=2, ep=2), "give --experts apart", ["--experts", "apart"]),
    ],
)
def test_against_a_job_that_cannot_load_the_buckets_it_takes_a_reshard(
    tmp_path, job, reason, flags
):
    source, _ = saved(tmp_path / "in", Job(Model(experts=4)))
    against = "--against", saved(tmp_path / "job", job)[0]
    [found] = complaints(source, *against, status=1)
    assert found["code"] == "parallelism-mismatch" and reason in found["message"]
    run("validate", source, "--against", saved(tmp_path / "dp", Job(Model(experts=4), dp=3))[0])
    run("reshard", source, tmp_path / "out", "--world-size", 2, *flags)
    run("validate", tmp_path / "out", *against)


def test_a_key_that_damage_hides_is_refused_with_that_reason(tmp_path):
    source, _ = saved(tmp_path / "in", Job(tp=2))
    (source / "__1_0.distcp").unlink()
    assert "the checkpoint is damaged" in refusal("get", source, MASTER + FC2)


def test_ranks_at_different_steps_are_damage(tmp_path, monkeypatch):
    job = Job(stages=(1, 1, 1), pp=3)
    source, state = saved(tmp_path / "in", job)
    monkeypatch.setattr(bucket_files, "STEP", bucket_files.STEP + 1)
    shutil.copy(bucket_files.write(tmp_path / "later", job, state) / "__1_0.distcp", source)
    [found] = complaints(source, status=1)
    assert (found["code"], found["file"]) == ("mixed-saves", "__1_0.distcp")
    assert "the optimizer's step" in found["message"]


@pytest.mark.parametrize("flags", [[], ["--compress", "zstd"], ["--include", "optimizer.*"]])
def test_the_copy_compares_every_master_weight_and_not_only_samples(tmp_path, flags):
    job = Job(model=Model(hidden=64, vocabulary=128))
    key = f"{MASTER}output_layer.weight"
    source, _ = saved(tmp_path / "in", job, lambda state: state[key][-1, -1].add_(1))
    said = refusal("reshard", source, tmp_path / "out", "--world-size", 2, *flags)
    assert "error[unproven-state]" in said and key in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [[], ["--shard-dim", 1], ["--memory", "1MiB", "--threads", 3]])
def test_tensors_of_many_tiles_are_copied_and_proved_in_one_read(tmp_path, flags):
    job = Job(Model(hidden=512, ffn=768, vocabulary=1024), stages=(1,), tp=2, dp=3)
    source, state = saved(tmp_path / "in", job)
    read = bytes_read("reshard", source, tmp_path / "out", "--world-size", 2, *flags)
    assert digests_of(checkpoints.load(tmp_path / "out")) == digests_of(state)
    # The weights are a seventh of the bytes.
    assert read < 1.1 * sum(file.stat().st_size for file in source.iterdir())


def test_an_order_that_the_values_do_not_prove_is_a_loss_and_no_damage(tmp_path):
    def swap_norms(state):
        q, k = (f"decoder.layers.self_attention.{name}_layernorm.weight" for name in "qk")
        state[q], state[k] = state[k], state[q]

    source, _ = saved(tmp_path / "in", Job(tp=2, dp=2), swap_norms)
    assert codes(complaints(source)) == {"unlike-master"}
    out = tmp_path / "out"
    allow_loss("unproven-state", "q_layernorm", out, "reshard", source, out, "--world-size", 2)
    run("reshard", source, tmp_path / "weights", "--world-size", 2, "--exclude", "optimizer.*")


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (Job(settings={"tensor_model_parallel_size": 2}), "do not fill those of dp_group_idx_0"),
        (Job(settings={"moe_mlp_glu_interleave_size": 2}), "moe_mlp_glu_interleave_size is 2"),
        (Job(settings={"pipeline_model_parallel_size": None}), "parallel_size is null"),
        (Job(stages=(1, 0, 1, 1), pp=2), "do not fill"),
        # The first norm and the projection then have one length.
        (Job(Model(hidden=4), tp=4, settings={"transformer_impl": None}), "more than one order"),
    ],
)
def test_buckets_that_the_settings_do_not_explain_stay(tmp_path, job, reason):
    assert reason in why_in_buckets(saved(tmp_path / "in", job)[0], tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b".q_layernorm.", b".x_layernorm.", "self_attention.x_layernorm.weight"),
        (b"param_torch:bfloat16", b"param_torch:uint8___", "uint8"),
        (b"bucket_idx_0.param", b"bucket_idx_0.other", "lacks its master weights"),
    ],
)
def test_buckets_with_unknown_names_stay(tmp_path, old, new, reason):
    source, _ = saved(tmp_path / "in", Job())
    (source / ".metadata").write_bytes((source / ".metadata").read_bytes().replace(old, new))
    assert reason in why_in_buckets(source, tmp_path / "out")
    said = refusal("reshard", source, tmp_path / "x", "--world-size", 2, "--experts", "together")
    assert "--experts cannot be applied" in said and reason in said


def test_buckets_that_were_cut_anew_stay_and_their_padding_is_no_damage(tmp_path):
    def save_cut_anew(folder, edit):
        saved(folder, Job(has_common_file=True))
        tensors = checkpoints.load(folder)
        edit(next(tensor for key, tensor in tensors.items() if key.endswith(".exp_avg")))
        (folder / ".metadata").unlink()
        return checkpoints.save(tensors, folder, 1)

    source = save_cut_anew(tmp_path / "in", lambda bucket: None)
    assert "no longer cut as its job saved it" in why_in_buckets(source, tmp_path / "out")
    found = complaints(source, "--finite")
    assert found and all("may all be the padding" in one["message"] for one in found)
    diverged = save_cut_anew(tmp_path / "diverged", lambda bucket: bucket[64].fill_(torch.inf))
    assert "non-finite" in codes(complaints(diverged, "--finite", status=1))


@pytest.mark.parametrize("layout", ["Et||t|tL", "E(t*1)||(t|)*1t,L", [["t"], [], ["t"], ["t"]]])
def test_the_layout_tells_which_stage_is_empty(tmp_path, layout):
    job = Job(stages=(1, 0, 1, 1), pp=2, has_common_file=True)
    source, state = saved(tmp_path / "in", job)
    common = torch.load(source / "common.pt", weights_only=False)
    settings = vars(common.pop("args")) | {"pipeline_model_parallel_layout": layout}
    torch.save(common, source / "common.pt")
    assert "says what TP and PP" in why_in_buckets(source, tmp_path / "out")
    (source / "run_config.yaml").write_text(json.dumps({"model": {"transformer": settings}}))
    assert digests(source) == digests_of(state)


def test_a_config_above_the_folder_may_name_layers_that_the_job_did_not_have(tmp_path):
    source, state = saved(tmp_path / "dist_ckpt", Job(tp=2, has_common_file=True))
    common = torch.load(source / "common.pt", weights_only=False)
    settings = vars(common.pop("args")) | {"transformer_impl": "transformer_engine"}
    torch.save(common, source / "common.pt")
    (tmp_path / "transformer_config.json").write_text(json.dumps(settings))
    assert digests(source) == digests_of(state)


def test_an_index_with_absurd_sizes_is_refused_quickly(tmp_path):
    sizes = ("tensor", "pipeline", "virtual_pipeline", "expert")
    settings = {f"{axis}_model_parallel_size": 2**20 for axis in sizes}
    source, _ = saved(tmp_path / "in", Job(settings=settings))
    assert "stays in buckets" in why_in_buckets(source, tmp_path / "out")
