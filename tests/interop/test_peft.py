"""Real PEFT loads the adapters that shardkit exports, and computes what its merged models do.

The libraries are imported inside the tests, so that a quick run does not need them.
"""

import json

import checkpoints
import pytest
import torch
from harness import refusal, report, run, run_script
from model_cases import assert_same, config_of, weights, write_model
from test_models import (  # noqa: F401
    TINY,
    TINY_TOKENS,
    assert_same_logits,
    load_model,
    smol,
    tokens_from,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs(smol, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("jobs")
    torch.save(tokens_from(smol), folder / "tokens.pt")
    run_script("lora_job.py", smol, folder, "fsdp2", "zero3")
    return folder


def with_adapter(model, adapter):
    from peft import PeftModel

    return PeftModel.from_pretrained(model, adapter).eval().requires_grad_(False)


@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_a_real_job_exports_as_an_adapter_and_merged(smol, jobs, tmp_path, strategy):  # noqa: F811
    step, adapter, merged = jobs / strategy / "step", tmp_path / "adapter", tmp_path / "merged"
    assert report("convert", step, adapter, "--to", "hf")["warnings"] == []
    assert_same(weights(adapter), weights(jobs / strategy / "adapter"))
    assert not (adapter / "config.json").exists()
    # A sum that is rounded to the base's bfloat16 would hide a small fault.
    flags = "--to", "hf", "--model", smol, "--dtype", "float32"
    assert report("convert", step, merged, *flags)["warnings"] == []

    tokens, base = tokens_from(merged), load_model(smol, dtype=torch.float32)
    before = base(tokens).logits
    wanted = with_adapter(base, adapter).merge_and_unload()(tokens).logits
    assert (wanted - before).abs().max() > 1
    assert_same_logits(load_model(merged)(tokens).logits, wanted)
    assert weights(merged).keys() == weights(smol).keys()


TIED = {"tie_word_embeddings": True}
GPT2 = {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 50}
BERT = {key: value for key, value in TINY.items() if key != "head_dim"} | {"pad_token_id": 0}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 50}
MIXTURE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SQUARE = {"moe_intermediate_size": TINY["hidden_size"] // 2}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
# Each has transformers' auto class, the model_type and the config.
MODELS = {
    "llama": ("CausalLM", "llama", TINY),
    "tied": ("CausalLM", "llama", TINY | TIED),
    "square": ("CausalLM", "llama", TINY | {"head_dim": 8}),
    "qwen2": ("CausalLM", "qwen2", TINY),
    "gemma2": ("CausalLM", "gemma2", TINY),
    "mixture": ("CausalLM", "qwen3_moe", TINY | MIXTURE),
    "square-mixture": ("CausalLM", "qwen3_moe", TINY | MIXTURE | SQUARE),
    "gpt-oss": ("CausalLM", "gpt_oss", TINY | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("CausalLM", "gpt2", GPT2),
    "classifier": ("SequenceClassification", "bert", BERT),
    "masked": ("MaskedLM", "bert", BERT),
    "t5": ("Seq2SeqLM", "t5", T5),
    "vit": ("ImageClassification", "vit", VIT | {"patch_size": 4, "intermediate_size": 24}),
}
TABLES = ["q_proj", "embed_tokens", "lm_head"]
KEEP_TIE = {"ensure_weight_tying": True}
PATTERNS = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 3, "v_proj": 20}}
VARIANTS = {
    "all-linear": ("llama", {"target_modules": "all-linear"}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", PATTERNS),
    "dora": ("llama", {"use_dora": True, "target_modules": TABLES}),
    "tables": ("llama", {"target_modules": TABLES}),
    "saved": ("llama", {"modules_to_save": ["lm_head", "norm"]}),
    "all-biases": ("qwen2", {"bias": "all"}),
    "own-biases": ("qwen2", {"bias": "lora_only"}),
    "tied": ("tied", {}),
    "tied-head": ("tied", {"target_modules": ["lm_head"]}),
    "tied-embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied-tables": ("tied", {"target_modules": TABLES}),
    "tied-saved-head": ("tied", {"modules_to_save": ["lm_head"]}),
    "tied-saved-embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "kept-tie": ("tied", {"target_modules": TABLES} | KEEP_TIE),
    "kept-tie-saved": ("tied", {"modules_to_save": ["embed_tokens"]} | KEEP_TIE),
    "scaled-embedding": ("gemma2", {"target_modules": TABLES}),
    "beside-experts": ("mixture", {}),
    "experts": ("mixture", {"target_modules": "all-linear"}),
    "square-experts": ("square-mixture", {"target_modules": "all-linear", "use_rslora": True}),
    "one-stack": ("mixture", {"target_parameters": ["experts.down_proj"]}),
    "transposed-experts": ("gpt-oss", {"target_parameters": ["gate_up_proj", "down_proj"]}),
    "some-layers": ("llama", {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "wrong-fan-in": ("square", {"target_modules": ["o_proj"], "fan_in_fan_out": True}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d-and-head": ("gpt2", {"target_modules": ["attn.c_proj", "wte", "lm_head"]}),
    "conv1d-dora": ("gpt2", {"target_modules": ["c_proj"], "use_dora": True}),
    "classifier": (
        "classifier",
        {"target_modules": ["query", "word_embeddings"], "task_type": "SEQ_CLS"},
    ),
    "masked": ("masked", {"target_modules": ["query", "value"]}),
    "encoder-decoder": ("t5", {"target_modules": ["q", "v"]}),
    "convolution": ("vit", {"target_modules": ["projection"], "modules_to_save": ["classifier"]}),
}


def auto_class(name):
    import transformers

    return getattr(transformers, f"AutoModelFor{MODELS[name][0]}")


def logits_of(model):
    if model.config.model_type == "vit":
        inputs = {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)}
    else:
        inputs = {"input_ids": TINY_TOKENS}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TINY_TOKENS
    with torch.no_grad():
        return model.eval()(**inputs).logits


def train_tiny(folder, name, settings, tokens=None):
    """Saves a base, an adapter as PEFT does, and a job's state in DCP. Returns the live model."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig

    torch.manual_seed(0)
    _, model_type, sizes = MODELS[name]
    auto_class(name).from_config(AutoConfig.for_model(model_type, **sizes)).save_pretrained(
        folder / "base"
    )
    model = auto_class(name).from_pretrained(folder / "base")
    if tokens:
        model.resize_token_embeddings(tokens)
    usual = {"r": 3, "lora_alpha": 7, "target_modules": ["q_proj", "v_proj"]}
    model = get_peft_model(model, LoraConfig(**usual | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.add_(torch.randn_like(weight) * 0.05)
    model.save_pretrained(folder / "adapter")
    state = {f"model.{key}": tensor for key, tensor in model.state_dict().items()}
    checkpoints.save(state, folder / "step", 2)
    model.peft_config["default"].save_pretrained(folder / "step")
    return model


def assert_merges_to(folder, name, wanted):
    for source in ("adapter", "step"):
        out = folder / f"merged-{source}"
        run("convert", folder / source, out, "--to", "hf", "--model", folder / "base")
        merged, misfits = auto_class(name).from_pretrained(out, output_loading_info=True)
        assert not any(misfits.values())
        torch.testing.assert_close(logits_of(merged), wanted, rtol=1e-4, atol=1e-5)
    assert_same(weights(folder / "merged-step"), weights(folder / "merged-adapter"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_computes_what_the_live_model_does(tmp_path, variant):
    """merge_and_unload is no judge of tied layers: it adds the update of one to both."""
    name, settings = VARIANTS[variant]
    wanted = logits_of(train_tiny(tmp_path, name, settings))
    base = auto_class(name).from_pretrained(tmp_path / "base")
    assert (logits_of(base) - wanted).abs().max() > 1e-3
    assert_merges_to(tmp_path, name, wanted)
    if "kept-tie" in variant or variant == "tied":
        assert config_of(tmp_path / "merged-step") == config_of(tmp_path / "base")

    run("convert", tmp_path / "step", tmp_path / "exported", "--to", "hf")
    assert torch.equal(logits_of(with_adapter(base, tmp_path / "exported")), wanted)
    configs = [tmp_path / folder / "adapter_config.json" for folder in ("exported", "step")]
    assert json.loads(configs[0].read_text()) == json.loads(configs[1].read_text())


@pytest.mark.parametrize("name", ["llama", "tied"])
@pytest.mark.parametrize(
    "settings", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=len
)
def test_added_tokens_are_kept(tmp_path, name, settings):
    wanted = logits_of(train_tiny(tmp_path, name, settings, tokens=53))
    assert_merges_to(tmp_path, name, wanted)
    assert config_of(tmp_path / "merged-step")["vocab_size"] == 53

    run("convert", tmp_path / "step", tmp_path / "exported", "--to", "hf")
    base = auto_class(name).from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(53)
    assert torch.equal(logits_of(with_adapter(base, tmp_path / "exported")), wanted)


def test_added_tokens_need_both_tables_unless_they_are_tied(tmp_path):
    settings = {"target_modules": ["q_proj", "lm_head"]}
    wanted = logits_of(train_tiny(tmp_path / "tied", "tied", settings, tokens=53))
    assert_merges_to(tmp_path / "tied", "tied", wanted)
    train_tiny(tmp_path, "llama", settings, tokens=53)
    flags = "--to", "hf", "--model", tmp_path / "base"
    said = refusal("convert", tmp_path / "adapter", tmp_path / "out", *flags)
    assert "lacks the 'model.embed_tokens.weight' that goes with it" in said


@pytest.mark.parametrize(
    "name, settings, reason",
    [
        ("qwen2", {"lora_bias": True}, "'lora_bias'"),
        ("llama", {"trainable_token_indices": [1, 2]}, "'trainable_token_indices'"),
        ("llama", {"layer_replication": [[0, 2], [1, 2]]}, "'layer_replication'"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ("square-mixture", {"target_parameters": ["gate_up_proj"]}, "shapes do not tell"),
        ("masked", {"target_modules": ["word_embeddings"]}, "cannot undo only that tie"),
        ("t5", {"target_modules": ["lm_head"]}, "cannot undo only that tie"),
    ],
)
def test_what_is_not_merged_is_named_and_exports_as_an_adapter(tmp_path, name, settings, reason):
    train_tiny(tmp_path, name, settings)
    flags = "--to", "hf", "--model", tmp_path / "base"
    assert reason in refusal("convert", tmp_path / "adapter", tmp_path / "out", *flags)
    run("convert", tmp_path / "step", tmp_path / "out", "--to", "hf")
    # PEFT saves an adapted embedding only if it knows its name.
    found = weights(tmp_path / "out")
    found = {key: t for key, t in found.items() if "word_embeddings.base_layer" not in key}
    assert_same(found, weights(tmp_path / "adapter"))


@pytest.mark.parametrize("targets", [["c_attn", "c_proj"], ["c_attn", "wte"], ["c_fc", "lm_head"]])
def test_a_base_may_lack_the_bodys_prefix(tmp_path, targets):
    """GPT-2 was published so."""
    wanted, base = (
        logits_of(train_tiny(tmp_path, "gpt2", {"target_modules": targets})),
        tmp_path / "base",
    )
    bare = {key.removeprefix("transformer."): tensor for key, tensor in weights(base).items()}
    write_model(base, config_of(base), bare)
    assert_merges_to(tmp_path, "gpt2", wanted)


def test_a_classifier_is_merged_into_a_base_with_another_head(tmp_path):
    settings = {"target_modules": ["query"], "task_type": "SEQ_CLS"}
    wanted = logits_of(train_tiny(tmp_path, "classifier", settings))
    body = {key: t for key, t in weights(tmp_path / "base").items() if key.startswith("bert.")}
    config = config_of(tmp_path / "base") | {"architectures": ["BertForPreTraining"]}
    write_model(tmp_path / "base", config, body | {"cls.predictions.bias": torch.ones(3)})
    assert_merges_to(tmp_path, "classifier", wanted)


def test_a_job_that_saved_its_changed_base_is_merged(tmp_path):
    wanted = logits_of(train_tiny(tmp_path, "llama", {"init_lora_weights": "pissa"}))
    run("convert", tmp_path / "step", tmp_path / "out", "--to", "hf", "--model", tmp_path / "base")
    assert_same_logits(logits_of(load_model(tmp_path / "out")), wanted)
