"""What a merge takes from the job and from the base, and the adapters that are not as they seem."""

import os

import checkpoints
import pytest
import torch
from harness import refusal, report, run
from model_cases import assert_same, weights, write_model
from safetensors.torch import save_file
from test_lora import (  # noqa: F401
    CONFIG,
    PEFT,
    TO_HF,
    as_live,
    factors,
    product,
    toy,
    write_adapter,
    write_settings,
)

# ruff: noqa: F811


def put_adapter_in(folder, tensors, key_of=lambda key: PEFT + key, **settings):
    folder.mkdir(exist_ok=True)
    save_file({key_of(key): t for key, t in tensors.items()}, folder / "adapter_model.safetensors")
    return write_settings(folder, **settings)


def warnings_of(folder):
    return run("validate", folder).stdout


def test_an_adapter_beside_the_base_stays_behind(toy):
    put_adapter_in(toy.model, toy.factors)
    run(*toy.merging(toy.factors))
    assert sorted(os.listdir(toy.out)) == ["config.json", "model.safetensors"]


def test_an_adapter_beside_a_model_is_merged_when_it_is_named(toy):
    both = put_adapter_in(write_model(toy.folder / "both", CONFIG, toy.base), toy.factors)
    assert "adapter_model.safetensors is named as the source" in refusal(*toy.merging_from(both))
    run(*toy.merging_from(both / "adapter_model.safetensors"))
    assert_same(weights(toy.out), toy.merged())
    assert sorted(os.listdir(toy.out)) == ["config.json", "model.safetensors"]


def test_a_whole_state_takes_nothing_from_a_larger_base(toy):
    write_model(toy.model, CONFIG, toy.base | {"block.up.bias": torch.ones(6)})
    assert "nothing fills block.up.bias" in refusal(*toy.merging_from(toy.step()))


def test_the_base_gives_what_is_excluded_from_a_whole_state(toy):
    state = as_live(toy.base, toy.factors)
    packed = state.pop(f"model.{PEFT}block.up.base_layer.weight").to(torch.int32)
    state[f"model.{PEFT}block.up.base_layer.qweight"] = packed
    step = write_settings(checkpoints.save(state, toy.folder / "step", 2))
    run(*toy.merging_from(step), "--exclude", "*.base_layer.*", "--exclude", "*.embed.*")
    assert_same(weights(toy.out), toy.merged())


@pytest.mark.parametrize("merges", [False, True])
@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_a_key_flag_may_not_drop_a_trained_bias(toy, bias, merges):
    write_model(toy.model, CONFIG, toy.base | {"block.up.bias": torch.zeros(6)})
    step = toy.step({f"model.{PEFT}block.up.base_layer.bias": torch.ones(6)}, bias=bias)
    words = toy.merging_from(step) if merges else ("convert", step, toy.out, *TO_HF)
    assert "base_layer.bias', which" in refusal(*words, "--include", "*.default*")


def test_a_module_to_save_that_was_not_saved(toy):
    listed = {"modules_to_save": ["lm_head"]}
    step = checkpoints.save(as_live({}, toy.factors), toy.folder / "in", 2)
    write_settings(step, **listed)
    assert "lacks 'lm_head'" in refusal("convert", step, toy.out, *TO_HF)
    adapter = write_adapter(toy.folder / "adapter", toy.factors, **listed)
    assert "no tensor of 'lm_head'" in warnings_of(adapter)


@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["unheard_of"]},
        {"target_modules": "all-linear"},
        {"target_modules": None},
        {"target_modules": ["up", "down", "embed"], "exclude_modules": "e.*"},
    ],
    ids=str,
)
def test_a_config_may_name_more_than_was_trained(toy, settings):
    run(*toy.merging(toy.factors, **settings))
    assert_same(weights(toy.out), toy.merged())


@pytest.mark.parametrize(
    "prefix, status",
    [("_orig_mod." + PEFT, 1), (PEFT + "_checkpoint_wrapped_module.", 0), ("", 0)],
)
def test_an_export_repairs_the_keys_that_peft_passes_over(toy, prefix, status):
    source = put_adapter_in(toy.folder / "in", toy.factors, lambda key: prefix + key)
    assert "convert --to hf" in run("validate", source, status=status).stdout
    assert report("convert", source, toy.out, *TO_HF)["warnings"] == []
    assert_same(weights(toy.out), {PEFT + key: t for key, t in toy.factors.items()})
    assert "misfit" not in warnings_of(toy.out)


