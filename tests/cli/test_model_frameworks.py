"""Between what Megatron and torchtitan saved and what transformers loads, bit for bit."""

import json
import shutil

import checkpoints
import numpy
import pytest
import torch
from checkpoints import assert_holds, describe
from harness import DEMO, allow_loss, digests, refusal, report, run, single_spaced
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

QKV = "decoder.layers.self_attention.linear_qkv"


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_becomes_its_hugging_face_folder(models, tmp_path, name):
    case, out = models / name, tmp_path / "out"
    flags = ["--model", case / "hf/config.json", "--max-shard-size", "20KB"]
    convert = ["convert", case / "ckpt", out, "--to", "hf", *flags]
    if json.loads((case / "expected.json").read_text())["unmapped"]:
        allow_loss("unplaced", "expert_bias", out, *convert)
    else:
        assert report(*convert)["warnings"] == []
    assert_same(weights(out), weights(case / "hf"))
    assert (out / "config.json").read_bytes() == (case / "hf/config.json").read_bytes()


@pytest.mark.parametrize("name", CASES)
def test_a_hugging_face_folder_becomes_what_the_framework_saved(models, tmp_path, name):
    case, out, target = models / name, tmp_path / "out", CASES[name][0]
    facts = json.loads((case / "expected.json").read_text())
    run("convert", case / "hf", out, "--to", target, "--world-size", 3)
    wanted = facts["tensors"] | facts["unmapped"]
    if target.startswith("torchtitan"):
        found = checkpoints.load(out)
        assert found.keys() == wanted.keys()
    else:
        found = checkpoints.load(out / "release")
        assert all("norm" in key for key in found.keys() - wanted.keys())
        index = checkpoints.read_index(out / "release").state_dict_metadata
        assert set(facts["extra_states"]) <= index.keys()
    assert_holds(found, wanted)
    run("diff", out, case / "hf", "--values", "--model", case / "hf")


@pytest.mark.parametrize("name", CASES)
def test_inspect_tells_the_family_from_the_keys(models, name):
    target, family = CASES[name]
    assert report("inspect", models / name / "ckpt")["family"].startswith(f"{family}, as {target}")


def test_inspect_points_to_the_flag_only_where_a_family_fits(models):
    text = single_spaced(run("inspect", models / "megatron-qwen3/ckpt").stdout)
    assert "the keys fit Qwen3, as megatron:stacked saves it; see --model" in text
    assert report("inspect", DEMO)["family"] is None
    assert report("inspect", models / "megatron-qwen3/hf")["family"] is None


