"""A Megatron job's settings: where they are kept, what they mean for an export, and an import's."""

import argparse
import json

import checkpoints
import pytest
import torch
from harness import allow_loss, losses, refusal, report, run
from model_cases import (
    CASES,
    assert_same,
    config_of,
    messages,
    save_megatron_step,
    stored_tensors,
    weights,
    write_model,
)

# As Megatron-Bridge writes it, for the fixture megatron-qwen3.
RUN_CONFIG = """\
_target_: megatron.bridge.training.config.ConfigContainer
dataset:
  blend: &id001
  - - /data/a
    - 1.0
  again: *id001
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  gated_linear_unit: true
  hf_model_id: Qwen/Qwen3-0.6B
  layernorm_epsilon: 1.0e-06
  moe_router_topk_scaling_factor: null
  normalization: RMSNorm
  num_attention_heads: 8
  num_layers: 3
  num_query_groups: 2
  position_embedding_type: rope
  recompute_granularity: full
  rope_scaling: false
  rope_scaling_factor: 1.0
  rotary_base: 1000000.0
  share_embeddings_and_output_weights: false
  should_pad_vocab: false
  vocab_size: 64
  window_size: null
  yarn_beta_fast: null
train:
  train_iters: 100
"""


class Job:
    """The tensors of a fixture, to be saved with other settings."""

    def __init__(self, case, work):
        self.base, self.work, self.out = case / "hf", work, work / "out"
        self.tensors = stored_tensors(case, work)

    def step(self, args=None, **files):
        step = save_megatron_step(self.tensors, self.work / "step", args)
        for name, text in files.items():
            (step / f"{name}.yaml").write_bytes(text.encode())
        return step

    def change_config(self, **changes):
        self.base = write_model(self.work / "base", config_of(self.base) | changes)

    def export(self, source, *flags):
        return ["convert", source, self.out, "--to", "hf", "--model", self.base, *flags]

    def numbered(self):
        """One tensor for each layer, as the formats without a common state have them."""
        layers = {
            key.replace(".layers.", f".layers.{number}."): layer.clone()
            for key, stack in self.tensors.items()
            if ".layers." in key
            for number, layer in enumerate(stack)
        }
        return {key: one for key, one in self.tensors.items() if ".layers." not in key} | layers


@pytest.fixture
def job(models, tmp_path):
    return Job(models / "megatron-qwen3", tmp_path)


def in_the_common_state(job, settings):
    return job.step(settings)


def in_a_legacy_file(job, settings):
    state = {"args": argparse.Namespace(**settings), "checkpoint_version": 3.0}
    torch.save(state | {"model": job.numbered()}, job.work / "model_optim_rng.pt")
    return job.work / "model_optim_rng.pt"


def in_a_key_of_their_own(job, settings):
    state = {"model": {"module": job.numbered()}, "args": argparse.Namespace(**settings)}
    torch.distributed.checkpoint.save(state, checkpoint_id=job.work / "step", no_dist=True)
    return job.work / "step"


def in_a_provider(job, settings):
    return job.step(run_config=f"model: {json.dumps(settings)}\ntrain: null")


def in_a_nested_config_that_overrides_the_flags(job, settings):
    return job.step({"rotary_base": 5}, run_config=f"model:\n  transformer: {json.dumps(settings)}")


def beside_the_folder_of_weights(job, settings):
    save_megatron_step(job.tensors, job.work / "actor/dist_ckpt")
    (job.work / "actor/transformer_config.json").write_text(json.dumps(settings))
    return job.work / "actor"


@pytest.mark.parametrize(
    "save",
    [
        in_the_common_state,
        in_a_legacy_file,
        in_a_key_of_their_own,
        in_a_provider,
        in_a_nested_config_that_overrides_the_flags,
        beside_the_folder_of_weights,
    ],
)
def test_settings_are_read_wherever_they_are_kept(job, save):
    source = save(job, {"rotary_base": 123, "num_layers": 3})
    assert "args.rotary_base is 123" in refusal(*job.export(source))
    job.base = write_model(
        job.work / "base", config_of(job.base) | {"rope_parameters": {"rope_theta": 123}}
    )
    assert report(*job.export(source))["warnings"] == []


