"""Finding a known architecture in a job's state, and what its base does and does not supply."""

import pytest
import torch
from harness import allow_loss, key_actions, refusal, report, run
from model_cases import assert_same, config_of, messages, weights, write_model

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Gemma 2 is of no family, so only transformers' own tables tell its names.
CONFIG = {
    "model_type": "gemma2",
    "architectures": ["Gemma2ForCausalLM"],
    "num_hidden_layers": 2,
    "vocab_size": 10,
    "tie_word_embeddings": False,
}
WITH_TOWER = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 10},
    "vision_config": {"model_type": "clip_vision_model", "num_hidden_layers": 2},
}
LAYER = (
    {f"self_attn.{name}_proj": (4, 4) for name in "qkvo"}
    | {f"mlp.{name}_proj": (4, 4) for name in ("gate", "up", "down")}
    | {
        f"{name}_layernorm": (4,)
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    }
)
EITHER = pytest.mark.parametrize("given", ["", "config.json"], ids=["folder", "config"])


def layers(prefix, *numbers):
    return {
        f"{prefix}{n}.{name}.weight": torch.rand(shape)
        for n in numbers
        for name, shape in LAYER.items()
    }


def decoder(tokens=10):
    ends = {EMBEDDING: (tokens, 4), "model.norm.weight": (4,), HEAD: (tokens, 4)}
    return layers("model.layers.", 0, 1) | {key: torch.rand(shape) for key, shape in ends.items()}


def renamed(tensors, old, new):
    return {new + k.removeprefix(old) if k.startswith(old) else k: t for k, t in tensors.items()}


def without(tensors, text):
    return {key: tensor for key, tensor in tensors.items() if text not in key}


def tower():
    projector = {"multi_modal_projector.linear_1.weight": torch.rand(4, 4)}
    return layers("vision_tower.encoder.layers.", 0, 1) | projector


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base", CONFIG, decoder())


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
@pytest.mark.parametrize("prefix", ["", "model.", "module.policy.lm.", "_orig_mod.any_name."])
def test_the_model_is_found_under_any_attribute(base, out, export, prefix, given):
    trained = decoder()
    assert report(*export(renamed(trained, "", prefix), base / given))["warnings"] == []
    assert_same(weights(out), trained)


@EITHER
def test_a_value_head_beside_the_model_is_a_loss(base, out, export, given):
    trained = decoder()
    job = renamed(trained, "", "pretrained_model.") | {"v_head.weight": torch.rand(1, 4)}
    allow_loss("unplaced", "v_head.weight", out, *export(job, base / given))
    assert_same(weights(out), trained)


@EITHER
def test_a_body_alone_is_whole_only_if_the_head_is_tied(base, out, export, given):
    body = without(decoder(), HEAD)
    job = renamed(body, "model.", "backbone.")
    assert HEAD in refusal(*export(job, base / given))
    write_model(base, CONFIG | {"tie_word_embeddings": True}, without(decoder(), HEAD))
    run(*export(job, base / given))
    assert_same(weights(out), body)


@EITHER
@pytest.mark.parametrize("kept", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=str)
def test_a_tied_weight_may_be_saved_under_any_of_its_names(base, out, export, kept, given):
    write_model(base, CONFIG | {"tie_word_embeddings": True}, without(decoder(), HEAD))
    trained = without(decoder(), HEAD)
    job = without(trained, EMBEDDING) | dict.fromkeys(kept, trained[EMBEDDING])
    run(*export(job, base / given))
    assert_same(weights(out), trained)


@EITHER
def test_a_head_that_was_trained_apart_from_its_tie_is_refused(base, export, given):
    write_model(base, CONFIG | {"tie_word_embeddings": True}, without(decoder(), HEAD))
    assert "tie_word_embeddings" in refusal(*export(decoder(), base / given))


def test_a_vector_that_equals_another_by_chance_is_no_tie(base, out, export):
    trained = decoder()
    job = trained | {"model.layers.0.self_attn.q_norm.weight": trained["model.norm.weight"].clone()}
    allow_loss("unplaced", "q_norm", out, *export(job, base))


@EITHER
@pytest.mark.parametrize("tokens", [13, 9])
def test_the_vocabulary_follows_the_job(base, out, export, tokens, given):
    trained = decoder(tokens)
    document = report(*export(trained, base / given))
    assert_same(weights(out), trained)
    assert config_of(out)["vocab_size"] == tokens
    assert "the tokenizer must be the job's" in messages(document, "unverified")


@EITHER
def test_one_ranks_rows_are_no_vocabulary(base, export, given):
    assert "one rank's share" in refusal(*export(decoder(5), base / given))


@EITHER
def test_an_embedding_that_grew_without_its_head_is_refused(base, export, given):
    job = decoder() | {EMBEDDING: torch.rand(13, 4)}
    assert "13" in refusal(*export(job, base / given))


@EITHER
def test_a_missing_layer_is_refused_with_its_likely_cause(base, export, given):
    reason = refusal(*export(without(decoder(), "layers.1."), base / given))
    assert "layers.1" in reason and "pipeline stage" in reason