def test_megatron_gets_the_files_that_its_loader_asks_for(models, tmp_path):
    out = tmp_path / "out"
    document = report("convert", models / "megatron-qwen3/hf", out, "--to", "megatron")
    assert document["format"] == "megatron"
    written = {str(file.relative_to(out)) for file in out.rglob("*") if file.is_file()}
    assert {file["name"] for file in document["files"]} == written
    assert (out / "latest_checkpointed_iteration.txt").read_text() == "release"
    backend = json.loads((out / "release/metadata.json").read_text())
    assert backend == {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    assert torch.load(out / "release/common.pt") == {"checkpoint_version": 3.0}
    index = checkpoints.read_index(out / "release").state_dict_metadata
    assert "decoder.layers.self_attention.core_attention._extra_state/shard_2_3" in index
    found = checkpoints.load(out / "release")
    local = found["decoder.layers.mlp.linear_fc1.layer_norm_weight"]
    assert torch.equal(local, found["decoder.layers.pre_mlp_layernorm.weight"])
    run("validate", out, "--deep")


def test_one_framework_goes_to_the_other_in_one_step(models, tmp_path):
    case = models / "torchtitan-0.4.0-deepseek-v3"
    model = ["--model", case / "hf/config.json"]
    run("convert", case / "ckpt", tmp_path / "direct", "--to", "megatron", *model)
    run("convert", case / "hf", tmp_path / "by-hf", "--to", "megatron")
    found, wanted = (checkpoints.load(tmp_path / way / "release") for way in ("direct", "by-hf"))
    assert_same(found, wanted)


def test_the_commands_that_read_see_the_model(models, tmp_path):
    case = models / "megatron-gpt-oss"
    source, model, wanted = case / "ckpt", ["--model", case / "hf"], weights(case / "hf")
    assert digests(source, *model) == {key: describe(t)["sha256"] for key, t in wanted.items()}
    assert report("validate", source, "--deep", *model)["ok"]
    assert report("diff", source, case / "hf", "--values", *model)["equal"]

    key = "model.layers.1.mlp.experts.gate_up_proj"
    run("get", source, key, "--slice", "1:3,2:7,3:", "-o", tmp_path / "part.npy", *model)
    assert numpy.array_equal(numpy.load(tmp_path / "part.npy"), wanted[key][1:3, 2:7, 3:])

    run("reshard", source, tmp_path / "w3", "--world-size", 3, "--shard-dim", 1, *model)
    assert_same(checkpoints.load(tmp_path / "w3"), wanted)


def test_diff_names_a_changed_weight_as_the_model_does(models, tmp_path):
    case, key = models / "megatron-qwen2", "model.layers.2.self_attn.k_proj.weight"
    changed = weights(case / "hf")
    changed[key][9, 3] += 1
    other = write_model(tmp_path / "other", config_of(case / "hf"), changed)
    document = report("diff", case / "ckpt", other, "--values", "--model", other, status=1)
    [difference] = document["differences"]
    assert (difference["key"], difference["max_absolute"]["at"]) == (key, [9, 3])


@pytest.mark.parametrize("name", ["megatron-qwen3", "torchtitan-0.2.2-llama3"])
def test_a_compressed_checkpoint_maps_too(models, tmp_path, name):
    case, packed = models / name, tmp_path / "packed"
    run("convert", case / "ckpt", packed, "--to", "dcp", "--compress", "zstd")
    run("convert", packed, tmp_path / "out", "--to", "hf", "--model", case / "hf")
    assert_same(weights(tmp_path / "out"), weights(case / "hf"))


def test_a_dry_run_says_where_each_tensor_comes_from(models, tmp_path):
    case, key = models / "megatron-qwen3", "model.layers.2.self_attn.v_proj.weight"
    command = ["convert", case / "ckpt", tmp_path / "out", "--to", "hf", "--model", case / "hf"]
    sources = {one["key"]: one["from"] for one in report(*command, "--dry-run", "-v")["mapped"]}
    assert sources.keys() == weights(case / "hf").keys()
    assert sources[key] == f"{QKV}.weight[2]"
    assert f"{key} {QKV}.weight[2]" in single_spaced(run(*command, "--dry-run", "-v").stdout)
    assert "mapped" not in report(*command, "--dry-run")
    assert list(tmp_path.iterdir()) == []


def flip_a_bit(folder, row):
    """Changes the one file that has this row of a tensor."""
    needle = row.contiguous().view(torch.uint8).numpy().tobytes()
    [file] = [file for file in folder.glob("*.distcp") if needle in file.read_bytes()]
    content = bytearray(file.read_bytes())
    content[content.index(needle)] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "key, row",
    [(f"{QKV}.weight", (1, 5)), ("embedding.word_embeddings.weight", (43,))],
    ids=["in-a-weight", "in-the-padding"],
)
def test_a_flipped_bit_is_found_through_the_mapping(models, tmp_path, key, row):
    case = models / "megatron-qwen2"
    source, model = shutil.copytree(case / "ckpt", tmp_path / "in"), ["--model", case / "hf"]
    flip_a_bit(source, stored_tensors(case, tmp_path)[key][row])
    assert "CRC" in refusal("convert", source, tmp_path / "out", "--to", "hf", *model, status=1)
    assert not (tmp_path / "out").exists()
    assert "CRC" in run("validate", source, "--deep", *model, status=1).stdout


def test_a_missing_file_is_damage_and_no_misfit(models, tmp_path):
    case = models / "megatron-qwen2"
    source = shutil.copytree(case / "ckpt", tmp_path / "in")
    (source / "__1_0.distcp").unlink()
    command = ["convert", source, tmp_path / "out", "--to", "hf", "--model", case / "hf"]
    assert "__1_0.distcp" in refusal(*command, status=1)