@pytest.mark.parametrize(
    "start, line_end", [("", "\n"), ("\ufeff", "\r\n")], ids=["plain", "windows"]
)
def test_a_run_config_of_megatron_bridge_draws_no_word(job, start, line_end):
    step = job.step(run_config=start + RUN_CONFIG.replace("\n", line_end))
    assert report(*job.export(step))["warnings"] == []
    assert_same(weights(job.out), weights(job.base))


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("functional.silu", "functional.gelu", "no such activation"),
        ("output_weights: false", "output_weights: true", "untie_embeddings"),
        ("num_query_groups: 2", "num_query_groups: 4", "is 4"),
        ("should_pad_vocab: false", "should_pad_vocab: true", "taken for padding"),
        ("rope_scaling: false", "rope_scaling: true", 'means "llama3"'),
        ("  window_size:", '  rotary_interleaved: "false"\n  window_size:', "without quotes"),
        ("  num_layers: 3", "  <<: {num_layers: 5}", "args.num_layers is 5"),
        ("  num_layers: 3", "  num_layers: [3", "run_config.yaml holds the job's settings"),
        ("*id001", "*id002", "has no anchor"),
        ("*id001", "[" * 100, "nests too deeply"),
    ],
)
def test_a_run_config_that_is_broken_or_of_another_model_is_refused(job, old, new, reason):
    assert reason in refusal(*job.export(job.step(run_config=RUN_CONFIG.replace(old, new))))
    assert not job.out.exists()


@pytest.mark.parametrize("end", ["  num_layers", "  rotary_base", "train:"])
def test_a_run_config_that_is_cut_short_does_not_show_the_settings(job, end):
    step = job.step(run_config=RUN_CONFIG[: RUN_CONFIG.index(end)])
    assert "cut short" in messages(report(*job.export(step)), "unverified")


@pytest.mark.parametrize(
    "old, new", [("1000000.0", "1_000_000"), ("1000000.0", "+1000000."), ("1.0e-06", "1.e-6")]
)
def test_numbers_are_read_as_pyyaml_reads_them(job, old, new):
    assert report(*job.export(job.step(run_config=RUN_CONFIG.replace(old, new))))["warnings"] == []


def test_aliases_cannot_fill_the_memory(job):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 20)]
    step = job.step(run_config="\n".join(["a0: &a0 x", *lines]))
    assert "too large" in refusal(*job.export(step))


def test_without_saved_settings_the_export_is_unverified(job):
    assert "saved no settings" in messages(report(*job.export(job.step())), "unverified")
    assert_same(weights(job.out), weights(job.base))


def test_the_args_of_another_kind_of_job_are_not_megatrons(job):
    state = {"model": weights(job.base), "args": argparse.Namespace(num_layers=7)}
    torch.save(state, job.work / "last.pt")
    assert report(*job.export(job.work / "last.pt"))["warnings"] == []


def test_a_setting_that_the_model_cannot_express_is_a_loss(job):
    step = job.step({"qk_l2_norm": True})
    allow_loss("unmapped-setting", "qk_l2_norm is True", job.out, *job.export(step))
    assert_same(weights(job.out), weights(job.base))
    assert "qk_l2_norm" in messages(report("inspect", step, "--model", job.base), "unverified")


def test_all_such_settings_are_named_at_once(job):
    args = {
        "layernorm_zero_centered_gamma": True,
        "rotary_percent": 0.5,
        "no_rope_freq": [0, 1, 0],
        "attn_logit_softcapping": 50.0,
        "softmax_scale": 0.5,
        "softmax_type": "off-by-one",
        "glu_linear_offset": 1.0,
    }
    said = losses(*job.export(job.step(args)))["unmapped-setting"]
    assert [name for name in args if name not in said] == []


