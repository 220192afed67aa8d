"""How a loss is refused and accepted, and the losses that belong to no one format."""

import shutil

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import (
    DEMO,
    FIXTURES,
    allow_loss,
    codes,
    complaints,
    digests,
    key_actions,
    losses,
    refusal,
    report,
    run,
    snapshot,
)
from safetensors.torch import load_file, save_file
from steps import left_out, plain_step, said, saved, two_part_step
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

MEGATRON = FIXTURES / "ecosystem/megatron-0.12-model-space-tp2-dp2/ckpt"


def test_a_refusal_lists_every_loss_and_ends_with_their_flags(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "out.pt"
    words = "convert", step, out, "--to", "torch", "--rename", "absent=x"
    assert losses(*words).keys() == {"lost-state", "unused-flag"}
    assert refusal(*words).endswith("add --allow unused-flag --allow lost-state\n")
    assert losses(*words, "--allow", "lost-state").keys() == {"unused-flag"}
    assert losses(*words, "--dry-run").keys() == {"lost-state", "unused-flag"}
    assert not out.exists()
    accepted = report(*words, "--allow", "lost-state,unused-flag")["warnings"]
    assert codes(accepted) == {"lost-state", "unused-flag"}
    assert {warning["severity"] for warning in accepted} == {"warning"}


def test_plan_refuses_as_reshard_does(tmp_path):
    flags = "--world-size", 2, "--exclude", "optimizer.*"
    assert losses("plan", DEMO, *flags) == losses("reshard", DEMO, tmp_path / "out", *flags)
    assert codes(report("plan", DEMO, *flags, "--allow", "unused-flag")["warnings"]) == {
        "unused-flag"
    }


@pytest.mark.parametrize(
    ("code", "hint"), [("overflo", "did you mean 'overflow'"), ("checksum", "those are lost-state")]
)
def test_only_a_loss_can_be_allowed(tmp_path, code, hint):
    found = refusal("reshard", DEMO, tmp_path / "out", "--world-size", 2, "--allow", code)
    assert f"'{code}' is no loss" in found and hint in found


def test_a_late_loss_leaves_an_earlier_output_as_it_was(tmp_path):
    save_file({"w": torch.tensor([1.0, 7e4])}, tmp_path / "in.safetensors")
    words = "convert", tmp_path / "in.safetensors", tmp_path / "out", "--to", "dcp"
    run(*words)
    before = snapshot(tmp_path / "out")
    assert losses(*words, "--dtype", "float16", "--force").keys() == {"overflow"}
    assert snapshot(tmp_path / "out") == before


def test_one_file_has_no_room_for_the_state_beside_the_weights(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "out.pt"
    words = "convert", step, out, "--to", "torch"
    left = "optimizer_0, rng_state_{0..1}.pth, scheduler.pt, trainer_state.json"
    allow_loss("lost-state", left, out, *words)
    assert digests(out) == digests(step / "pytorch_model_fsdp_0")


@pytest.mark.parametrize(
    "words",
    [
        ["convert", "STEP", "OUT", "--to", "safetensors"],
        ["convert", "STEP", "OUT", "--to", "torch", "--include", "model.*"],
        ["convert", "STEP", "OUT", "--to", "torch", "--exclude", "optimizer.*"],
        ["average", "STEP", "STEP", "-o", "OUT"],
    ],
)
def test_an_output_of_only_weights_leaves_the_state_out_by_its_nature(tmp_path, words):
    paths = {"STEP": two_part_step(tmp_path / "step"), "OUT": tmp_path / "out"}
    written = report(*(paths.get(word, word) for word in words))
    assert written["warnings"] == []
    assert {"optimizer_0/.metadata", "scheduler.pt"} <= left_out(written)


def test_other_weights_that_stay_behind_get_a_warning(tmp_path):
    step = plain_step(tmp_path / "step")
    torch.save({"w": torch.zeros(4, 3)}, step / "discriminator.pt")
    written = report("convert", step, tmp_path / "out", "--to", "safetensors")
    assert said(written["warnings"], "dropped").endswith("left out: discriminator.pt")


def test_lightnings_meta_file_goes_into_the_one_file(tmp_path):
    step, out = saved("lightning"), tmp_path / "one.ckpt"
    assert report("convert", step, out, "--to", "torch")["warnings"] == []
    found, meta = torch.load(out), torch.load(step / "meta.pt")
    assert {key: found[key] for key in meta} == meta
    assert digests(out) == digests(step)


def test_data_loader_state_beside_a_runs_steps_is_not_left_behind(tmp_path):
    source = tmp_path / "run"
    checkpoints.save({"w": torch.rand(6, 2)}, source / "iter_0000010", 2)
    (source / "latest_checkpointed_iteration.txt").write_text("10")
    state = source / "energon/iter_0000010/mp_rank_00_000"
    state.mkdir(parents=True)
    torch.save({"offset": 40}, state / "train_dataloader_dprank000.pt")
    out = tmp_path / "out"
    allow_loss("lost-state", "../energon", out, "reshard", source, out, "--world-size", 3)
    assert digests(out) == digests(source)


@pytest.mark.parametrize(
    "flags",
    [
        ["--include", "model.*", "--include", "optimizer.*"],
        ["--exclude", "optimizer.*"],
        ["--rename", r"^module\.="],
    ],
)
def test_a_key_flag_that_matches_nothing(tmp_path, flags):
    out = tmp_path / "out"
    allow_loss("unused-flag", flags[-2], out, "reshard", DEMO, out, "--world-size", 3, *flags)
    assert digests(out) == digests(DEMO, *flags)


def test_a_glob_for_a_part_that_the_output_cannot_hold(tmp_path):
    step = two_part_step(tmp_path / "step")
    words = "convert", step, tmp_path / "out", "--to", "safetensors", "--include", "model.*"
    assert "'optimizer.*'" in losses(*words, "--include", "optimizer.*")["unused-flag"]


def test_the_flags_reach_the_parts_that_have_no_ranks(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "out"
    torch.save({"old": torch.ones(3), "private": torch.full((99,), 7.0)}, step / "ema.pt")
    flags = "--exclude", "private", "--rename", "^old$=new", "--set", "last_epoch=5"
    written = report("reshard", step, out, "--world-size", 2, *flags)
    assert written["warnings"] == []
    assert key_actions(written) == {"private": "the key flags leave them out"}
    assert list(torch.load(out / "ema.pt")) == ["new"]
    assert torch.load(out / "scheduler.pt") == {"last_epoch": 5}
    assert (out / "rng_state_1.pth").read_bytes() == (step / "rng_state_1.pth").read_bytes()
    assert report("plan", step, "--world-size", 2, *flags)["actions"] == written["actions"]


def test_a_part_of_which_the_globs_leave_nothing_is_left_out(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "out"
    written = report("reshard", step, out, "--world-size", 2, "--exclude", "last_epoch")
    assert left_out(written) == {"scheduler.pt"}
    assert not (out / "scheduler.pt").exists()


def test_a_pointer_to_such_a_part_is_left_out_with_it(tmp_path):
    step, out = saved("trainer-deepspeed") / "checkpoint-1", tmp_path / "out"
    written = report("reshard", step, out, "--world-size", 2, "--include", "lm_head.*")
    assert "latest" in left_out(written)
    # A head alone is not the model of the config.
    assert codes(complaints(out, status=1)) == {"misfit"}


@pytest.mark.parametrize(
    ("step", "glob", "name", "key"),
    [
        (saved("lightning"), "state_dict.*", "meta.pt", "epoch"),
        (MEGATRON, "decoder.*", "common.pt", "iteration"),
    ],
)
def test_included_shards_keep_the_file_that_they_load_with(tmp_path, step, glob, name, key):
    words = "reshard", step, tmp_path / "out", "--world-size", 3, "--include", glob, "--force"
    run(*words)
    assert (tmp_path / "out" / name).read_bytes() == (step / name).read_bytes()
    run(*words, "--exclude", key)
    assert digests(tmp_path / "out" / name) == digests(step / name, "--exclude", key)
    assert "'absent'" in losses(*words, "--exclude", key, "--include", "absent")["unused-flag"]


def test_a_prefix_for_every_key_spares_the_files_of_training_state(tmp_path):
    step, out = saved("trainer") / "checkpoint-2", tmp_path / "out"
    run("reshard", step, out, "--world-size", 2, "--rename", "^=module.")
    assert all(key.startswith("module.") for key in load_file(out / "model.safetensors"))
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        assert (out / name).read_bytes() == (step / name).read_bytes()


def test_per_rank_files_that_a_flag_changes_are_still_per_rank(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "out"
    for rank in range(2):
        torch.save({"offset": rank, "epoch": 1}, step / f"loader_rank{rank}.pt")
    words = "reshard", step, out, "--world-size", 3, "--set", "epoch=0"
    assert losses(*words).keys() == {"data-position"}
    torch.save({"offset": 0, "epoch": 1}, step / "loader_rank1.pt")
    allow_loss("unused-flag", "loader_rank2.pt", out, *words)
    assert [torch.load(out / f"loader_rank{rank}.pt")["epoch"] for rank in range(3)] == [0, 0, 1]


def test_a_model_beside_its_optimizer_is_rewritten_under_its_own_names(tmp_path):
    step, out = saved("trainer") / "checkpoint-2", tmp_path / "out"
    run("reshard", step, out, "--world-size", 3, "--exclude", "lm_head.*", "--dtype", "bfloat16")
    want = load_file(step / "model.safetensors")
    del want["lm_head.weight"]
    found = load_file(out / "model.safetensors")
    torch.testing.assert_close(found, {k: v.bfloat16() for k, v in want.items()}, rtol=0, atol=0)
    assert sorted(file.name for file in out.iterdir()) == sorted(f.name for f in step.iterdir())
    assert (out / "optimizer.pt").read_bytes() == (step / "optimizer.pt").read_bytes()


def test_shards_of_weights_are_rewritten_with_their_index(tmp_path):
    source, out = FIXTURES / "good/hf_index/ckpt", tmp_path / "out"
    gone, *kept = digests(source)
    run("reshard", source, out, "--world-size", 3, "--keep-format", "--exclude", gone)
    assert digests(out) == {key: digests(source)[key] for key in kept}
    assert (out / "model.safetensors.index.json").exists()
    run("validate", out, "--strict")


def test_a_lone_file_that_keeps_its_format(tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path / "in.pt")
    flags = "--world-size", 2, "--keep-format", "--exclude", "a"
    run("reshard", tmp_path / "in.pt", tmp_path / "out.pt", *flags)
    assert list(torch.load(tmp_path / "out.pt")) == ["b"]


def test_a_part_that_cannot_be_written_is_out_of_reach(tmp_path):
    step, out = two_part_step(tmp_path / "step"), tmp_path / "out"
    shutil.copytree(FIXTURES / "zero/universal-stage2/ckpt", step / "universal")
    words = "reshard", step, out, "--world-size", 2, "--exclude", "*.exp_avg"
    allow_loss("unused-flag", "universal", out, *words)
    assert snapshot(out / "universal") == snapshot(step / "universal")
    assert not (out / "optimizer_0").exists()


def test_rank_files_among_the_files_of_another_part_are_never_copied(tmp_path):
    step, out = shutil.copytree(DEMO, tmp_path / "step"), tmp_path / "out"
    ranks = FIXTURES / "ranks/torch-2.1-one-axis/ckpt"
    shutil.copytree(ranks, step, dirs_exist_ok=True)
    assert "holds one rank's shards" in refusal("reshard", step, out, "--world-size", 3)
    (step / "ema").mkdir()
    for file in ranks.iterdir():
        (step / file.name).rename(step / "ema" / file.name)
    run("reshard", step, out, "--world-size", 3)
    assert report("inspect", out / "ema")["world_size"] == 3


def adam_job(trained):
    """A job whose optimizer has state only for the layers that are named."""
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("used", "idle")})
    optimizer = torch.optim.Adam(model.parameters())
    step_layers(model, optimizer, trained)
    return model, optimizer


def step_layers(model, optimizer, names):
    optimizer.zero_grad()
    sum(model[name](torch.ones(4)).square().sum() for name in names).backward()
    optimizer.step()


def state_of(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def test_optimizer_state_that_only_the_new_job_has_starts_from_zero(tmp_path):
    old, new, out = adam_job(["used"]), adam_job(["used", "idle"]), tmp_path / "out"
    dcp.save(state_of(*old), checkpoint_id=tmp_path / "in", no_dist=True)
    dcp.save(state_of(*new), checkpoint_id=tmp_path / "like", no_dist=True)
    words = "reshard", tmp_path / "in", out, "--like", tmp_path / "like"
    allow_loss("lacks-keys", "optim.state.idle.bias.exp_avg", out, *words)
    state = state_of(*new)
    dcp.load(state, checkpoint_id=out, no_dist=True)
    set_state_dict(*new, model_state_dict=state["model"], optim_state_dict=state["optim"])
    for job in (old, new):
        step_layers(*job, ["used", "idle"])
    torch.testing.assert_close(new[0].state_dict(), old[0].state_dict(), rtol=0, atol=0)


def test_a_parameter_that_has_moments_gets_no_count_of_zero(tmp_path):
    state = state_of(*adam_job(["used", "idle"]))
    dcp.save(state, checkpoint_id=tmp_path / "like", no_dist=True)
    del state["optim"]["state"]["used.weight"]["step"]
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    words = "reshard", tmp_path / "in", tmp_path / "out", "--like", tmp_path / "like"
    allow_loss("lacks-keys", "the output lacks these keys", tmp_path / "out", *words)
    assert digests(tmp_path / "out") == digests(tmp_path / "in")


def test_state_that_an_optimizer_starts_at_one_is_not_filled(tmp_path):
    layer = torch.nn.Linear(2, 2, bias=False)
    state = state_of(layer, torch.optim.NAdam(layer.parameters()))
    dcp.save(state, checkpoint_id=tmp_path / "like", no_dist=True)
    state["optim"]["state"].clear()
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    words = "reshard", tmp_path / "in", tmp_path / "out", "--like", tmp_path / "like"
    run(*words, "--allow", "lacks-keys")
    lacking = digests(tmp_path / "like").keys() - digests(tmp_path / "out").keys()
    assert lacking == {"optim.state.weight.mu_product"}


def test_master_weights_do_not_start_from_zero(tmp_path):
    weights = {"decoder.weight": torch.rand(4, 2)}
    slots = ("exp_avg", "param", "fp32_param")
    state = {f"optimizer.state.{slot}.decoder.weight": torch.rand(4, 2) for slot in slots}
    source = checkpoints.save(weights, tmp_path / "in", 3)
    like, out = checkpoints.save(weights | state, tmp_path / "like", 2), tmp_path / "out"
    written = report("reshard", source, out, "--like", like, "--allow", "lacks-keys")
    assert digests(out).keys() == {"decoder.weight", "optimizer.state.exp_avg.decoder.weight"}
    assert "lacks these keys" in written["warnings"][-1]["message"]


def test_a_weight_that_only_the_new_job_has_is_never_made_up(tmp_path):
    tensors = {"embed.weight": torch.rand(4, 2), "head.weight": torch.rand(4, 2)}
    like = checkpoints.save(tensors, tmp_path / "like", 2)
    source = checkpoints.save({"embed.weight": tensors["embed.weight"]}, tmp_path / "in", 3)
    out = tmp_path / "out"
    words = "reshard", source, out, "--like", like
    allow_loss("lacks-keys", "head.weight", out, *words)
    assert digests(out) == digests(source)
    assert report(*words, "--force", "--copy", "embed.weight=head.weight")["warnings"] == []


def test_keys_that_the_globs_leave_out_are_not_missed(tmp_path):
    written = report("reshard", DEMO, tmp_path / "out", "--like", DEMO, "--include", "model.*")
    assert written["warnings"] == []
    assert all(key.startswith("model.") for key in digests(tmp_path / "out"))
