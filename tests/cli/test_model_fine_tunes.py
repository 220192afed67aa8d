"""--model on the checkpoints of transformers models, whose keys are their own but for wrappers."""

import json

import checkpoints
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import FIXTURES, codes, key_actions, refusal, report
from model_cases import assert_same, config_of, messages, weights, write_model
from zero_files import Layout, Parameter, Training

EMBEDDING, HEAD = "core.embed.weight", "lm_head.weight"
CONFIG = {"model_type": "other", "dtype": "bfloat16", "tie_word_embeddings": True}


def random_weights(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {EMBEDDING: (9, 4), "core.blocks.0.mix.weight": (5, 4), "core.norm.weight": (4,)}
    return {key: torch.rand(shape, generator=generator) for key, shape in shapes.items()}


TRAINED = random_weights(0)
TIED = TRAINED | {HEAD: TRAINED[EMBEDDING]}


@pytest.fixture
def base(tmp_path):
    """A model of an architecture that no mapping knows."""
    start = {key: tensor.bfloat16() for key, tensor in random_weights(1).items()}
    folder = write_model(tmp_path / "base", CONFIG, start)
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    return folder


def adam_state(model):
    return {"state": {key: {"exp_avg": tensor / 2} for key, tensor in model.items()}}


def save_dcp(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)
    return path


def under_dcp(path):
    return save_dcp({"app": {"model": TIED, "optim": adam_state(TRAINED)}, "step": 3}, path)


def under_wrappers(path):
    def wrapped(key):
        inner = key.replace("blocks.0.", "blocks.0._checkpoint_wrapped_module.")
        return f"_orig_mod._fsdp_wrapped_module.{inner}"

    return save_dcp({"model": {wrapped(key): tensor for key, tensor in TIED.items()}}, path)


def under_ddp(path):
    path.mkdir()
    model = {f"module.{key}": tensor for key, tensor in TIED.items()}
    torch.save({"state_dict": model, "optimizer": adam_state(TRAINED)}, path / "last.pt")
    return path / "last.pt"


def beside_an_average(path):
    average = random_weights(2)
    return save_dcp({"ema": average | {HEAD: average[EMBEDDING]}, "model": TIED}, path)


def as_rank_files(path):
    path.mkdir()
    torch.save(TIED, path / "model_world_size_1_rank_0.pt")
    torch.save(adam_state(TRAINED), path / "optim_world_size_1_rank_0.pt")
    return path


def under_zero(stage):
    def save(path):
        group = [
            Parameter(key, tensor, {"exp_avg": tensor / 2, "exp_avg_sq": tensor / 3})
            for key, tensor in TRAINED.items()
        ]
        return Layout(Training({"stage": stage}, [group], tied={HEAD: EMBEDDING}), 3).write(path)

    return pytest.param(save, id=f"under_zero_{stage}")


SAVERS = [under_dcp, under_wrappers, under_ddp, beside_an_average, as_rank_files]


def export(source, model, out, *flags):
    return report("convert", source, out, "--to", "hf", "--model", model, *flags)


@pytest.mark.parametrize("given", ["", "config.json"], ids=["folder", "config"])
@pytest.mark.parametrize("save", [*SAVERS, under_zero(2), under_zero(3)])
def test_one_command_gives_the_weights_alone_in_their_dtype(base, tmp_path, save, given):
    out = tmp_path / "out"
    document = export(save(tmp_path / "in"), base / given, out)
    assert_same(weights(out), TRAINED)
    assert config_of(out) == CONFIG | {"dtype": "float32"}
    assert (out / "tokenizer.json").exists() == (given == "")
    assert not {"no-config", "optimizer-in-export"} & codes(document["warnings"])


def test_what_is_left_out_is_named(base, tmp_path):
    averaged = export(beside_an_average(tmp_path / "in"), base, tmp_path / "a")
    assert "another copy" in key_actions(averaged)[f"ema.{EMBEDDING}"]
    trained = export(under_dcp(tmp_path / "other"), base, tmp_path / "b")
    assert "training state" in key_actions(trained)[f"app.optim.state.{EMBEDDING}.exp_avg"]
    assert "tied" in key_actions(trained)[f"app.model.{HEAD}"]
    assert averaged["warnings"] == trained["warnings"] == []


def test_include_chooses_the_average(base, tmp_path):
    export(beside_an_average(tmp_path / "in"), base, tmp_path / "out", "--include", "ema.*")
    assert_same(weights(tmp_path / "out"), random_weights(2))


@pytest.mark.parametrize("given", ["", "config.json"], ids=["folder", "config"])
def test_two_models_of_equal_standing_need_a_choice(base, tmp_path, given):
    source = save_dcp({"actor": TRAINED, "critic": random_weights(2)}, tmp_path / "in")
    reason = refusal("convert", source, tmp_path / "out", "--to", "hf", "--model", base / given)
    assert "actor." in reason and "critic." in reason and "--include" in reason


@pytest.mark.parametrize(
    "model, reason",
    [
        (TRAINED | {HEAD: TRAINED[EMBEDDING] + 1}, "tie_word_embeddings"),
        (TRAINED | {"value_head.weight": torch.ones(1, 4)}, "no place for model.value_head.weight"),
        (TRAINED | {"core.norm.weight": torch.ones(5)}, "core.norm.weight"),
        ({key: TRAINED[key] for key in list(TRAINED)[:2]}, "nothing fills core.norm.weight"),
    ],
    ids=["untied", "surplus", "shape", "missing"],
)
def test_weights_that_are_not_the_models_are_refused(base, tmp_path, model, reason):
    source = save_dcp({"model": model}, tmp_path / "in")
    assert reason in refusal("convert", source, tmp_path / "out", "--to", "hf", "--model", base)


def test_rank_files_of_dtensors_export(tmp_path):
    case = FIXTURES / "ranks/verl-fsdp2-flat"
    wanted = {
        key.removeprefix("model."): tensor
        for key, tensor in weights(case).items()
        if key.startswith("model.")
    }
    zeros = {key: torch.zeros_like(tensor) for key, tensor in wanted.items()}
    base = write_model(tmp_path / "base", {"model_type": "other"}, zeros)
    export(case / "ckpt", base, tmp_path / "out")
    assert_same(weights(tmp_path / "out"), wanted)


@pytest.mark.parametrize(
    "step", ["trainer/ckpt/checkpoint-2", "trainer-deepspeed/ckpt/checkpoint-1"]
)
def test_a_trainers_step_is_its_own_model(tmp_path, step):
    source, out = FIXTURES / "steps" / step, tmp_path / "out"
    export(source, source, out)
    assert_same(weights(out), weights(source))
    others = {file.name for file in out.iterdir() if "safetensors" not in file.name}
    assert {"config.json", "generation_config.json"} <= others
    assert not {"optimizer.pt", "scheduler.pt", "trainer_state.json", "global_step1"} & others


@pytest.mark.parametrize("spelling", ["dtype", "torch_dtype"])
def test_the_config_changes_only_in_its_dtype(base, tmp_path, spelling):
    def config(dtype):
        tower = {spelling: dtype, "depth": 2}
        odd = {"limit": [0.0, float("inf")], "name": "é Infinity", "eps": 1e-05, "theta": 10000.0}
        return {"z": None, "model_type": "other", spelling: dtype, "vision_config": tower} | odd

    write_model(base, config("bfloat16"))
    source = save_dcp({"model": TRAINED}, tmp_path / "in")
    export(source, base, tmp_path / "half", "--dtype", "float16")
    assert json.dumps(config_of(tmp_path / "half")) == json.dumps(config("float16"))
    assert_same(weights(tmp_path / "half"), {key: t.half() for key, t in TRAINED.items()})

    export(source, base, tmp_path / "same", "--dtype", "bfloat16")
    assert (tmp_path / "same/config.json").read_bytes() == (base / "config.json").read_bytes()


def test_both_spellings_of_a_config_give_the_same_model(models, tmp_path):
    case = models / "torchtitan-0.3.0-qwen3-moe"
    config = config_of(case / "hf")
    config["dtype"] = config.pop("torch_dtype")
    config["num_local_experts"] = config.pop("num_experts")
    config["rope_parameters"] = {"rope_theta": config.pop("rope_theta"), "rope_type": "default"}
    base = write_model(tmp_path / "base", config)
    export(case / "ckpt", base, tmp_path / "out", "--allow", "unplaced")
    assert_same(weights(tmp_path / "out"), weights(case / "hf"))


def with_fused_experts(tensors, block, gate, up, down):
    """The state dict of transformers 5, which joins a layer's experts as it loads them."""
    fused = {
        key.replace(f".{block}.", ".mlp."): tensor
        for key, tensor in tensors.items()
        if f".{block}.experts." not in key
    }
    for layer in {key.split(f".{block}.")[0] for key in tensors if f".{block}.experts." in key}:
        count = len(tensors[f"{layer}.{block}.gate.weight"])
        gates, ups, downs = (
            torch.stack(
                [tensors[f"{layer}.{block}.experts.{n}.{name}.weight"] for n in range(count)]
            )
            for name in (gate, up, down)
        )
        fused[f"{layer}.mlp.experts.gate_up_proj"] = torch.cat([gates, ups], 1)
        fused[f"{layer}.mlp.experts.down_proj"] = downs
    return fused


@pytest.mark.parametrize("given", ["", "config.json"], ids=["folder", "config"])
@pytest.mark.parametrize(
    "name, names",
    [
        ("torchtitan-0.3.0-qwen3-moe", ("mlp", "gate_proj", "up_proj", "down_proj")),
        ("torchtitan-0.4.0-deepseek-v3", ("mlp", "gate_proj", "up_proj", "down_proj")),
        ("megatron-mixtral-singleton", ("block_sparse_moe", "w1", "w3", "w2")),
    ],
)
def test_fused_experts_are_taken_apart(models, tmp_path, name, names, given):
    wanted = weights(models / name / "hf")
    state = {f"model.{key}": t for key, t in with_fused_experts(wanted, *names).items()}
    source = checkpoints.save(state, tmp_path / "in", 2)
    export(source, models / name / "hf" / given, tmp_path / "out")
    assert_same(weights(tmp_path / "out"), wanted)


def test_a_known_family_has_the_biases_of_its_config_and_loses_its_tied_head(models, tmp_path):
    folder, bias = models / "torchtitan-0.4.0-llama3-tied/hf", "model.layers.0.mlp.down_proj.bias"
    wanted = weights(folder) | {bias: torch.ones(12).bfloat16()}
    model = wanted | {HEAD: wanted["model.embed_tokens.weight"]}
    source = save_dcp({"model": model}, tmp_path / "in")
    biased = write_model(tmp_path / "biased", config_of(folder) | {"mlp_bias": True})
    export(source, biased, tmp_path / "out")
    assert_same(weights(tmp_path / "out"), wanted)
    for unbiased in (folder, folder / "config.json"):
        assert f"no place for model.{bias}" in refusal("inspect", source, "--model", unbiased)
    plain = save_dcp({"model": weights(folder)}, tmp_path / "plain")
    assert f"nothing fills {bias}" in refusal("inspect", plain, "--model", tmp_path / "out")


def test_names_that_nothing_vouches_for_get_a_warning(base, tmp_path):
    source = under_dcp(tmp_path / "in")
    assert "unverified" not in codes(export(source, base, tmp_path / "a")["warnings"])
    alone = export(source, base / "config.json", tmp_path / "b")
    assert "taken as they are" in messages(alone, "unverified")


def test_a_base_with_other_names_is_refused_and_its_config_alone_is_not(base, tmp_path):
    write_model(base, CONFIG, {f"saved.{len(t)}": t for t in random_weights(1).values()})
    source, out = under_dcp(tmp_path / "in"), tmp_path / "out"
    assert "no key has a name of this model" in refusal("inspect", source, "--model", base)
    export(source, base / "config.json", out)
    assert_same(weights(out), TRAINED)


def test_a_head_outside_the_prefix_of_a_flat_file_is_refused(base, tmp_path):
    flat = {f"body.{key}": t for key, t in TRAINED.items()} | {"score.weight": torch.ones(2, 4)}
    source = write_model(tmp_path / "in", CONFIG, flat)
    assert "no place for score.weight" in refusal("inspect", source, "--model", base)


def test_a_tied_copy_that_is_no_head_is_named(base, tmp_path):
    model = TRAINED | {"decoder.embed.weight": TRAINED[EMBEDDING]}
    document = export(save_dcp({"model": model}, tmp_path / "in"), base, tmp_path / "out")
    assert "tied" in key_actions(document)["model.decoder.embed.weight"]
    assert_same(weights(tmp_path / "out"), TRAINED)


def test_a_head_that_transformers_marks_as_untied_stays(base, tmp_path):
    model = TRAINED | {HEAD: TRAINED[EMBEDDING] + 1}
    write_model(base, CONFIG | {"scale_decoder_outputs": False})
    export(save_dcp({"model": model}, tmp_path / "in"), base, tmp_path / "out")
    assert_same(weights(tmp_path / "out"), model)


@pytest.mark.parametrize("given", ["", "config.json"], ids=["folder", "config"])
def test_force_does_not_replace_the_model(base, tmp_path, given):
    command = ["convert", under_dcp(tmp_path / "in"), base, "--to", "hf", "--force"]
    assert "overlaps the source" in refusal(*command, "--model", base / given)


def test_a_file_that_only_has_the_name_of_megatrons_is_not_read(base, tmp_path):
    source = under_dcp(tmp_path / "in")
    (source / "common.pt").write_text("notes")
    assert len(report("inspect", source, "--model", base)["tensors"]) == len(TRAINED)


@pytest.mark.parametrize(
    "text, reason",
    [
        (None, "has no config.json"),
        ("{}", "no model_type"),
        ("{", "is no model's config"),
        ("[]", "is no model's config"),
    ],
)
def test_a_model_without_a_sound_config_is_refused(tmp_path, text, reason):
    (tmp_path / "base").mkdir()
    if text is not None:
        (tmp_path / "base/config.json").write_text(text)
    assert reason in refusal("inspect", under_dcp(tmp_path / "in"), "--model", tmp_path / "base")