@pytest.mark.parametrize(
    "name, args, reason",
    [
        ("qwen3", {"apply_layernorm_1p": True}, "layernorm_zero_centered_gamma"),
        ("qwen3", {"norm_epsilon": 0.1}, "args.layernorm_epsilon is 0.1"),
        ("qwen3", {"normalization": "LayerNorm"}, "normalization"),
        ("qwen3", {"position_embedding_type": "learned_absolute"}, "position_embedding_type"),
        ("qwen3", {"squared_relu": True}, "squared_relu"),
        ("qwen3", {"quick_geglu": True}, "quick_geglu"),
        ("qwen3", {"window_size": (3, 0)}, "args.window_size"),
        ("gpt-oss", {"window_size": (4, 0), "window_attn_skip_freq": [0, 1]}, "to other layers"),
        (
            "gpt-oss",
            {"position_embedding_type": "yarn", "yarn_correction_range_round_to_int": None},
            "round_to_int is True",
        ),
        (
            "mixtral-singleton",
            {"num_experts": 4, "moe_router_topk_scaling_factor": 2.5},
            "scaling_factor is 2.5",
        ),
        ("deepseek-v3-te-keys", {"attention_latent_norm_epsilon": 0.1}, "--allow unmapped-setting"),
        (
            "deepseek-v3-te-keys",
            {"moe_router_topk": 2, "moe_router_topk_scaling_factor": None},
            "scaling_factor is 1",
        ),
    ],
)
def test_a_setting_that_changes_the_logits_is_named(models, tmp_path, name, args, reason):
    job = Job(models / f"megatron-{name}", tmp_path)
    assert reason in refusal(*job.export(job.step(args)))


def rope(kind, **members):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **members}}


