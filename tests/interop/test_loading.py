"""`validate` faults a model's folder just when transformers or PEFT would not load it whole.

The libraries are imported inside the tests, so that a quick run does not need them.
"""

import json
import subprocess
import sys

import pytest
import torch
from harness import ROOT, codes, complaints, run
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
TEXT = SIZES | {"num_attention_heads": 2, "vocab_size": 40, "pad_token_id": 0}
LLAMA = TEXT | {"num_key_value_heads": 1}
VISION = SIZES | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
BART = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "vocab_size": 40}
CLASSES = {
    "LlamaForCausalLM": LLAMA,
    "LlamaForSequenceClassification": LLAMA,
    "LlamaModel": LLAMA,
    "Gemma2ForCausalLM": LLAMA,
    "MixtralForCausalLM": LLAMA | {"num_local_experts": 2},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 40},
    "BertModel": TEXT,
    "BertForMaskedLM": TEXT,
    "BertForTokenClassification": TEXT,
    "BartForConditionalGeneration": BART,
    "BartForCausalLM": BART,
    "T5EncoderModel": {"d_model": 16, "num_layers": 1, "d_ff": 8, "vocab_size": 40},
    "ViTForImageClassification": VISION,
    "CLIPTextModel": TEXT,
    "LlavaForConditionalGeneration": {
        "text_config": LLAMA | {"model_type": "qwen3"},
        "vision_config": VISION | {"model_type": "siglip_vision_model"},
    },
}
# For these, every tensor is known.
COMPLETE = ["LlamaForCausalLM", "LlamaForSequenceClassification", "LlamaModel"]


def tiny(name):
    import transformers

    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**CLASSES[name]))


def loads_whole(model_class, folder):
    _, found = model_class.from_pretrained(
        folder, output_loading_info=True, ignore_mismatched_sizes=True
    )
    return not found["missing_keys"] and not found["mismatched_keys"]


def is_faulted(folder):
    errors = [one for one in complaints(folder, status=(0, 1)) if one["severity"] == "error"]
    assert codes(errors) <= {"misfit"}
    return bool(errors)


@pytest.mark.parametrize("name", CLASSES)
def test_a_fault_is_one_for_transformers(tmp_path, name):
    model, file = tiny(name), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    assert complaints(tmp_path) == []
    saved = {key: tensor.clone() for key, tensor in load_file(file).items()}
    for key in (one for one in saved if ".0." not in one and "expert" not in one):
        rest = {other: tensor for other, tensor in saved.items() if other != key}
        for harmed in (rest, rest | {key: torch.cat([saved[key]] * 2)}):
            save_file(harmed, file, {"format": "pt"})
            if is_faulted(tmp_path):
                assert not loads_whole(type(model), tmp_path), key
            elif name in COMPLETE:
                assert loads_whole(type(model), tmp_path), key


@pytest.mark.parametrize(
    "base_name, task",
    [
        ("LlamaForCausalLM", "Sequence"),
        ("MixtralForCausalLM", "Sequence"),
        ("GPT2LMHeadModel", "Token"),
        ("BertForMaskedLM", "Sequence"),
        ("BertModel", "Token"),
    ],
)
@pytest.mark.parametrize("is_lora", [False, True], ids=["whole", "lora"])
def test_a_classifier_is_exported_with_its_language_models_base(tmp_path, base_name, task, is_lora):
    import peft
    import transformers

    base, job, out = tmp_path / "base", tmp_path / "job", tmp_path / "out"
    tiny(base_name).save_pretrained(base)
    auto_class = getattr(transformers, f"AutoModelFor{task}Classification")
    model = auto_class.from_pretrained(base, num_labels=3)
    if is_lora:
        # A pooler that the base lacks is random, so it must be saved.
        config = peft.LoraConfig(
            task_type={"Sequence": "SEQ_CLS", "Token": "TOKEN_CLS"}[task],
            target_modules=["q_proj", "query", "c_attn"],
            init_lora_weights=False,
            modules_to_save=["pooler"],
        )
        model = peft.get_peft_model(model, config)
        model.save_pretrained(job)
    else:
        torch.save({"state_dict": {f"net.{k}": t for k, t in model.state_dict().items()}}, job)
    run("convert", job, out, "--to", "hf", "--model", base)
    assert loads_whole(auto_class, out)
    tokens = torch.tensor([[3, 5, 7]])
    torch.testing.assert_close(
        auto_class.from_pretrained(out)(tokens).logits, model.eval()(tokens).logits
    )


ADAPTERS = [
    ("LoraConfig", {}),
    ("LoraConfig", {"use_dora": True, "use_rslora": True}),
    ("LoraConfig", {"rank_pattern": {"v_proj": 2, "^model.layers.1.self_attn.q_proj": 3}}),
    ("LoraConfig", {"target_modules": ["embed_tokens", "lm_head"]}),
    ("LoraConfig", {"modules_to_save": ["lm_head", "norm"], "lora_bias": True}),
    ("LoraConfig", {"trainable_token_indices": [1, 2]}),
    ("LoraConfig", {"layer_replication": [[0, 2], [1, 2]]}),
    ("LoraConfig", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ("AdaLoraConfig", {"total_step": 10}),
    ("IA3Config", {}),
    ("LoHaConfig", {}),
    ("LoKrConfig", {}),
    ("VeraConfig", {}),
    ("OFTConfig", {"oft_block_size": 4}),
    ("PromptTuningConfig", {"num_virtual_tokens": 2}),
    ("PrefixTuningConfig", {"num_virtual_tokens": 2}),
]


@pytest.mark.parametrize(("kind", "settings"), ADAPTERS, ids=str)
def test_what_peft_saves_is_sound(tmp_path, kind, settings):
    import peft

    base = tiny("MixtralForCausalLM" if "target_parameters" in settings else "LlamaForCausalLM")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    assert complaints(tmp_path) == []


def test_peft_refuses_the_rank_that_is_faulted(tmp_path):
    import peft

    peft.get_peft_model(tiny("LlamaForCausalLM"), peft.LoraConfig(r=4)).save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"r": 2}))
    assert is_faulted(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        peft.PeftModel.from_pretrained(tiny("LlamaForCausalLM"), tmp_path)


def test_the_table_is_that_of_the_installed_transformers(tmp_path):
    """If this fails after an upgrade, run the script without an argument."""
    script, made = ROOT / "tests/fixtures/make/architectures.py", tmp_path / "made.json"
    subprocess.run([sys.executable, script, made], check=True, timeout=1800)
    committed = ROOT / "formats/transformers/architectures.json"
    assert made.read_text().splitlines() == committed.read_text().splitlines()
