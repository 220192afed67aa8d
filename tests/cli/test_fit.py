"""Whether a folder's weights fit the config beside them. transformers and PEFT judge the same rules
in interop/test_loading.py."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import complaints, refusal, run
from safetensors.torch import save_file
from tiny_llama import CONFIG, EMBEDDING, HEAD, SIZES, llama


def without(*texts):
    return {key: t for key, t in llama().items() if not any(text in key for text in texts)}


def prefixed(prefix):
    return {prefix + key: tensor for key, tensor in llama().items()}


def body():
    return {key.removeprefix("model."): tensor for key, tensor in without(HEAD).items()}


def placeholders():
    return {key: t if t.dim() == 1 else torch.empty(0) for key, t in llama().items()}


def packed(name, dtype):
    return {
        key.replace("proj.weight", f"proj.{name}"): t[:2].to(dtype) if "proj" in key else t
        for key, t in llama().items()
    }


def model_folder(folder, tensors, **settings):
    """A setting of None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {k: v for k, v in (CONFIG | SIZES | settings).items() if v is not None}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def misfit(folder, *flags, status=1):
    found = complaints(folder, *flags, status=status)
    (finding,) = [one for one in found if one["code"] == "misfit"]
    assert finding["severity"] == ("error" if status else "warning")
    return finding["message"]


CLASSIFIER = {"architectures": ["LlamaForSequenceClassification"]}
# Granite has Llama's tensors, and is judged by its constructors alone.
GRANITE = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
TIED = {"tie_word_embeddings": True}
DAMAGE = {
    "placeholders": (placeholders(), {}, "without gathering"),
    "flat": ({k: t.flatten() for k, t in llama().items()}, {}, "matrices are flat"),
    "compiled": (prefixed("_orig_mod."), {}, "torch.compile"),
    "parallel": (prefixed("module."), {}, "DistributedDataParallel"),
    "held": (prefixed("policy."), {}, "start with 'policy.'"),
    "foreign": ({"blocks.0.wq": torch.rand(8, 8)}, {}, "none of these names"),
    "stage": (llama(layers=1), {}, "no tensor of model.layers.1"),
    "no-layers": (llama(layers=0), {}, "no tensor of model.layers,"),
    "module": (without("layers.1.mlp"), {}, "model.layers.1.mlp.down_proj.weight"),
    "norm": (without("model.norm"), GRANITE, "model.norm.weight"),
    "width": (llama(), GRANITE | {"intermediate_size": 16}, "intermediate_size = 16"),
    "heads": (llama(), {"num_key_value_heads": 1}, "makes it [4, 8]"),
    "tokens": (llama(rows=23), {}, "Tokens or padding were added"),
    "head": (without(HEAD), {}, "set tie_word_embeddings"),
    "embedding": (without(EMBEDDING), {}, EMBEDDING),
    "both-ends": (without(EMBEDDING, HEAD), TIED, EMBEDDING),
    "score": (without(HEAD), CLASSIFIER, "score.weight"),
    "labels": (without(HEAD) | {"score.weight": torch.rand(3, 8)}, CLASSIFIER, "has 2 labels"),
    "under-a-head": (llama(layers=1), CLASSIFIER, "no tensor of model.layers.1"),
    "bare": (body(), {"architectures": ["LlamaModel"], "vocab_size": 30}, "vocab_size = 30"),
}
SOUND = {
    "whole": (llama(), {}),
    "tied": (without(HEAD), TIED),
    "tied-other-end": (without(EMBEDDING), TIED),
    "bare": (body(), {"architectures": ["LlamaModel"]}),
    "bare-under-the-bases-config": (body(), {}),
    "no-class": (without(HEAD), {"architectures": None}),
    "classifier": (without(HEAD) | {"score.weight": torch.rand(2, 8)}, CLASSIFIER),
    "own-head": (without(HEAD) | {"v_head.weight": torch.rand(1, 8)}, {}),
    "own-class": (prefixed("policy."), {"architectures": ["LlamaForPlanning"]}),
    "old-buffer": (llama() | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(2)}, {}),
    "mtp": (llama(layers=3) | {"model.layers.2.eh_proj.weight": torch.rand(8, 16)}, {}),
    "defaults": (llama(rows=32000), {"vocab_size": None}),
    "unknown-type": (llama(layers=1), {"model_type": "mine"}),
    "gptq": (packed("qweight", torch.int32), {"quantization_config": {"quant_method": "gptq"}}),
    "awq-unstated": (packed("qweight", torch.int32), {}),
    "four-bits": (packed("weight", torch.uint8), {}),
    "four-bits-as-floats": (packed("weight", torch.bfloat16), {"quantization_config": {"a": 1}}),
    "per-layer": (without("layers.1.mlp"), {"per_layer_config": {"1": {"skip": ["mlp"]}}}),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_misfit_is_damage_and_says_why(tmp_path, case):
    tensors, settings, cause = DAMAGE[case]
    assert cause in misfit(model_folder(tmp_path, tensors, **settings), "--quick")