DEEPSEEK, MIXTRAL = "deepseek-v3-te-keys", "mixtral-singleton"
LATENT = {"multi_latent_attention": True, "position_embedding_type": "rope", "rope_type": "rope"}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64, truncate=False)
LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1,
    high_freq_factor=4,
    original_max_position_embeddings=8192,
)
PRE_SOFTMAX = {"num_experts": 4, "moe_router_pre_softmax": True}
TOP_1 = {"num_experts_per_tok": 1, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize(
    "name, changes, args, reason",
    [
        (DEEPSEEK, TOP_1, {"moe_router_topk": 1}, "norm_topk_prob is True"),
        (DEEPSEEK, {"norm_topk_prob": False}, {"moe_router_topk": 2}, "norm_topk_prob is False"),
        (
            DEEPSEEK,
            rope("linear", factor=4.0),
            LATENT | {"rotary_seq_len_interpolation_factor": 4},
            'rope_type is "linear"',
        ),
        (DEEPSEEK, LLAMA3, LATENT | {"use_rope_scaling": True}, 'rope_type is "llama3"'),
        (DEEPSEEK, YARN, LATENT | {"rope_type": "yarn", "rotary_scaling_factor": 4}, "truncates"),
        (MIXTRAL, {"norm_topk_prob": False}, PRE_SOFTMAX, "moe_router_pre_softmax is True"),
        ("gpt-oss", {"norm_topk_prob": False}, PRE_SOFTMAX, "moe_router_pre_softmax is True"),
        (
            "qwen3",
            LLAMA3,
            {"use_rope_scaling": True, "rotary_seq_len_interpolation_factor": 8},
            "interpolates positions on top",
        ),
        (
            MIXTRAL,
            {"sliding_window": 8},
            {"num_layers": 2, "window_size": None, "seq_length": 32},
            "set sliding_window to null",
        ),
    ],
)
def test_a_config_that_only_looks_like_the_jobs_is_refused(
    models, tmp_path, name, changes, args, reason
):
    job = Job(models / f"megatron-{name}", tmp_path)
    job.change_config(**changes)
    assert reason in refusal(*job.export(job.step(args)))


@pytest.mark.parametrize(
    "name, changes, args, doubt",
    [
        (DEEPSEEK, {"rms_norm_eps": 1e-5}, {"layernorm_epsilon": 1e-5}, "latent norms"),
        (MIXTRAL, {}, {"num_experts": 4, "moe_expert_capacity_factor": 1.0}, "drops the tokens"),
        (MIXTRAL, {"sliding_window": 8}, {"num_layers": 2, "seq_length": 8}, "had no window"),
        (MIXTRAL, {"sliding_window": 10**7}, {"num_layers": 2}, None),
        (MIXTRAL, {"norm_topk_prob": False}, PRE_SOFTMAX | {"moe_router_pre_softmax": False}, None),
        (DEEPSEEK, TOP_1 | {"norm_topk_prob": False}, {"moe_router_topk": 1}, None),
        (DEEPSEEK, rope("default"), LATENT | {"rotary_seq_len_interpolation_factor": 4}, None),
        (
            "qwen3",
            {},
            {"position_embedding_type": "rope", "rotary_seq_len_interpolation_factor": 1},
            None,
        ),
    ],
)
def test_a_difference_that_ordinary_jobs_have_is_at_most_a_warning(
    models, tmp_path, name, changes, args, doubt
):
    job = Job(models / f"megatron-{name}", tmp_path)
    job.change_config(**changes)
    done = report(*job.export(job.step(args)))
    assert doubt in messages(done, "unverified") if doubt else done["warnings"] == []
    assert_same(weights(job.out), weights(models / f"megatron-{name}/hf"))


@pytest.mark.parametrize(
    "value",
    ["https://me:hunter2@host/layers.json", '{"hf_token": "hunter2"}', ["HF_TOKEN=hunter2"]],
)
def test_a_secret_in_a_setting_is_masked(job, value):
    said = refusal(*job.export(job.step({"heterogeneous_layers_config_path": value})))
    assert "heterogeneous_layers_config_path is" in said and "hunter2" not in said


@pytest.mark.parametrize("has_weights", [False, True])
def test_a_vocabulary_that_is_shorter_than_the_configs_is_followed(job, has_weights):
    tensors, config = weights(job.base), config_of(job.base)
    tables = ["model.embed_tokens.weight", "lm_head.weight"]
    longer = tensors | {key: torch.zeros(80, config["hidden_size"]) for key in tables}
    job.base = write_model(
        job.work / "base", config | {"vocab_size": 80}, longer if has_weights else None
    )
    done = report(*job.export(job.step(run_config=RUN_CONFIG)))
    assert "vocab_size follows the job" in messages(done, "unverified")
    assert config_of(job.out)["vocab_size"] == 64
    stored = ["embedding.word_embeddings.weight", "output_layer.weight"]
    assert_same(weights(job.out), tensors | {a: job.tensors[b] for a, b in zip(tables, stored)})


def test_a_mapping_that_vouches_for_nothing_still_heeds_what_the_rows_mean(job):
    (job.work / "own.json").write_text('{"version": 1, "include": ["head-norms", "dense"]}')
    flags = ["--mapping", job.work / "own.json"]
    step = job.step(
        run_config=RUN_CONFIG.replace("model:\n", "model:\n  rotary_interleaved: true\n")
    )
    assert report(*job.export(step, *flags))["warnings"] == []
    key = "model.layers.0.self_attn.q_norm.weight"
    plain = weights(job.base)[key]
    assert torch.equal(weights(job.out)[key], torch.cat([plain[0::2], plain[1::2]]))

    (step / "run_config.yaml").write_text("model: {layernorm_zero_centered_gamma: true}")
    assert "zero_centered" in losses(*job.export(step, *flags, "--force"))["unmapped-setting"]


def test_settings_that_do_not_shape_the_model_draw_no_word(job):
    args = {"hidden_dropout": 0.3, "fp8": "hybrid", "lr": 0.1, "rotary_percent": 1}
    of_parts_that_it_lacks = {"moe_router_num_groups": 4, "mamba_state_dim": 7}
    assert report(*job.export(job.step(args | of_parts_that_it_lacks)))["warnings"] == []


def test_the_settings_of_a_fork_are_listed_in_a_note(job):
    said = run(*job.export(job.step({"use_sandwich_norm": True, "lr": 0.1}), "-v")).stderr
    assert "note[unknown-setting]" in said and "judged: use_sandwich_norm\n" in said


def test_what_the_config_leaves_out_is_compared_at_its_default(job):
    config = config_of(job.base)
    del config["rope_parameters"]
    job.base = write_model(job.work / "base", config)
    assert "is 10000" in refusal(*job.export(job.step({"rotary_base": 500000})))


def test_a_mapping_that_compares_a_setting_takes_it(job):
    checks = [{"equal": ["args.softmax_scale", "config.scale"]}]
    mapping = {"version": 1, "include": "qwen3", "frameworks": {"megatron": {"checks": checks}}}
    (job.work / "own.json").write_text(json.dumps(mapping))
    job.base = write_model(job.work / "base", config_of(job.base) | {"scale": 0.5})
    command = job.export(job.step({"softmax_scale": 0.5}), "--mapping", job.work / "own.json")
    assert report(*command)["warnings"] == []


def test_the_first_norm_may_have_its_local_name(job):
    norms = job.tensors.pop("decoder.layers.self_attention.linear_qkv.layer_norm_weight")
    job.tensors["decoder.layers.input_layernorm.weight"] = norms
    run(*job.export(job.step()))
    assert_same(weights(job.out), weights(job.base))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("megatron")])