@pytest.mark.parametrize(
    "tensor, cause",
    [(torch.empty(0), "placeholder"), (torch.rand(16), "flat"), (torch.rand(2, 4), "rank's share")],
    ids=["empty", "flat", "half"],
)
def test_another_shape_is_refused_with_its_likely_cause(base, export, tensor, cause):
    job = decoder() | {"model.layers.1.self_attn.q_proj.weight": tensor}
    assert cause in refusal(*export(job, base))


@pytest.mark.parametrize("prefix", ["model.layers.", "mtp.layers."])
def test_an_mtp_layer_comes_from_the_base_unless_the_job_has_it(base, out, export, prefix):
    mtp, trained = layers(prefix, 2), decoder()
    write_model(base, CONFIG | {"num_nextn_predict_layers": 1}, decoder() | mtp)
    document = report(*export(trained, base))
    assert_same(weights(out), trained | mtp)
    assert key_actions(document, "create").keys() == mtp.keys()
    assert config_of(out)["num_nextn_predict_layers"] == 1

    trained |= layers(prefix, 2)
    run(*export(trained, base), "--force")
    assert_same(weights(out), trained)
    assert "nothing fills" in refusal(*export(without(trained, "2.self_attn.k"), base), "--force")


def test_an_mtp_layer_that_nothing_gives_is_not_counted(base, out, export):
    write_model(base, CONFIG | {"num_nextn_predict_layers": 1})
    document = report(*export(decoder(), base / "config.json"))
    assert config_of(out)["num_nextn_predict_layers"] == 0
    assert "no MTP layer" in key_actions(document, "create")["num_nextn_predict_layers"]


@pytest.mark.parametrize(
    "old, new",
    [("model.", "model.language_model."), ("", "language_model."), ("", "")],
    ids=["in-memory", "saved", "language-model-alone"],
)
def test_a_tower_that_the_job_never_had_comes_from_the_base(base, out, export, old, new):
    frozen, trained = tower(), decoder(13)
    write_model(base, WITH_TOWER, renamed(decoder(), "", "language_model.") | frozen)
    document = report(*export(renamed(trained, old, new), base))
    assert_same(weights(out), renamed(trained, "", "language_model.") | frozen)
    assert key_actions(document, "create").keys() == frozen.keys()
    assert config_of(out)["text_config"]["vocab_size"] == 13


def test_a_head_that_the_class_never_loads_comes_from_the_base(base, out, export):
    config = {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
    trained = {"bert.embeddings.word_embeddings.weight": torch.rand(10, 4)}
    trained |= {"cls.predictions.transform.dense.weight": torch.rand(4, 4)}
    unused = {
        f"{name}.weight": torch.rand(2, 4) for name in ("cls.seq_relationship", "bert.pooler")
    }
    write_model(base, config, {key: tensor * 0 for key, tensor in trained.items()} | unused)
    run(*export(trained, base))
    assert_same(weights(out), trained | unused)
    assert "another head" in refusal(*export(without(trained, "cls."), base), "--force")


@pytest.mark.parametrize("lost", ["vision_tower.encoder.layers.1.", "language_model."])
def test_half_a_tower_and_the_language_model_never_come_from_the_base(base, export, lost):
    whole = renamed(decoder(), "", "language_model.") | tower()
    write_model(base, WITH_TOWER, whole)
    assert "nothing fills" in refusal(*export(without(whole, lost), base))


def test_a_tensor_that_the_class_says_it_ignores_comes_from_the_base(base, out, export):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}
    cross = "decoder.block.0.layer.1.EncDecAttention."
    trained = {"shared.weight": torch.rand(10, 4), cross + "q.weight": torch.rand(4, 4)}
    unused = {cross + "relative_attention_bias.weight": torch.rand(8, 2)}
    write_model(base, config, {key: tensor * 0 for key, tensor in trained.items()} | unused)
    run(*export(trained, base))
    assert_same(weights(out), trained | unused)


def test_a_tensor_of_the_class_that_the_base_left_out_is_kept(base, out, export):
    config = {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}
    published = {HEAD: torch.rand(10, 4), "lm_head.bias": torch.rand(10)}
    write_model(base, config, published)
    trained = published | {"wav2vec2.masked_spec_embed": torch.rand(4)}
    run(*export(trained, base))
    assert_same(weights(out), trained)


def test_a_bias_that_did_not_grow_with_the_vocabulary_is_refused(base, export):
    config = {"model_type": "bart", "architectures": ["BartForConditionalGeneration"]}
    bias = {"final_logits_bias": torch.rand(1, 10)}
    write_model(
        base, config | {"vocab_size": 10}, {"model.shared.weight": torch.rand(10, 4)} | bias
    )
    reason = refusal(*export({"model.shared.weight": torch.rand(13, 4)} | bias, base))
    assert "final_logits_bias" in reason and "resize_token_embeddings" in reason
