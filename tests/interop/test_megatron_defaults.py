"""What we say of Megatron's settings, against the installed Megatron."""

import dataclasses
import json
import re
import runpy
from concurrent.futures import ProcessPoolExecutor

import pytest
from harness import FIXTURES, ROOT, run
from model_cases import CASES, unpack

pytestmark = pytest.mark.slow

# The settings that an export need not compare, since the tensors show them.
OF_TENSORS = set(
    """add_bias_linear add_qkv_bias ffn_hidden_size gated_linear_unit kv_lora_rank
    moe_ffn_hidden_size moe_layer_freq moe_router_enable_expert_bias num_moe_experts q_lora_rank
    moe_shared_expert_intermediate_size qk_layernorm share_embeddings_and_output_weights""".split()
)


def table(name):
    text = (ROOT / f"formats/mappings/megatron-{name}.json").read_text()
    return json.loads(re.sub(r"(?m)^ *//.*", "", text))


def in_another_process(function, *arguments):
    """Importing Megatron changes how PyTorch reads an index, which would reach the other tests."""
    with ProcessPoolExecutor(1) as process:
        return process.submit(function, *arguments).result()


def model_settings():
    return runpy.run_path(str(FIXTURES / "make/megatron_defaults.py"))["model_settings"]()


def plain_defaults(is_latent):
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    fields = dataclasses.fields(MLATransformerConfig if is_latent else TransformerConfig)
    return json.loads(json.dumps({field.name: field.default for field in fields}, default=str))


def test_each_model_setting_is_classified_once_and_has_its_defaults():
    installed = in_another_process(model_settings)
    groups = table("settings")["shaping"] + table("settings")["harmless"]
    assert sorted(name for group in groups for name in group["names"]) == sorted(installed)
    assert table("defaults")["model"] == installed


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("megatron")])
def test_an_import_has_the_settings_of_the_job_that_saved_the_model(tmp_path, name):
    import yaml

    models = unpack(tmp_path / "models")
    run("convert", models / name / "hf", tmp_path / "start", "--to", "megatron")
    ours = yaml.safe_load((tmp_path / "start/release/run_config.yaml").read_text())["model"]
    theirs = yaml.safe_load((models / name / "ckpt/run_config.yaml").read_text())["model"]
    theirs |= theirs["transformer"]
    defaults = in_another_process(plain_defaults, theirs["multi_latent_attention"])
    shaping = {name for group in table("settings")["shaping"] for name in group["names"]}
    # Megatron derives the first, and a job is free to choose the second.
    names = (shaping | OF_TENSORS) - {"hash_moe_vocab_size", "moe_router_load_balancing_type"}
    if theirs["multi_latent_attention"]:
        names -= {"kv_channels", "num_query_groups", "attention_latent_norm_epsilon"}
    built = defaults | ours
    names &= theirs.keys() & built.keys()
    assert {name: built[name] for name in names} == {name: theirs[name] for name in names}