def test_factors_outside_the_targets_are_a_warning(toy):
    source = write_adapter(toy.folder / "in", toy.factors, target_modules=["up"])
    assert "does not target 'block.down'" in warnings_of(source)


@pytest.mark.parametrize(
    "module",
    ["model.vision_tower", "model.vision_tower.vision_model", "vision_tower.vision_model"],
    ids=["5", "4.52", "4"],
)
def test_an_adapter_has_the_names_of_any_transformers(tmp_path, module):
    layer = "encoder.layers.0.mlp.fc1"
    key, stored = f"vision_tower.vision_model.{layer}.weight", torch.randn(6, 4)
    config = {"model_type": "gemma3", "vision_config": {"model_type": "siglip_vision_model"}}
    model = write_model(tmp_path / "base", config, {key: stored})
    tensors = factors(f"{module}.{layer}", (6, 4))
    source = write_adapter(tmp_path / "in", tensors)
    run("convert", source, tmp_path / "out", *TO_HF, "--model", model)
    wanted = stored + 3 * product(tensors, f"{module}.{layer}").float()
    assert_same(weights(tmp_path / "out"), {key: wanted})


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("memory", ["1MiB", "1GiB"])
def test_each_expert_gets_its_own_factors(tmp_path, transposed, memory):
    torch.manual_seed(0)
    base, tensors, wanted = {}, {}, {}
    stacks = ("up", "experts.base_layer", (300, 300), 4), ("down", "experts", (300, 150), 2)
    for name, wrapper, (outputs, inputs), rank in stacks:
        tensors |= factors(wrapper, (outputs, inputs), 5 * rank)
        a = tensors[f"{wrapper}.lora_A.weight"].view(5, rank, inputs)
        b = tensors[f"{wrapper}.lora_B.weight"].view(outputs, rank, 5)
        update = torch.einsum("ore,eri->eio" if transposed else "ore,eri->eoi", b, a) * 6 / rank
        base[f"experts.{name}"] = torch.randn(update.shape)
        wanted[f"experts.{name}"] = base[f"experts.{name}"] + update
    model = write_model(tmp_path / "base", CONFIG, base)
    settings = {"target_parameters": ["up", "down"], "rank_pattern": {r"experts\.up": 4}}
    source = write_adapter(tmp_path / "in", tensors, target_modules=[], **settings)
    run("convert", source, tmp_path / "out", *TO_HF, "--model", model, "--memory", memory)
    assert_same(weights(tmp_path / "out"), wanted)


@pytest.mark.parametrize(
    "shapes, reason",
    [
        ({"up": (3, 4, 4)}, "shapes do not tell"),
        ({"up": (3, 6, 4), "down": (3, 4, 6)}, "shapes do not tell"),
        ({"up": (2, 6, 4)}, "do not fit its target_parameters"),
    ],
)
def test_experts_whose_factors_cannot_be_placed_are_refused(tmp_path, shapes, reason):
    base, tensors = {}, {}
    for (name, shape), wrapper in zip(shapes.items(), ["experts", "experts.base_layer"]):
        base[f"experts.{name}"] = torch.ones(shape)
        tensors |= factors(wrapper, shape[1:], 6)
    model = write_model(tmp_path / "base", CONFIG, base)
    source = write_adapter(tmp_path / "in", tensors, target_modules=[], target_parameters=[*shapes])
    assert reason in refusal("convert", source, tmp_path / "out", *TO_HF, "--model", model)


@pytest.mark.parametrize(
    "rows, config_in, is_kept",
    [
        (11, "base", False),
        (14, "base", True),
        (11, "step", False),
        (14, "step", True),
        (2048, "", False),
        (2049, "", True),
    ],
)
def test_frozen_tables_go_into_an_adapter_if_tokens_were_added(toy, rows, config_in, is_kept):
    tables = {f"{PEFT}{name}.weight": torch.rand(rows, 4) for name in ("embed", "lm_head")}
    base = str(toy.model) if config_in == "base" else "someone/some-model"
    step = toy.step({f"model.{k}": t for k, t in tables.items()}, base_model_name_or_path=base)
    if config_in == "step":
        write_model(step, CONFIG)
    run("convert", step, toy.out, *TO_HF)
    adapter = {PEFT + key: tensor for key, tensor in toy.factors.items()}
    assert_same(weights(toy.out), adapter | tables if is_kept else adapter)