def test_an_import_has_settings_that_export_without_a_word(models, tmp_path, name):
    base, start = models / name / "hf", tmp_path / "start"
    assert report("convert", base, start, "--to", "megatron")["warnings"] == []
    export = ["convert", start, tmp_path / "out", "--to", "hf", "--model"]
    other = write_model(tmp_path / "other", config_of(base) | {"rms_norm_eps": 0.5})
    assert "layernorm_epsilon" in refusal(*export, other)
    assert report(*export, base)["warnings"] == []


def test_an_import_spells_its_settings_as_megatron_bridge_does(models, tmp_path):
    run(
        "convert",
        models / "megatron-deepseek-v3-te-keys/hf",
        tmp_path / "start",
        "--to",
        "megatron",
    )
    lines = (tmp_path / "start/release/run_config.yaml").read_text().splitlines()
    assert {
        '  _target_: "megatron.bridge.models.mla_provider.MLAModelProvider"',
        '    _target_: "torch.nn.functional.silu"',
        "  layernorm_epsilon: 1.0e-06",
        "  attention_latent_norm_epsilon: 1.0e-06",
        "  moe_layer_freq: [0,1,1]",
        "  share_embeddings_and_output_weights: false",
    } <= set(lines)


def test_a_config_that_megatron_cannot_express_is_a_loss_of_an_import(job):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    source = write_model(
        job.work / "in", config_of(job.base) | {"rope_parameters": rope}, weights(job.base)
    )
    allow_loss(
        "unmapped-setting", '"dynamic"', job.out, "convert", source, job.out, "--to", "megatron"
    )
    assert checkpoints.load(job.out / "release").keys() >= job.tensors.keys()


@pytest.mark.parametrize(
    "name, changes, reason",
    [
        (DEEPSEEK, TOP_1, "norm_topk_prob is True"),
        (DEEPSEEK, rope("linear", factor=4.0), 'rope_type is "linear"'),
        (DEEPSEEK, YARN, "truncates"),
        (MIXTRAL, {"num_experts_per_tok": 1}, "moe_router_pre_softmax is True"),
    ],
)
def test_an_import_names_what_megatron_would_compute_otherwise(
    models, tmp_path, name, changes, reason
):
    base = models / f"megatron-{name}/hf"
    source = write_model(tmp_path / "in", config_of(base) | changes, weights(base))
    found = losses("convert", source, tmp_path / "start", "--to", "megatron")
    assert reason in found["unmapped-setting"]


def test_an_import_that_casts_says_so_in_its_settings(job):
    run("convert", job.base, job.out, "--to", "megatron", "--dtype", "float16")
    text = (job.out / "release/run_config.yaml").read_text()
    assert '"torch.float16"' in text and "fp16: true" in text and "bf16: false" in text
