"""Hugging Face's libraries judge the model folders that shardkit reads and writes."""

import json

import pytest
import torch
from checkpoints import assert_holds
from harness import expected, fixture, run
from safetensors.torch import load_file


def test_hugging_face_output_has_shards_an_index_and_the_config(tmp_path):
    case = "ecosystem/verl-fsdp1-shardedtensor-w4"
    flags = "--include", "model.*", "--rename", r"^model\.=", "--max-shard-size", "2KiB"
    run("convert", fixture(case), tmp_path / "hf", "--to", "hf", *flags)
    index = json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())["weight_map"]
    found = {f"model.{key}": load_file(tmp_path / "hf" / name)[key] for key, name in index.items()}
    assert_holds(
        found, {k: v for k, v in expected(case)["tensors"].items() if k.startswith("model.")}
    )
    assert len(set(index.values())) > 2
    assert (tmp_path / "hf/config.json").exists()


@pytest.mark.slow
def test_a_pretrained_model_goes_to_dcp_and_back_with_identical_logits(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original = snapshot_download(
        "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    run("reshard", original, tmp_path / "w4", "--world-size", 4)
    run("convert", tmp_path / "w4", tmp_path / "hf", "--to", "hf", "--max-shard-size", "100MB")

    def logits(folder):
        tokens = AutoTokenizer.from_pretrained(folder)("A checkpoint is worth", return_tensors="pt")
        return AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits

    assert torch.equal(logits(tmp_path / "hf"), logits(original))
