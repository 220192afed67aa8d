"""The config of an export follows the head that the job has trained. transformers judges the same
rules in interop/test_loading.py."""

import json

import pytest
import torch
from harness import allow_loss, refusal, report, run
from model_cases import assert_same, config_of, messages, weights, write_model
from tiny_llama import CONFIG, HEAD, SIZES, llama

EITHER = pytest.mark.parametrize("given", ["", "config.json"], ids=["folder", "config"])


def with_head(**head):
    body = {key: tensor for key, tensor in llama().items() if key != HEAD}
    return body | {f"score.{name}": torch.rand(shape) for name, shape in head.items()}


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", CONFIG | SIZES, llama())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(tmp_path, out):
    """Saves a job, and gives the command that exports it."""

    def words(tensors, model):
        torch.save({"state_dict": tensors, "epoch": 3}, tmp_path / "job.pt")
        return ["convert", tmp_path / "job.pt", out, "--to", "hf", "--model", model]

    return words


@EITHER
@pytest.mark.parametrize(
    "head, task, labels",
    [({"weight": (1, 8)}, "Sequence", 1), ({"weight": (5, 8), "bias": (5,)}, "Token", 5)],
    ids=["reward", "tagger"],
)
def test_the_class_and_the_labels_follow_the_job(base, out, export, given, head, task, labels):
    trained, name = with_head(**head), f"LlamaFor{task}Classification"
    document = report(*export(under("net.", trained), base / given))
    assert_same(weights(out), trained)
    assert config_of(out)["architectures"] == [name]
    assert config_of(out)["id2label"] == {str(n): f"LABEL_{n}" for n in range(labels)}
    assert name in messages(document, "unverified")
    run("validate", "--strict", out)


def test_the_names_of_the_labels_stay_if_they_fit(base, out, export):
    names = {"id2label": {"0": "no", "1": "maybe", "2": "yes"}}
    write_model(base, CONFIG | SIZES | names)
    run(*export(with_head(weight=(3, 8)), base / "config.json"))
    assert config_of(out).items() >= names.items()


@EITHER
def test_a_second_head_beside_the_configs_own_is_a_loss(base, out, export, given):
    trained = llama()
    job = trained | {"score.weight": torch.rand(1, 8)}
    allow_loss("unplaced", "score.weight", out, *export(job, base / given))
    assert_same(weights(out), trained)
    assert config_of(out)["architectures"] == CONFIG["architectures"]


def test_a_classifier_beside_a_backbone_is_no_class_of_transformers(base, export):
    body = {key.replace("model.", "backbone."): t for key, t in with_head(weight=(1, 8)).items()}
    assert '"architectures"' in refusal(*export(body, base))


def test_a_merged_reward_model_has_its_own_head_and_not_the_bases(tmp_path, base, out):
    module, score = "base_model.model.model.layers.0.self_attn.q_proj", torch.rand(1, 8)
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    tensors = {
        f"{module}.lora_A.weight": torch.rand(2, 8),
        f"{module}.lora_B.weight": torch.zeros(8, 2),
        "base_model.model.score.weight": score,
    }
    torch.save(tensors, adapter / "adapter_model.bin")
    settings = {"peft_type": "LORA", "r": 2, "modules_to_save": ["classifier", "score"]}
    settings["target_modules"] = ["layers.0.self_attn.q_proj"]
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    run("convert", adapter, out, "--to", "hf", "--model", base)
    body = {key: tensor for key, tensor in weights(base).items() if key != HEAD}
    assert_same(weights(out), body | {"score.weight": score})
    assert config_of(out)["architectures"] == ["LlamaForSequenceClassification"]


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MyOwnClass"])
def test_a_copy_in_the_same_dict_does_not_hide_the_model(base, out, export, name):
    trained = llama()
    write_model(base, CONFIG | SIZES | {"model_type": "olmo", "architectures": [name]})
    trained = {key: tensor for key, tensor in trained.items() if "norm" not in key}
    job = under("net.", trained) | under("ema_net.", {k: t + 1 for k, t in trained.items()})
    run(*export(job, base / "config.json"))
    assert_same(weights(out), trained)


def test_a_tensor_beside_a_model_of_an_unknown_class_is_a_loss(base, out, export):
    trained = {key: tensor for key, tensor in llama().items() if "norm" not in key}
    write_model(base, CONFIG | SIZES | {"model_type": "olmo", "architectures": ["MyOwnClass"]})
    job = under("net.", trained) | {"probe.weight": torch.rand(1, 8)}
    allow_loss("unplaced", "probe.weight", out, *export(job, base / "config.json"))
    assert_same(weights(out), trained)
