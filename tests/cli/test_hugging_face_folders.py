"""Which files of a model folder are read, and which are written. The libraries themselves judge
the same rules in interop/test_frameworks.py."""

import json

import pytest
import torch
from checkpoints import describe
from harness import codes, digests, fixture, losses, refusal, report, run, snapshot
from safetensors.torch import load_file, save_file
from steps import left_out

DIFFUSION = "diffusion_pytorch_model"


def weights(value):
    return {"a": torch.full((2, 3), float(value)), "b": torch.full((4,), float(value))}


def digests_of(tensors):
    return {key: describe(tensor)["sha256"] for key, tensor in tensors.items()}


def write(folder, files):
    """Makes each file in the format that its name stands for."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".safetensors":
            save_file(content, path)
        else:
            torch.save(content, path)
    return folder


def saved_as(name, tensors):
    """The files of weights that are found by `name`: that file, or that index and two shards."""
    if ".index." not in name:
        return {name: tensors}
    stem, suffix, _, *variant, _ = name.split(".")
    stem = ".".join([stem, *variant])
    files = {key: f"{stem}-{n:05}-of-00002.{suffix}" for n, key in enumerate(tensors, 1)}
    return {name: {"metadata": {}, "weight_map": files}} | {
        file: {k: tensors[k]} for k, file in files.items()
    }


def export(source, target, *flags):
    """Returns the warnings."""
    return report("convert", source, target, "--to", "hf", *flags)["warnings"]


@pytest.mark.parametrize(
    ("winner", "loser"),
    [
        ("model.safetensors", "model.safetensors.index.json"),
        ("model.safetensors", "model.fp16.safetensors"),
        ("model.safetensors", "consolidated.safetensors"),
        ("model.safetensors.index.json", "pytorch_model.bin"),
        ("pytorch_model.bin", "pytorch_model.bin.index.json"),
        ("pytorch_model.bin", "model.fp16.safetensors"),
        (f"{DIFFUSION}.safetensors.index.json", f"{DIFFUSION}.safetensors"),
        (f"{DIFFUSION}.safetensors.index.json", f"{DIFFUSION}.safetensors.index.fp16.json"),
        (f"{DIFFUSION}.safetensors", f"{DIFFUSION}.fp16.safetensors"),
        (f"{DIFFUSION}.safetensors", f"{DIFFUSION}.bin"),
        (f"{DIFFUSION}.bin", f"{DIFFUSION}.fp16.safetensors"),
        ("adapter_model.safetensors", "adapter_model.bin"),
    ],
)
def test_the_weights_that_the_library_prefers_win_and_the_others_are_named(tmp_path, winner, loser):
    passed_over = saved_as(loser, weights(2))
    source = write(tmp_path / "in", saved_as(winner, weights(1)) | passed_over)
    assert digests(source) == digests_of(weights(1))

    assert loser in left_out(report("reshard", source, tmp_path / "dcp", "--world-size", 2))
    assert not passed_over.keys() & snapshot(tmp_path / "dcp").keys()

    export(source, tmp_path / "hf")
    assert digests(tmp_path / "hf") == digests_of(weights(1))
    assert len(list((tmp_path / "hf").glob("*.safetensors"))) == 1
    assert not list((tmp_path / "hf").glob("*.bin*"))


@pytest.mark.parametrize(
    "name",
    [
        "model.fp16.safetensors",
        "model.safetensors.index.fp16.json",
        "pytorch_model.fp16.bin",
        "pytorch_model.bin.index.fp16.json",
        f"{DIFFUSION}.bin.index.json",
        "adapter_model.bin",
        "encoder.safetensors.index.json",
        "encoder.bin.index.json",
    ],
)
def test_the_only_weights_are_read_under_any_stem_or_variant(tmp_path, name):
    assert digests(write(tmp_path, saved_as(name, weights(1)))) == digests_of(weights(1))


def test_a_variant_is_read_when_its_index_is_named(tmp_path):
    variant = f"{DIFFUSION}.safetensors.index.fp16.json"
    write(tmp_path, saved_as(f"{DIFFUSION}.safetensors.index.json", weights(1)))
    write(tmp_path, saved_as(variant, weights(2)))
    assert digests(tmp_path / variant) == digests_of(weights(2))


def test_variants_of_which_none_is_the_default_must_be_named(tmp_path):
    write(tmp_path, {"model.fp16.safetensors": weights(1), "model.bf16.safetensors": weights(2)})
    reason = refusal("inspect", tmp_path, "--digest")
    assert f"name one of {tmp_path}/model.bf16.safetensors, {tmp_path}/model.fp16" in reason


def test_a_variants_index_without_its_shards_is_damage(tmp_path):
    index = {"metadata": {}, "weight_map": {"a": "model.fp16-00001-of-00001.safetensors"}}
    write(tmp_path, {"model.safetensors.index.fp16.json": index})
    assert codes(report("validate", tmp_path, status=1)["findings"]) == {"missing-file"}


def test_the_config_may_name_the_weights(tmp_path):
    files = {"model.safetensors": weights(1), "mine.safetensors": weights(2)}
    config = {"transformers_weights": "mine.safetensors"}
    source = write(tmp_path / "in", files | {"config.json": config})
    export(source, tmp_path / "out")
    assert snapshot(tmp_path / "out").keys() == {"config.json", "mine.safetensors"}
    assert digests(tmp_path / "out/mine.safetensors") == digests_of(weights(2))
    (source / "mine.safetensors").unlink()
    assert "missing-file" in codes(report("validate", source, status=1)["findings"])


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_each_key_comes_from_the_file_that_the_index_names(tmp_path, index):
    files = saved_as(index, weights(1))
    first, second = files[index]["weight_map"].values()
    files[first] |= {"b": weights(2)["b"]}
    files[second] |= {"a": weights(2)["a"]}
    write(tmp_path, files)
    assert digests(tmp_path) == digests_of(weights(1))
    findings = report("validate", tmp_path, "--deep")["findings"]
    assert {f["file"] for f in findings if f["code"] == "unread"} == {first, second}


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_a_key_that_is_only_in_another_shard_is_found_there(tmp_path, index):
    files = saved_as(index, weights(1))
    first, second = files[index]["weight_map"].values()
    files[index] = {"metadata": {}, "weight_map": {"a": second, "b": first}}
    assert digests(write(tmp_path, files)) == digests_of(weights(1))
    run("validate", tmp_path, "--deep")


@pytest.mark.parametrize(
    ("source", "config", "output"),
    [
        ("model.safetensors", "config.json", "model.safetensors.index.json"),
        ("pytorch_model.bin", "config.json", "model.safetensors.index.json"),
        ("weights.safetensors", "config.json", "model.safetensors.index.json"),
        ("encoder.safetensors.index.json", "config.json", "encoder.safetensors.index.json"),
        (f"{DIFFUSION}.fp16.safetensors", "config.json", f"{DIFFUSION}.safetensors.index.json"),
        (f"{DIFFUSION}.bin", "config.json", f"{DIFFUSION}.safetensors.index.json"),
        ("adapter_model.bin", "adapter_config.json", "adapter_model.safetensors"),
        ("adapter_model.safetensors", "adapter_config.json", "adapter_model.safetensors"),
    ],
)
def test_the_output_has_the_names_that_its_library_loads(tmp_path, source, config, output):
    write(tmp_path / "in", saved_as(source, weights(1)) | {config: {}})
    assert codes(export(tmp_path / "in", tmp_path / "out", "--max-shard-size", 24)) == set()
    assert snapshot(tmp_path / "out").keys() == {config, *saved_as(output, weights(1))}
    assert digests(tmp_path / "out") == digests_of(weights(1))
    export(tmp_path / "in", tmp_path / "out", "--force")


@pytest.mark.parametrize(
    ("config", "output"),
    [
        ({"config.json": {"_diffusers_version": "0.35.0"}}, f"{DIFFUSION}.safetensors"),
        ({"adapter_config.json": {}}, "adapter_model.safetensors"),
    ],
)
def test_the_names_come_back_after_a_trip_through_dcp(tmp_path, config, output):
    write(tmp_path / "in", saved_as(output, weights(1)) | config)
    run("reshard", tmp_path / "in", tmp_path / "dcp", "--world-size", 2)
    export(tmp_path / "dcp", tmp_path / "out")
    assert (tmp_path / "out" / output).exists()


@pytest.mark.parametrize("through_dcp", [False, True])
def test_a_models_other_files_come_along(tmp_path, through_dcp):
    others = {
        "config.json": {},
        "modules.json": [],
        "README.md": "A model",
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "2_Dense/model.safetensors": {"linear.weight": torch.ones(2, 2)},
        "value_head.safetensors": {"head": torch.ones(2)},
        "sparse_linear.pt": {"weight": torch.ones(2)},
    }
    source = write(tmp_path / "in", others | {"model.safetensors": weights(1)})
    wanted = {name: digest for name, digest in snapshot(source).items() if name in others}
    if through_dcp:
        run("reshard", source, tmp_path / "dcp", "--world-size", 2)
        source = tmp_path / "dcp"
    assert codes(export(source, tmp_path / "out")) == set()
    assert wanted.items() <= snapshot(tmp_path / "out").items()


def test_an_export_carries_neither_training_state_nor_copies_of_the_weights(tmp_path):
    state = {"state": torch.ones(2)}
    files = {
        "model.safetensors": weights(1),
        "config.json": {},
        "optimizer.pt": state,
        "scheduler.pt": state,
        "rng_state_0.pth": state,
        "trainer_state.json": {},
        "checkpoint-5/model.safetensors": weights(2),
        "checkpoint-5/config.json": {},
        "best/model.safetensors": weights(2),
        "best/optimizer.pt": state,
        "ema.safetensors": weights(3),
        "onnx/model.onnx": "another runtime's copy",
    }
    export(write(tmp_path / "in", files), tmp_path / "out")
    assert snapshot(tmp_path / "out").keys() == {"config.json", "model.safetensors"}


def test_an_export_without_a_config_says_so(tmp_path):
    source = write(tmp_path / "in", {"adapter_model.safetensors": weights(1), "config.json": {}})
    [warning] = export(source, tmp_path / "out")
    assert warning["code"] == "no-config"
    assert "adapter_config.json" in warning["message"]


def test_an_export_with_optimizer_state_says_so(tmp_path):
    source = fixture("good/fsdp2_uneven")
    assert {"optimizer-in-export", "no-config"} <= codes(export(source, tmp_path / "all"))
    only_model = export(source, tmp_path / "model", "--include", "model.*")
    assert "optimizer-in-export" not in codes(only_model)


def test_an_export_with_an_unmerged_adapter_says_so(tmp_path):
    adapter = {"q.lora_A.default.weight": torch.ones(1, 2)}
    model = adapter | {"q.base_layer.weight": torch.ones(2, 2)}
    write(tmp_path / "model", {"model.safetensors": model, "config.json": {}})
    assert losses("convert", tmp_path / "model", tmp_path / "a", "--to", "hf").keys() == {
        "unmerged-adapter"
    }
    write(tmp_path / "adapter", {"adapter_model.safetensors": adapter, "adapter_config.json": {}})
    assert codes(export(tmp_path / "adapter", tmp_path / "b")) == set()
    assert load_file(tmp_path / "b/adapter_model.safetensors").keys() == adapter.keys()


def test_the_further_adapters_of_a_peft_folder_come_along(tmp_path):
    files = {"adapter_config.json": {}, "two/adapter_config.json": {}}
    files |= {"adapter_model.safetensors": weights(1), "two/adapter_model.safetensors": weights(2)}
    source = write(tmp_path / "in", files)
    assert codes(export(source, tmp_path / "out")) == set()
    assert snapshot(tmp_path / "out/two") == snapshot(source / "two")
