"""Each operation of transformers' conversion table, on the few tensors that it concerns.

tests/interop/test_saved_forms.py has whole models, and transformers as their judge.
"""

import pytest
import torch
from harness import refusal, run
from model_cases import assert_same, weights, write_model

LAYER = "model.layers.0."


def rand(*shape):
    return torch.rand(shape)


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def halves_apart(tensor, heads):
    """In each head, the even rows before the odd ones."""
    return tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)


def renamed():
    config = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}
    query, linear = rand(4, 4), rand(4, 3)
    saved = {f"language_model.{LAYER}self_attn.q_proj.weight": query}
    live = {"model.language_model.layers.0.self_attn.q_proj.weight": query}
    projector = {"multi_modal_projector.linear_1.weight": linear}
    return config, saved | projector, live | under("model.", projector)


def stacked_and_joined():
    """Eleven experts, so that the order of their names is not that of their numbers."""
    parts = {"gate": rand(11, 3, 4), "up": rand(11, 3, 4), "down": rand(11, 4, 3)}
    saved = {f"{n}.{name}_proj.weight": t[n] for name, t in parts.items() for n in range(11)}
    live = {"gate_up_proj": torch.cat([parts["gate"], parts["up"]], 1), "down_proj": parts["down"]}
    experts = f"{LAYER}mlp.experts."
    return {"model_type": "olmoe"}, under(experts, saved), under(experts, live)


def split_by_the_config():
    config = {"model_type": "param2moe", "architectures": ["Glm4MoeForCausalLM"]}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 1}
    fused = rand(12, 5)
    live = dict(zip(["q_proj.weight", "k_proj.weight", "v_proj.weight"], fused.split([8, 2, 2])))
    saved = {f"{LAYER}attention.query_key_value.weight": fused}
    return config, saved, under(f"{LAYER}self_attn.", live)


def split_and_permuted():
    config = {"model_type": "kimi_k25", "vision_config": {"num_attention_heads": 2}}
    saved, live = {}, {}
    for kind, fused in ("weight", rand(24, 5)), ("bias", rand(24)):
        saved[f"vision_tower.encoder.blocks.0.wqkv.{kind}"] = fused
        query, key, value = fused.chunk(3)
        parts = {"q": halves_apart(query, 2), "k": halves_apart(key, 2), "v": value}
        live |= {f"{name}_proj.{kind}": part for name, part in parts.items()}
    return config, saved, under("model.vision_tower.layers.0.attn.", live)


def transposed_under_one_name():
    text = {"hidden_size": 4, "moe_intermediate_size": 3}
    live = {"gate_up_proj": rand(2, 6, 4), "down_proj": rand(2, 4, 3)}
    live = under("model.language_model.layers.0.mlp.experts.", live)
    saved = {key: tensor.mT for key, tensor in live.items()}
    return {"model_type": "qwen3_vl_moe", "text_config": text}, saved, live


def legacy_names():
    norm = "bert.embeddings.LayerNorm."
    scale, shift = rand(4), rand(4)
    saved, live = {"gamma": scale, "beta": shift}, {"weight": scale, "bias": shift}
    return {"model_type": "bert"}, under(norm, saved), under(norm, live)


SAVED_SO = [renamed, stacked_and_joined, split_by_the_config, split_and_permuted]
ONLY_LOADED_SO = [transposed_under_one_name, legacy_names]


def exported(tmp_path, tensors, model):
    torch.save({"model": under("net.", tensors)}, tmp_path / "job.pt")
    run("convert", tmp_path / "job.pt", tmp_path / "out", "--to", "hf", "--model", model, "--force")
    return weights(tmp_path / "out")


def blank_base(tmp_path, config, tensors):
    zeros = {key: torch.zeros_like(tensor) for key, tensor in tensors.items()}
    return write_model(tmp_path / "base", config, zeros)


@pytest.mark.parametrize("case", SAVED_SO + ONLY_LOADED_SO)
def test_a_job_in_either_form_takes_the_form_of_its_base(tmp_path, case):
    config, *forms = case()
    for wanted in forms:
        base = blank_base(tmp_path, config, wanted)
        for job in forms:
            assert_same(exported(tmp_path, job, base), wanted)


@pytest.mark.parametrize("case", SAVED_SO)
def test_with_no_base_a_job_takes_the_form_of_save_pretrained(tmp_path, case):
    config, saved, live = case()
    # A class of transformers' own would want all of its tensors.
    base = write_model(tmp_path / "base", config | {"architectures": ["OnlyThesePieces"]})
    assert_same(exported(tmp_path, live, base), saved)
    assert_same(exported(tmp_path, saved, base), saved)


def test_diff_sees_a_job_under_the_saved_names(tmp_path):
    config, saved, live = stacked_and_joined()
    base = write_model(tmp_path / "base", config, saved)
    torch.save(live, tmp_path / "job.pt")
    run("diff", tmp_path / "job.pt", base, "--model", base)
    live[f"{LAYER}mlp.experts.gate_up_proj"][10, 5, 0] += 1
    torch.save(live, tmp_path / "job.pt")
    done = run("diff", tmp_path / "job.pt", base, "--model", base, status=1)
    assert "experts.10.up_proj" in done.stdout and "gate_proj" not in done.stdout


def test_an_expert_that_the_job_lacks_is_refused(tmp_path):
    config, saved, _ = stacked_and_joined()
    base = write_model(tmp_path / "base", config, saved)
    torch.save({key: t for key, t in saved.items() if ".10." not in key}, tmp_path / "job.pt")
    assert "experts.10." in refusal("inspect", tmp_path / "job.pt", "--model", base)


def test_an_operation_that_changes_values_is_refused_by_name(tmp_path):
    saved = {f"{LAYER}mlp.experts.w2_weight": rand(2, 4, 4)}
    base = write_model(tmp_path / "base", {"model_type": "inkling2_loop_text"}, saved)
    torch.save({f"{LAYER}mlp.experts.down_proj": rand(2, 4, 8)}, tmp_path / "job.pt")
    reason = refusal("inspect", tmp_path / "job.pt", "--model", base)
    assert "DequantizeExperts" in reason and "config.json alone" in reason