@pytest.mark.parametrize(
    "name, changes, reason",
    [
        ("megatron-qwen3", {"num_hidden_layers": 2}, "args.num_layers is 3"),
        ("megatron-qwen3", {"intermediate_size": 7}, "linear_fc1.weight"),
        ("megatron-qwen3", {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ("megatron-qwen3", {"vocab_size": 50}, "taken for padding"),
        ("megatron-qwen3", {"vocab_size": 512}, "[512, 12]"),
        ("megatron-qwen3", {"tie_word_embeddings": True}, "untie_embeddings"),
        ("megatron-qwen3", {"model_type": "other"}, "--mapping"),
        (
            "megatron-qwen3",
            {"rope_scaling": {"type": "yarn", "factor": 4}},
            'scaling.type is "yarn"',
        ),
        ("megatron-qwen3", {"hidden_act": "gelu"}, "trained with SiLU"),
        ("megatron-qwen3", {"attention_bias": True}, "no rules for those biases"),
        (
            "megatron-gpt-oss",
            {"rope_parameters": {"rope_type": "default"}},
            'position_embedding_type is "yarn"',
        ),
        (
            "megatron-gpt-oss",
            {"rope_scaling": {"type": "yarn", "factor": 2}},
            "rotary_scaling_factor is 32",
        ),
        ("megatron-gpt-oss", {"sliding_window": 9}, "args.window_size"),
        (
            "megatron-deepseek-v3-te-keys",
            {"rope_scaling": {"type": "yarn", "factor": 40, "mscale": 0.7, "mscale_all_dim": 1}},
            "args.mscale",
        ),
        ("torchtitan-0.4.0-deepseek-v3", {"rope_interleave": False}, "neighbouring rows"),
        # Every shape still fits, and only the saved arguments show that the heads are others.
        (
            "megatron-qwen2",
            {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 16},
            "args.num_attention_heads is 6",
        ),
        ("torchtitan-0.2.2-llama3", {"num_hidden_layers": 2}, "no place for layers.2."),
        ("torchtitan-0.2.2-llama3", {"num_hidden_layers": 4}, "nothing fills layers.3."),
        ("torchtitan-0.2.2-llama3", {"tie_word_embeddings": True}, "one tied weight"),
        ("torchtitan-0.2.2-llama3", {"hidden_size": None}, "config.hidden_size"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(models, tmp_path, name, changes, reason):
    base = write_model(tmp_path / "base", config_of(models / name / "hf") | changes)
    command = ["convert", models / name / "ckpt", tmp_path / "out", "--to", "hf", "--model", base]
    assert reason in refusal(*command)
    assert not (tmp_path / "out").exists()


def test_a_weight_that_no_rule_takes_is_refused_until_it_is_excluded(models, tmp_path):
    case, key = models / "megatron-qwen3", "decoder.layers.self_attention.gate.weight"
    source = checkpoints.save(
        stored_tensors(case, tmp_path) | {key: torch.ones(3, 2)}, tmp_path / "in", 2
    )
    command = ["convert", source, tmp_path / "out", "--to", "hf", "--model", case / "hf"]
    assert f"no place for {key}" in refusal(*command)
    run(*command, "--exclude", key)
    assert_same(weights(tmp_path / "out"), weights(case / "hf"))


@pytest.mark.parametrize(
    "name, target, reason",
    [
        ("megatron-qwen2", "torchtitan", "torchtitan has no Qwen2"),
        ("megatron-gpt-oss", "torchtitan:0.3.0", "only in torchtitan 0.4.0"),
        ("megatron-qwen3", "torchtitan:9", "it has 0.4.0, 0.3.0, 0.2.2"),
        ("megatron-deepseek-v3-te-keys", "megatron:stacked", "cannot stack"),
    ],
)
def test_a_target_that_cannot_hold_the_model_is_refused(models, tmp_path, name, target, reason):
    assert reason in refusal("convert", models / name / "hf", tmp_path / "out", "--to", target)


def interleave(rows, head):
    """Puts the two halves of each head's rows in turns."""
    return rows.unflatten(0, (-1, 2, head // 2)).transpose(1, 2).flatten(0, 2)


@pytest.mark.parametrize("name", ["megatron-qwen2", "megatron-qwen3"])
def test_interleaved_rope_is_undone_in_weights_biases_and_norms(models, tmp_path, name):
    case = models / name
    config, tensors = config_of(case / "hf"), stored_tensors(case, tmp_path)
    head = config["head_dim"]
    for key, stack in tensors.items():
        if key in (f"{QKV}.weight", f"{QKV}.bias"):
            for layer in stack:
                for group in layer.chunk(config["num_key_value_heads"]):
                    group[:-head] = interleave(group[:-head], head)  # The last head is the value.
        elif key.endswith(("q_layernorm.weight", "k_layernorm.weight")):
            tensors[key] = interleave(stack.T, head).T
    source = save_megatron_step(tensors, tmp_path / "in", {"rotary_interleaved": True})
    run("convert", source, tmp_path / "out", "--to", "hf", "--model", case / "hf")
    assert_same(weights(tmp_path / "out"), weights(case / "hf"))


def test_more_padding_than_megatron_adds_is_a_loss(models, tmp_path):
    case, key = models / "megatron-qwen3", "embedding.word_embeddings.weight"
    tensors = stored_tensors(case, tmp_path)
    tensors[key] = tensors[key].repeat(20, 1)
    source = checkpoints.save(tensors, tmp_path / "in", 2)
    out, model = tmp_path / "out", ["--model", case / "hf"]
    allow_loss("unplaced", "1,221 rows more", out, "convert", source, out, "--to", "hf", *model)
    assert_same(weights(out), weights(case / "hf"))
    document = report("inspect", source, *model)
    assert "1,221 rows more" in messages(document, "unverified")
