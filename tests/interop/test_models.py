"""Real Megatron and transformers compute the same from what shardkit passes between them.

The libraries are imported inside the tests, so that a quick run does not need them.
"""

from pathlib import Path

import pytest
import quantized
import torch
from harness import ROOT, run, run_script
from model_cases import assert_same, config_of, weights, write_model

pytestmark = pytest.mark.slow

TEXT = "A checkpoint may be the only copy of a month of training, so it is checked on the way."
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 50,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
TINY_TOKENS = torch.arange(32).view(2, 16)


@pytest.fixture(scope="module")
def smol():
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


def tokens_from(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids


def load_model(folder, **options):
    from transformers import AutoModelForCausalLM

    model, misfits = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(misfits.values())
    return model.eval().requires_grad_(False)


def tiny_model(model_type, **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | more))


def megatron_logits(folder, tokens, work, *flags):
    torch.save(tokens, work / "logits.tokens")
    run_script("megatron_job.py", folder, work / "logits", *flags)
    return torch.load(work / "logits")


def assert_same_logits(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=5e-4)


@pytest.mark.parametrize("target", ["megatron", "torchtitan", "torchtitan:0.3.0"])
def test_real_weights_come_back_with_the_same_bits(smol, tmp_path, target):
    run("convert", smol, tmp_path / "there", "--to", target, "--world-size", 3)
    run("convert", tmp_path / "there", tmp_path / "back", "--to", "hf", "--model", smol)
    assert_same(weights(tmp_path / "back"), weights(smol))
    assert config_of(tmp_path / "back") == config_of(smol)


def test_megatron_gives_transformers_logits_from_real_weights(smol, tmp_path):
    run("convert", smol, tmp_path / "run", "--to", "megatron")
    tokens = tokens_from(smol)
    found = megatron_logits(smol, tokens, tmp_path, "--load", tmp_path / "run")
    assert_same_logits(found, load_model(smol, dtype=torch.float32)(tokens).logits)


@pytest.mark.parametrize(
    "model_type, flags, mapping",
    [
        ("qwen3", ["--qk-layernorm", "--rotary-interleaved"], []),
        ("seed_oss", ["--add-qkv-bias"], ["--mapping", ROOT / "docs/mappings/seed-oss.json"]),
    ],
    ids=["interleaved-rope", "the-docs-example"],
)
def test_transformers_gives_megatrons_logits_from_its_save(tmp_path, model_type, flags, mapping):
    base, source = tmp_path / "base", tmp_path / "run"
    tiny_model(model_type).config.save_pretrained(base)
    wanted = megatron_logits(base, TINY_TOKENS, tmp_path, "--save", source, *flags)
    run("convert", source, tmp_path / "out", "--to", "hf", "--model", base, *mapping)
    assert_same_logits(load_model(tmp_path / "out")(TINY_TOKENS).logits, wanted)


def test_a_fine_tune_under_fsdp2_exports_with_one_command(smol, tmp_path):
    tokens, out = tokens_from(smol), tmp_path / "out"
    torch.save(tokens, tmp_path / "logits.tokens")
    run_script("fine_tune.py", smol, tmp_path / "step", tmp_path / "logits")
    run("convert", tmp_path / "step", out, "--to", "hf", "--model", smol)

    assert weights(out).keys() == weights(smol).keys()
    assert torch.equal(tokens_from(out), tokens)
    model = load_model(out)
    assert model.dtype == torch.float32
    found, before = model(tokens).logits, load_model(smol, dtype=torch.float32)(tokens).logits
    assert_same_logits(found, torch.load(tmp_path / "logits"))
    assert (found - before).abs().max() > 0.1


@pytest.mark.parametrize(
    "model_type, more",
    [
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_oss", {"num_local_experts": 4}),
        ("gemma2", {}),
    ],
)
def test_a_live_state_dict_exports_as_save_pretrained_writes_it(tmp_path, model_type, more):
    model, base = tiny_model(model_type, **more), tmp_path / "base"
    model.save_pretrained(base)
    torch.save({"model": model.state_dict(), "step": 3}, tmp_path / "step.pt")
    run("convert", tmp_path / "step.pt", tmp_path / "out", "--to", "hf", "--model", base)
    assert_same(weights(tmp_path / "out"), weights(base))


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_dequantised_values_are_those_of_transformers(tmp_path, method):
    from transformers import FineGrainedFP8Config, Mxfp4Config

    plain, settings = tmp_path / "plain", {"quant_method": method}
    if method == "fp8":
        tiny_model("qwen3").bfloat16().save_pretrained(plain)
        settings |= {"activation_scheme": "dynamic", "weight_block_size": [16, 8]}
        stored, _ = quantized.fp8_blocks(weights(plain), settings["weight_block_size"])
        unpacking = FineGrainedFP8Config(dequantize=True)
    else:
        tiny_model("gpt_oss", num_local_experts=4).bfloat16().save_pretrained(plain)
        stored, _ = quantized.mxfp4(weights(plain))
        unpacking = Mxfp4Config(dequantize=True)
    config = config_of(plain) | {"quantization_config": settings}
    source = write_model(tmp_path / "in", config, stored)

    run("convert", source, tmp_path / "out", "--to", "hf", "--model", source)
    wanted = load_model(source, quantization_config=unpacking).state_dict()
    assert_same(load_model(tmp_path / "out").state_dict(), wanted)
