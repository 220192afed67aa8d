"""An output of plain weights leaves training state out by its nature, and no weight in silence."""

import checkpoints
import pytest
import torch
from harness import allow_loss, codes, key_actions, refusal, report
from model_cases import assert_same, config_of, weights, write_model
from safetensors.torch import load_file
from zero_files import TAG, Layout, Parameter, Training, edit

MODEL = {"a.weight": torch.rand(3, 2), "norm.num_batches_tracked": torch.tensor(4)}
CONFIG = {"model_type": "other"}


def step_of(folder, state, config=CONFIG):
    torch.save(state, write_model(folder, config) / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize(
    "value",
    [(torch.ones(2), torch.ones(2)), torch.eye(2).to_sparse(), torch.nn.Linear(2, 2)],
    ids=["tuple", "sparse", "module"],
)
@pytest.mark.parametrize("target", ["safetensors", "hf", "base"])
def test_an_object_with_weights_inside_is_a_loss(tmp_path, value, target):
    source, out = step_of(tmp_path / "in", MODEL | {"head": value}), tmp_path / "out"
    base = write_model(tmp_path / "base", CONFIG, MODEL)
    flags = ["hf", "--model", base] if target == "base" else [target]
    allow_loss("unplaced", "head", out, "convert", source, out, "--to", *flags)
    assert_same(load_file(out) if out.is_file() else weights(out), MODEL)


def test_other_objects_are_lines_of_the_plan(tmp_path):
    objects = {"epoch": 3, "best": (torch.tensor(0.5), 7), "rng": (torch.rand(2), 1)}
    objects |= {"a._extra_state": (torch.ones(2),), "optimizer": (torch.ones(2),)}
    torch.save(MODEL | objects, tmp_path / "in.pt")
    done = report("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "safetensors")
    assert (done["warnings"], key_actions(done).keys()) == ([], objects.keys())


def test_a_model_loses_a_weight_that_has_no_values(tmp_path):
    state = MODEL | {"b.weight": torch.ones(2, device="meta")}
    source, out = step_of(tmp_path / "in", state), tmp_path / "out"
    allow_loss("unplaced", "b.weight", out, "convert", source, out, "--to", "hf")
    assert_same(weights(out), MODEL)


def test_a_model_loses_the_frozen_weights_that_its_job_did_not_save(tmp_path):
    trained = Parameter("a", torch.ones(4), {"exp_avg": torch.ones(4)})
    job = Training({"stage": 3}, [[trained]], frozen={"frozen": torch.ones(4)})
    source, out = Layout(job, 2).write(tmp_path / "run") / TAG, tmp_path / "out"
    unsaved = {"frozen_param_shapes": None, "frozen_param_fragments": None}
    edit(source, "*model_states*", lambda content: content.update(unsaved))
    allow_loss("unplaced", "frozen", out, "convert", write_model(source, CONFIG), out, "--to", "hf")
    assert weights(out).keys() == {"a"}


def test_a_model_has_no_training_state_and_keeps_weights_of_similar_names(tmp_path):
    names = ["rng_proj.weight", "optimal.cost", "scaler.mean", "callbacks.0.weight"]
    model = MODEL | {name: torch.rand(2) for name in names}
    state = {"opt.state.0.exp_avg": torch.ones(2), "opt.state.0.step": torch.tensor(3.0)}
    state |= {"opt.param_groups": 1, "rng_state": torch.get_rng_state()}
    state |= {"a._extra_state": torch.ones(2).byte(), "dataloader.seen": torch.ones(2)}
    done = report(
        "convert", step_of(tmp_path / "in", model | state), tmp_path / "out", "--to", "hf"
    )
    assert (done["warnings"], key_actions(done).keys()) == ([], state.keys())
    assert_same(weights(tmp_path / "out"), model)


@pytest.mark.parametrize(
    ("code", "key"), [("unplaced", "block._flat_param"), ("unmerged-adapter", "q.lora_A.weight")]
)
def test_tensors_that_a_model_would_pass_over_are_a_loss(tmp_path, code, key):
    model = MODEL | {key: torch.ones(4)}
    source, out = step_of(tmp_path / "in", model), tmp_path / "out"
    allow_loss(code, key, out, "convert", source, out, "--to", "hf")
    assert_same(weights(out), model)
    (source / "config.json").unlink()
    assert "no-config" in codes(
        report("convert", source, tmp_path / "bare", "--to", "hf")["warnings"]
    )


def test_a_head_beside_the_model_is_a_loss_and_each_other_key_has_its_line(tmp_path):
    base, out = write_model(tmp_path / "base", CONFIG, MODEL), tmp_path / "out"
    state = {"model": MODEL, "ema": MODEL, "best": torch.tensor(0.5), "order": torch.arange(3)}
    torch.save(state | {"value_head": {"weight": torch.ones(1, 2)}}, tmp_path / "in.pt")
    convert = ["convert", tmp_path / "in.pt", out, "--to", "hf", "--model", base]
    allow_loss("unplaced", "value_head.weight", out, *convert)
    assert_same(weights(out), MODEL)
    done = report(*convert, "--force", "--allow", "unplaced")
    assert key_actions(done, "rewrite").keys() == {f"model.{key}" for key in MODEL}
    others = {"best", "order", "value_head.weight"}
    assert key_actions(done).keys() == {f"ema.{key}" for key in MODEL} | others
    seen = report("inspect", tmp_path / "in.pt", "--model", base)
    assert codes(seen["warnings"]) == {"unverified"}


def test_a_bias_with_the_name_of_a_mask_is_a_weight(tmp_path):
    model = MODEL | {"enc.attn.bias": torch.rand(4)}
    source = step_of(tmp_path / "in", model | {"dec.attn.bias": torch.ones(1, 1, 4, 4)})
    base = write_model(tmp_path / "base", CONFIG, model)
    done = report("convert", source, tmp_path / "out", "--to", "hf", "--model", base)
    assert key_actions(done).keys() == {"dec.attn.bias"}
    assert_same(weights(tmp_path / "out"), model)


def test_a_layer_that_the_framework_lacks_is_a_loss(models, tmp_path):
    base, out = models / "megatron-qwen3/hf", tmp_path / "out"
    model = weights(base) | {"mtp.fc.weight": torch.ones(2, 2)}
    source = write_model(tmp_path / "in", config_of(base), model)
    allow_loss("unplaced", "mtp.fc.weight", out, "convert", source, out, "--to", "megatron")
    report("convert", base, tmp_path / "plain", "--to", "megatron")
    assert_same(checkpoints.load(out / "release"), checkpoints.load(tmp_path / "plain/release"))


def test_added_tokens_are_not_cut_off_as_padding(models, tmp_path):
    base, out = models / "megatron-qwen3/hf", tmp_path / "out"
    rows = config_of(base)["vocab_size"]
    grown = {k: torch.cat([t, t[:2]]) if len(t) == rows else t for k, t in weights(base).items()}
    tuned = write_model(tmp_path / "tuned", config_of(base) | {"vocab_size": rows + 2}, grown)
    report("convert", tuned, tmp_path / "run", "--to", "megatron")
    convert = ["convert", tmp_path / "run", out, "--to", "hf", "--model"]
    assert "would be taken for padding" in refusal(*convert, base)
    report(*convert, tuned / "config.json")
    assert_same(weights(out), grown)