@pytest.mark.parametrize("case", SOUND)
def test_what_loads_is_sound(tmp_path, case):
    tensors, settings = SOUND[case]
    assert complaints(model_folder(tmp_path, tensors, **settings)) == []


@pytest.mark.parametrize("value", [None, "x", -1, 0, 1.5, 2**40, [], [1], {"a": 1}], ids=str)
def test_an_odd_config_gets_a_verdict(tmp_path, value):
    for name in [*CONFIG, *SIZES, "auto_map", "text_config", "head_dim", "tie_word_embeddings"]:
        model_folder(tmp_path, llama(), **{name: value})
        assert {one["code"] for one in complaints(tmp_path, status=(0, 1))} <= {"misfit"}, name


def test_own_code_makes_it_a_warning(tmp_path):
    model_folder(tmp_path, llama(layers=1), auto_map={"AutoModel": "mine.Model"})
    assert "model.layers.1" in misfit(tmp_path, status=0)


def test_surplus_layers_are_a_warning(tmp_path):
    assert "set it to 3" in misfit(model_folder(tmp_path, llama(layers=3)), status=0)


def test_ties_are_compared_by_value(tmp_path):
    tensors = llama()
    model_folder(tmp_path, tensors, **TIED)
    assert complaints(tmp_path, "--quick") == []
    assert "values differ" in misfit(tmp_path, status=0)
    model_folder(tmp_path, tensors | {HEAD: tensors[EMBEDDING].clone()}, **TIED)
    assert complaints(tmp_path) == []


def test_a_file_that_is_never_loaded_is_no_damage(tmp_path):
    torch.save(placeholders(), model_folder(tmp_path, llama()) / "pytorch_model.bin")
    assert all(one["severity"] == "warning" for one in complaints(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    assert "placeholders" in misfit(tmp_path)


def test_keys_that_are_left_out_are_not_missing(tmp_path):
    assert complaints(model_folder(tmp_path, llama()), "--exclude", "*mlp*") == []


def test_latest_passes_over_a_misfit(tmp_path):
    model_folder(tmp_path / "checkpoint-1", llama())
    model_folder(tmp_path / "checkpoint-2", placeholders())
    done = run("latest", tmp_path)
    assert done.stdout.strip().endswith("checkpoint-1") and "placeholders" in done.stderr


def test_latest_keeps_a_step_that_resumes_from_its_shards(tmp_path):
    for step, tensors in enumerate([llama(), placeholders()], 1):
        folder = model_folder(tmp_path / f"checkpoint-{step}", tensors)
        dcp.save({"model": llama()}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    assert run("latest", tmp_path).stdout.strip().endswith("checkpoint-2")


def test_an_export_is_held_to_the_same_check(tmp_path):
    folder = model_folder(tmp_path / "in", without("layers.1.mlp"), **GRANITE)
    said = refusal("convert", folder, tmp_path / "out", "--to", "hf")
    assert "model.layers.1.mlp.down_proj.weight" in said and not (tmp_path / "out").exists()


MODULE = "base_model.model.model.layers.0.self_attn.q_proj"


def factors(a=(4, 8), b=(8, 4), name=""):
    shapes = {"A": a, "B": b}
    return {f"{MODULE}.lora_{x}{name}.weight": torch.rand(s) for x, s in shapes.items() if s}


def adapter_folder(folder, tensors, **settings):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        (factors(), {"r": 2}, "the rank 2"),
        (factors(), {"rank_pattern": {"q_proj": 6}}, "the rank 6"),
        (factors(a=(0,), b=(0,)), {}, "placeholders"),
        (factors(a=(2, 8), b=(4, 4)), {}, "cannot be multiplied"),
        (factors(b=None), {}, "has no B"),
        (factors(name=".default"), {}, "pass over keys"),
        ({}, {}, "no tensors"),
    ],
)
def test_an_adapter_that_does_not_load(tmp_path, tensors, settings, cause):
    assert cause in misfit(adapter_folder(tmp_path, tensors, **settings))


@pytest.mark.parametrize(
    "settings",
    [{}, {"r": 2, "rank_pattern": {r"layers\.0\..*": 4}}, {"r": 2, "peft_type": "ADALORA"}],
)
def test_an_adapter_that_loads(tmp_path, settings):
    assert complaints(adapter_folder(tmp_path, factors(), **settings)) == []
