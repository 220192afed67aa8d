"""`--to hf` takes the step's own config, tokenizer and templates, and the rest from the base."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import FIXTURES, codes, fixture, key_actions, refusal, report, snapshot
from model_cases import assert_same, config_of, messages, weights, write_model
from safetensors.torch import load_file, save_file

ADAPTED = "model.layers.0.self_attn.q_proj"
ADAPTER_CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": [ADAPTED]}


@pytest.fixture
def config(models):
    return config_of(models / "megatron-qwen3/hf")


@pytest.fixture
def tuned(models):
    return {key: tensor + 1 for key, tensor in weights(models / "megatron-qwen3/hf").items()}


@pytest.fixture
def base(tmp_path, models, config):
    return write_model(tmp_path / "base", config, weights(models / "megatron-qwen3/hf"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def trainer_step(folder, tensors, files):
    dcp.save({"model": tensors}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    return write_files(folder, {"trainer_state.json": {}} | files)


def export(source, out, *flags):
    return report("convert", source, out, "--to", "hf", *flags)


@pytest.mark.parametrize(
    ("part", "home", "marker", "named"),
    [
        ("pytorch_model_fsdp_0", ".", "trainer_state.json", "."),
        ("pytorch_model_fsdp_0", ".", "trainer_state.json", "pytorch_model_fsdp_0"),
        ("dist_ckpt", "huggingface", "ckpt_contents.json", "."),
        ("dist_ckpt", "huggingface", "ckpt_contents.json", "dist_ckpt"),
        ("model/dist_ckpt", "model/huggingface", "ckpt_contents.json", "model/dist_ckpt"),
        ("model", "model/.hf_metadata", "step.json", "."),
    ],
)
def test_the_config_and_tokenizer_are_found_where_the_framework_keeps_them(
    tmp_path, config, tuned, out, part, home, marker, named
):
    step = write_files(tmp_path / "step", {marker: {}})
    dcp.save({"model": tuned}, checkpoint_id=step / part, no_dist=True)
    files = {"config.json": config, "tokenizer.json": {}, "chat_template.jinja": "tuned"}
    write_files(step / home, files)
    assert export(step / named, out)["warnings"] == []
    assert set(snapshot(out)) == {*files, "model.safetensors"}
    assert (out / "config.json").read_text() == json.dumps(config)
    assert_same(weights(out), tuned)


def test_a_config_in_some_folder_above_the_path_is_not_the_steps(tmp_path, config, tuned, out):
    write_files(tmp_path, {"config.json": config})
    dcp.save({"model": tuned}, checkpoint_id=tmp_path / "step", no_dist=True)
    assert codes(export(tmp_path / "step", out)["warnings"]) == {"no-config"}
    assert_same(weights(out), {f"model.{key}": tensor for key, tensor in tuned.items()})


def test_a_jobs_settings_are_not_taken_for_its_config(tmp_path, base, config, tuned, out):
    step = trainer_step(tmp_path / "step", tuned, {"config.json": {"lr": 0.1, "model": config}})
    assert export(step, out, "--model", base)["warnings"] == []
    assert config_of(out) == config


def test_an_export_holds_no_optimizer(tmp_path, config, tuned, out):
    state = {key: {"exp_avg": tensor / 2} for key, tensor in tuned.items()}
    step = tmp_path / "step"
    dcp.save({"model": tuned, "optim": {"state": state}}, checkpoint_id=step, no_dist=True)
    document = export(write_files(step, {"config.json": config}), out)
    assert document["warnings"] == []
    assert set(key_actions(document)) == {f"optim.state.{key}.exp_avg" for key in tuned}
    assert_same(weights(out), tuned)


def test_a_flat_optimizer_does_not_keep_the_weights_from_their_names(out):
    assert export(fixture("ecosystem/verl-fsdp1-shardedtensor-w4"), out)["warnings"] == []
    assert {"lm_head.weight", "model.embed_tokens.weight"} < weights(out).keys()


def test_the_steps_config_wins_and_the_setting_is_named(tmp_path, base, config, tuned, out):
    own = config | {"rms_norm_eps": 0.25, "use_cache": False, "eos_token_id": 5}
    step = trainer_step(tmp_path / "step", tuned, {"config.json": own})
    document = export(step, out, "--model", base)
    said = messages(document, "own-config")
    assert "rms_norm_eps is 0.25, not" in said and "eos_token_id" not in said
    assert "config.json: eos_token_id" in key_actions(document, "copy")
    assert config_of(out) == own


def test_a_config_that_is_named_by_itself_overrules_the_steps(tmp_path, base, config, tuned, out):
    step = trainer_step(tmp_path / "step", tuned, {"config.json": config | {"rms_norm_eps": 0.25}})
    said = messages(export(step, out, "--model", base / "config.json"), "own-config")
    assert "overrules" in said and "rms_norm_eps" in said and "not 0.25" in said
    assert config_of(out) == config


def test_the_spellings_of_two_versions_do_not_disagree(tmp_path, base, config, tuned, out):
    plain = {key: value for key, value in config.items() if not key.startswith("rope_")}
    write_model(base, plain | {"rope_theta": 1e4, "rope_scaling": None})
    own = plain | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}
    step = trainer_step(tmp_path / "step", tuned, {"config.json": own})
    assert export(step, out, "--model", base)["warnings"] == []


def test_a_base_of_another_model_type_is_refused(tmp_path, base, config, tuned, out):
    step = trainer_step(tmp_path / "step", tuned, {"config.json": config | {"model_type": "llama"}})
    said = refusal("convert", step, out, "--to", "hf", "--model", base)
    assert "llama" in said and "name the model that the job started from" in said


OF_BASE = {
    "tokenizer.json": "base",
    "vocab.json": "base",
    "tokenizer_config.json": {"from": "base"},
    "special_tokens_map.json": "base",
    "chat_template.jinja": "base",
    "generation_config.json": {"from": "base"},
    "LICENSE": "base",
}


@pytest.mark.parametrize(
    ("own", "gone"),
    [
        ({}, set()),
        ({"chat_template.jinja": "own", "generation_config.json": {"from": "own"}}, set()),
        ({"tokenizer.json": "own"}, {"vocab.json"}),
        ({"tokenizer.model": "own"}, {"tokenizer.json"}),
        (
            {"tokenizer_config.json": {"chat_template": "own"}},
            {"chat_template.jinja", "special_tokens_map.json"},
        ),
    ],
)
def test_no_file_of_the_base_overrides_one_of_the_steps(tmp_path, base, tuned, out, own, gone):
    export(trainer_step(tmp_path / "step", tuned, own), out, "--model", write_files(base, OF_BASE))
    wanted = {name: content for name, content in (OF_BASE | own).items() if name not in gone}
    found = snapshot(out)
    del found["config.json"], found["model.safetensors"]
    assert found == snapshot(write_files(tmp_path / "wanted", wanted))


def test_a_template_inside_the_bases_tokenizer_config_is_kept(tmp_path, base, tuned, out):
    write_files(base, {"tokenizer_config.json": {"chat_template": "base"}})
    step = trainer_step(tmp_path / "step", tuned, {"tokenizer_config.json": {"eos_token": "x"}})
    export(step, out, "--model", base)
    assert (out / "chat_template.jinja").read_text() == "base"


@pytest.mark.parametrize("has_base", [False, True])
def test_the_class_loses_the_prefix_of_fsdp(tmp_path, base, config, tuned, out, has_base):
    source = write_model(
        tmp_path / "in", config | {"architectures": ["FSDPQwen3ForCausalLM"]}, tuned
    )
    assert export(source, out, *(["--model", base] if has_base else []))["warnings"] == []
    assert config_of(out) == config


def test_a_config_that_must_change_keeps_its_other_settings(tmp_path, base, config, tuned, out):
    write_model(base, config | {"limit": float("inf")})
    size = config["vocab_size"]
    grown = {
        key: torch.cat([tensor, tensor[:3]]) if "embed" in key or "lm_head" in key else tensor
        for key, tensor in tuned.items()
    }
    export(trainer_step(tmp_path / "step", grown, {}), out, "--model", base)
    assert config_of(out) == config | {"limit": float("inf"), "vocab_size": size + 3}


@pytest.fixture
def lora_step(tmp_path, config, tuned):
    rows, columns = tuned[f"{ADAPTED}.weight"].shape
    factors = {
        f"base_model.model.{ADAPTED}.lora_A.default.weight": torch.ones(2, columns),
        f"base_model.model.{ADAPTED}.lora_B.default.weight": torch.ones(rows, 2),
    }
    files = {"config.json": config, "adapter_config.json": ADAPTER_CONFIG, "tokenizer.json": {}}
    return trainer_step(tmp_path / "step", factors, files)


def test_an_adapter_gets_no_config_of_a_model(lora_step, out):
    assert export(lora_step, out)["warnings"] == []
    assert set(snapshot(out)) == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "tokenizer.json",
    }
    assert json.loads((out / "adapter_config.json").read_text()) == ADAPTER_CONFIG
    assert len(load_file(out / "adapter_model.safetensors")) == 2


def test_an_adapter_that_the_job_exported_stays_behind(tmp_path, out):
    actor = FIXTURES / "steps/verl-lora/ckpt/global_step_1/actor"
    export(actor, out)
    assert set(snapshot(out)) == {"adapter_config.json", "adapter_model.safetensors"}
    export(actor, tmp_path / "merged", "--model", actor / "huggingface")
    assert set(snapshot(tmp_path / "merged")) == {"config.json", "model.safetensors"}


def test_a_merged_model_gets_no_file_of_its_adapter(tmp_path, lora_step, base, out):
    export(lora_step, tmp_path / "adapter")
    save_file({"v": torch.ones(2)}, tmp_path / "adapter/value_head.safetensors")
    write_files(tmp_path / "adapter", {"README.md": "adapter"})
    export(tmp_path / "adapter", out, "--model", write_files(base, {"README.md": "base"}))
    assert set(snapshot(out)) == {
        "README.md",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "value_head.safetensors",
    }
    assert (out / "README.md").read_text() == "base"


def test_the_base_is_not_replaced_though_its_config_is_unused(tmp_path, base, config, tuned):
    step = trainer_step(tmp_path / "step", tuned, {"config.json": config})
    said = refusal("convert", step, base, "--to", "hf", "--model", base, "--force")
    assert "overlaps the source" in said
