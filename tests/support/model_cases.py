"""The checkpoints in fixtures/models, and what the tests of models share."""

import argparse
import json
import tarfile

import checkpoints
import torch
from checkpoints import describe
from harness import FIXTURES, run
from safetensors.torch import load_file, save_file

# Each case, with the --to that writes its dialect and the family that its keys show.
CASES = {
    "megatron-qwen2": ("megatron", "Qwen2"),
    "megatron-qwen3": ("megatron", "Qwen3"),
    "megatron-deepseek-v3-te-keys": ("megatron", "DeepSeek-V3"),
    "megatron-mixtral-singleton": ("megatron:singleton", "Mixtral"),
    "megatron-gpt-oss": ("megatron", "GPT-OSS"),
    "torchtitan-0.2.2-llama3": ("torchtitan:0.2.2", "Llama"),
    "torchtitan-0.3.0-qwen3-moe": ("torchtitan:0.3.0", "Qwen3-MoE"),
    "torchtitan-0.4.0-llama3-tied": ("torchtitan", "Llama"),
    "torchtitan-0.4.0-deepseek-v3": ("torchtitan:0.4.0", "DeepSeek-V3"),
    "torchtitan-0.4.0-gpt-oss": ("torchtitan:0.4.0", "GPT-OSS"),
}


def unpack(folder, kind="models"):
    for path in (FIXTURES / kind).glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def weights(folder):
    """Every tensor of a Hugging Face folder."""
    files = sorted(folder.glob("*.safetensors"))
    assert files
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def write_model(folder, config, tensors=None):
    """A Hugging Face folder. Without `tensors` it has only the config."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tensors is not None:
        copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(copies, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def stored_tensors(case, work):
    """PyTorch 2.14 cannot open an index of 2.16, so this goes through a copy."""
    run("reshard", case / "ckpt", work / "portable", "--world-size", 1)
    return checkpoints.load(work / "portable")


def save_megatron_step(tensors, path, args=None):
    """As Megatron did before 0.19, with its common state in a file beside the index."""
    checkpoints.save(tensors, path, 2)
    common = {} if args is None else {"args": argparse.Namespace(**args)}
    torch.save(common | {"iteration": 100}, path / "common.pt")
    (path / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    return path


def assert_same(found, wanted):
    """The same keys, dtypes, shapes and bits."""
    assert sorted(found) == sorted(wanted)
    assert [key for key in wanted if describe(found[key]) != describe(wanted[key])] == []


def messages(document, code):
    return " ".join(one["message"] for one in document["warnings"] if one["code"] == code)
