"""A job's state comes out as transformers saves it, for each kind of rule that transformers has."""

import shutil
import subprocess
import sys

import pytest
import torch
from harness import FIXTURES, ROOT, run
from model_cases import assert_same, weights
from safetensors.torch import save_file

pytestmark = pytest.mark.slow

# The largest value of each setting, by how its name ends.
LIMITS = {
    ("layers", "depth", "n_layer", "_per_tok", "_groups"): 2,
    ("heads", "_head", "_experts"): 4,
    ("head_dim",): 8,
    ("_rank",): 16,
    ("intermediate_size", "ffn_dim", "d_ff"): 24,
    ("hidden_size", "d_model", "n_embd", "embed_dim"): 32,
    ("vocab_size",): 96,
}
CLASSES = [
    "Gemma2ForCausalLM",  # A tied head.
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "T5ForConditionalGeneration",  # Three ties.
    "BartForConditionalGeneration",
    "BartForCausalLM",  # It lacks the original of its type's ties.
    "BertForMaskedLM",  # A tied bias.
    "BertForSequenceClassification",  # A head that the tables do not have.
    "ViTForImageClassification",  # Renames inside each layer.
    "LlavaForConditionalGeneration",  # Models inside a model.
    "Gemma3ForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "OlmoeForCausalLM",  # Experts that are stacked and joined.
    "PhimoeForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",  # Experts that may be transposed.
    "Glm4MoeForCausalLM param2moe",  # Another type's class, and a split by the config's sizes.
    "Kimi_K25ForConditionalGeneration",  # Rows in another order for RoPE.
]


def shrink(config):
    members = vars(config)
    for name, value in members.items():
        if hasattr(value, "sub_configs"):
            shrink(value)
        elif name.endswith("layer_types") and value:
            members[name] = value[:2]
        elif type(value) is int and name.endswith("token_id"):
            members[name] = 1
        elif type(value) is int:
            members[name] = min([value, *(n for ends, n in LIMITS.items() if name.endswith(ends))])
    return config


def tiny(class_name):
    import transformers

    class_name, _, model_type = class_name.partition(" ")
    model_class = getattr(transformers, class_name)
    config_class = transformers.CONFIG_MAPPING[model_type or model_class.config_class.model_type]
    model = model_class(shrink(config_class()))
    for parameter in model.parameters():
        parameter.data.uniform_(-1, 1)
    return model


def make_base(model, folder, tensors):
    """It has zeros, so that anything that is taken from it shows."""
    model.config.save_pretrained(folder)
    zeros = {key: torch.zeros(t.shape, dtype=t.dtype) for key, t in tensors.items()}
    save_file(zeros, folder / "model.safetensors", {"format": "pt"})
    return folder


def export(source, out, model):
    shutil.rmtree(out, ignore_errors=True)
    run("convert", source, out, "--to", "hf", "--model", model)
    return weights(out)


def save_job(model, path):
    state = {f"net.{key}": tensor.clone() for key, tensor in model.state_dict().items()}
    torch.save({"state_dict": state}, path)
    return path


def assert_loads_as(model, folder):
    loaded, misfits = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(misfits.values())
    assert_same(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("class_name", CLASSES)
def test_a_job_comes_out_as_save_pretrained_writes_it(tmp_path, class_name):
    model, saved, out = tiny(class_name), tmp_path / "saved", tmp_path / "out"
    model.save_pretrained(saved)
    wanted = weights(saved)
    base, job = make_base(model, tmp_path / "base", wanted), save_job(model, tmp_path / "job.pt")
    for source in saved, job:
        for given in base / "config.json", base:
            assert_same(export(source, out, given), wanted)
    run("diff", job, saved, "--values", "--model", base)


@pytest.mark.parametrize(
    "class_name, publish",
    [
        ("OlmoeForCausalLM", lambda key, t: (key, t)),
        ("Qwen3VLMoeForConditionalGeneration", lambda k, t: (k, t.mT if ".experts." in k else t)),
        ("GPT2Model", lambda key, t: (key, t)),
        ("BertModel", lambda key, t: (key.replace("LayerNorm.weight", "LayerNorm.gamma"), t)),
    ],
    ids=["packed", "transposed", "bare", "legacy"],
)
def test_a_published_layout_is_kept_and_loads_as_the_job(tmp_path, class_name, publish):
    model, out = tiny(class_name), tmp_path / "out"
    model.save_pretrained(tmp_path / "saved")
    published = dict(publish(key, tensor) for key, tensor in model.state_dict().items())
    base = make_base(model, tmp_path / "base", published)
    for source in save_job(model, tmp_path / "job.pt"), tmp_path / "saved":
        assert_same(export(source, out, base), published)
    assert_loads_as(model, out)


@pytest.mark.parametrize("given", ["", "config.json"], ids=["folder", "config"])
@pytest.mark.parametrize(
    "class_name",
    ["Gemma2ForCausalLM", "BartForConditionalGeneration", "LlavaForConditionalGeneration"],
)
def test_added_tokens_load(tmp_path, class_name, given):
    model = tiny(class_name)
    model.save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(99, mean_resizing=False)
    export(save_job(model, tmp_path / "job.pt"), tmp_path / "out", tmp_path / "base" / given)
    assert_loads_as(model, tmp_path / "out")


def test_the_table_is_that_of_the_installed_transformers(tmp_path):
    made = tmp_path / "conversions.json"
    command = [sys.executable, FIXTURES / "make/saved_names.py", made]
    subprocess.run(command, check=True, capture_output=True, timeout=1800)
    committed = ROOT / "formats/transformers/conversions.json"
    assert made.read_text().splitlines() == committed.read_text().splitlines()
