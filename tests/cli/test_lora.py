"""LoRA as an adapter, and merged into its base. The formula W + s B A is the judge."""

import json
import os
import random

import checkpoints
import pytest
import torch
from harness import bytes_read, key_actions, refusal, report, run, snapshot
from model_cases import assert_same, config_of, weights, write_model
from safetensors.torch import save_file

PEFT = "base_model.model."
SETTINGS = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["up", "down"]}
CONFIG = {"model_type": "toy", "vocab_size": 11, "tie_word_embeddings": False}
SHAPES = {"embed": (11, 4), "block.up": (6, 4), "block.down": (4, 6), "lm_head": (11, 4)}
TO_HF = "--to", "hf"


def factors(module, shape, rank=2, dtype=torch.float32):
    """Small integers, so that their products and sums are exact in any order."""
    a, b = torch.randint(-4, 5, (rank, shape[1])), torch.randint(-4, 5, (shape[0], rank))
    return {f"{module}.lora_A.weight": a.to(dtype), f"{module}.lora_B.weight": b.to(dtype)}


def of_embedding(tensors):
    return {
        key.replace("lora_", "lora_embedding_").removesuffix(".weight"): tensor
        for key, tensor in tensors.items()
    }


def product(tensors, module):
    a, b = (tensors[f"{module}.lora_{letter}.weight"].double() for letter in "AB")
    return b @ a


def write_settings(folder, **settings):
    (folder / "adapter_config.json").write_text(json.dumps(SETTINGS | settings))
    return folder


def write_adapter(folder, tensors, **settings):
    folder.mkdir()
    named = {PEFT + key: tensor.clone() for key, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")
    targets = sorted({key.split(".lora_")[0] for key in tensors if ".lora_" in key})
    return write_settings(folder, **{"target_modules": targets} | settings)


def as_live(base, tensors, adapter="default"):
    """The state dict of the PEFT model, which holds the base."""
    state = {key.replace(".weight", f".{adapter}.weight"): t for key, t in tensors.items()}
    for key, tensor in base.items():
        is_adapted = key.replace(".weight", ".lora_A.weight") in tensors
        state[key.replace(".weight", ".base_layer.weight") if is_adapted else key] = tensor
    return {f"model.{PEFT}{key}": tensor for key, tensor in state.items()}


class Toy:
    def __init__(self, folder, **config):
        torch.manual_seed(0)
        self.folder, self.out = folder, folder / "out"
        self.base = {f"{name}.weight": torch.randn(shape) for name, shape in SHAPES.items()}
        if config.get("tie_word_embeddings"):
            del self.base["lm_head.weight"]
        self.model = write_model(folder / "base", CONFIG | config, self.base)
        self.factors = factors("block.up", (6, 4)) | factors("block.down", (4, 6))

    def merging(self, tensors, **settings):
        return self.merging_from(write_adapter(self.folder / "adapter", tensors, **settings))

    def merging_from(self, source):
        return "convert", source, self.out, *TO_HF, "--model", self.model

    def merged(self, up=3, down=3):
        scales = {"block.up": up, "block.down": down}
        return self.base | {
            f"{name}.weight": self.base[f"{name}.weight"] + s * product(self.factors, name).float()
            for name, s in scales.items()
        }

    def step(self, more=(), **settings):
        state = as_live(self.base, self.factors) | dict(more)
        return write_settings(checkpoints.save(state, self.folder / "step", 2), **settings)


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


@pytest.mark.parametrize("seed", range(24))
def test_any_merge_is_the_sum_rounded_once(tmp_path, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
    rank, transposed = pick.choice([1, 2, 3, 16, 33, 130]), pick.random() < 0.3
    base, tensors, wanted = {}, {}, {}
    for name in ("a", "b", "c"):
        shape = pick.sample([1, 3, 4, 63, 64, 257, 700, 1100], 2)
        tensors |= factors(name, shape, rank, pick.choice(dtypes))
        update = product(tensors, name) / 4
        update = update.T if transposed else update
        stored = base[f"{name}.weight"] = torch.randn(update.shape).to(pick.choice(dtypes))
        wide = torch.promote_types(stored.dtype, torch.float32)
        wanted[f"{name}.weight"] = (stored.to(wide) + update.to(wide)).to(stored.dtype)
    model, source = write_model(tmp_path / "base", CONFIG, base), tmp_path / "in"
    settings = {"r": rank, "lora_alpha": rank / 4, "fan_in_fan_out": transposed}
    if pick.random() < 0.5:
        write_adapter(source, tensors, **settings)
    else:
        checkpoints.save(as_live(base, tensors), source, pick.randint(1, 5), pick.randint(0, 1))
        write_settings(source, target_modules="[abc]", **settings)
    limits = "--memory", pick.choice(["1MiB", "4MiB", "1GiB"]), "--threads", pick.randint(1, 4)
    env = os.environ | {"SHARDKIT_VECTORS": pick.choice(["baseline", "avx2", "avx512"])}
    run("convert", source, tmp_path / "out", *TO_HF, "--model", model, *limits, env=env)
    assert_same(weights(tmp_path / "out"), wanted)


@pytest.mark.parametrize("transposed", [False, True])
def test_dora_scales_each_output_whatever_the_memory_and_the_vectors(tmp_path, transposed):
    torch.manual_seed(0)
    stored, lengths = torch.randn(90, 5000), torch.rand(90) + 0.5
    tensors = {key: t * torch.rand_like(t) for key, t in factors("w", stored.shape, 16).items()}
    total = stored + product(tensors, "w") * 6 / 16
    wanted = (total * (lengths / total.norm(dim=1))[:, None]).float()
    model = write_model(tmp_path / "base", CONFIG, {"w.weight": stored.T if transposed else stored})
    tensors["w.lora_magnitude_vector"] = lengths
    source = write_adapter(tmp_path / "in", tensors, r=16, use_dora=True, fan_in_fan_out=transposed)
    for unit, memory in ("baseline", "1GiB"), ("avx2", "4MiB"), ("avx512", "1MiB"):
        flags, env = ("--model", model, "--memory", memory), {"SHARDKIT_VECTORS": unit}
        run("convert", source, tmp_path / unit, *TO_HF, *flags, env=os.environ | env)
        assert snapshot(tmp_path / unit) == snapshot(tmp_path / "baseline")
    found = weights(tmp_path / "baseline")["w.weight"]
    torch.testing.assert_close(found.T if transposed else found, wanted, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "settings, up, down",
    [
        ({}, 3, 3),
        ({"use_rslora": True}, 6 / 2**0.5, 6 / 2**0.5),
        ({"alpha_pattern": {"p": 20, "u.": 2, "block.*": 10}}, 1, 5),
        ({"r": 9, "rank_pattern": {"up|down": 2}}, 3, 3),
        ({"unheard_of": None, "lora_bias": False, "lora_dropout": 0.1}, 3, 3),
    ],
    ids=str,
)
def test_the_config_gives_each_module_its_scale(toy, settings, up, down):
    assert report(*toy.merging(toy.factors, **settings))["warnings"] == []
    torch.testing.assert_close(weights(toy.out), toy.merged(up, down))
    assert sorted(os.listdir(toy.out)) == ["config.json", "model.safetensors"]


def test_a_wider_dtype_gets_the_sum_before_it_is_rounded(toy):
    toy.base = {key: tensor.bfloat16() for key, tensor in toy.base.items()}
    write_model(toy.model, CONFIG, toy.base)
    run(*toy.merging(toy.factors), "--dtype", "float32")
    assert_same(weights(toy.out), {key: t.float() for key, t in toy.merged().items()})


def test_a_base_in_block_fp8_is_dequantised_first(toy):
    settings = {"quant_method": "fp8", "weight_block_size": [2, 2]}
    up = toy.base.pop("block.up.weight").to(torch.float8_e4m3fn)
    stored = toy.base | {
        "block.up.weight": up,
        "block.up.weight_scale_inv": torch.full((3, 2), 2.0),
    }
    write_model(toy.model, CONFIG | {"dtype": "float32", "quantization_config": settings}, stored)
    toy.base["block.up.weight"] = up.float() * 2
    run(*toy.merging(toy.factors))
    assert_same(weights(toy.out), toy.merged())
    assert "quantization_config" not in config_of(toy.out)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_merge_reads_its_base_about_once(tmp_path, transposed):
    stored, tensors = torch.zeros(2048, 1024), factors("w", (2048, 1024), rank=16)
    model = write_model(tmp_path / "base", CONFIG, {"w.weight": stored.T if transposed else stored})
    source = write_adapter(tmp_path / "in", tensors, r=16)
    words = "convert", source, tmp_path / "out", *TO_HF, "--model", model
    assert bytes_read(*words) < 1.3 * stored.nbytes


def test_a_sum_that_float16_cannot_hold_is_a_loss(toy):
    write_model(toy.model, CONFIG, {key: tensor.half() for key, tensor in toy.base.items()})
    assert "--allow overflow" in refusal(*toy.merging(toy.factors, lora_alpha=10**6))
    assert not toy.out.exists()


def test_the_adapters_own_tensors_replace_the_bases(toy):
    table, head, tensors = torch.randn(11, 4), torch.randn(11, 4), factors("embed", (4, 11))
    own = {"embed.base_layer.weight": table, "lm_head.weight": head}
    run(*toy.merging(toy.factors | of_embedding(tensors) | own, modules_to_save=["lm_head"]))
    table = table + 3 * product(tensors, "embed").T.float()
    assert_same(weights(toy.out), toy.merged() | {"embed.weight": table, "lm_head.weight": head})


@pytest.mark.parametrize("trained", ["", "embed", "lm_head", "both alike"])
def test_a_head_stays_tied_unless_it_was_trained_apart(tmp_path, trained):
    toy = Toy(tmp_path, tie_word_embeddings=True)
    table, tensors, wanted = toy.base["embed.weight"], dict(toy.factors), toy.merged()
    of_head = factors("lm_head", (11, 4))
    a, b = of_head.values()
    changed = table + 3 * b @ a
    if trained in ("embed", "both alike"):
        tensors |= {"embed.lora_embedding_A": b.T.contiguous()}
        tensors |= {"embed.lora_embedding_B": a.T.contiguous()}
        wanted["embed.weight"] = changed
    if trained in ("lm_head", "both alike"):
        tensors |= of_head
    if trained in ("embed", "lm_head"):
        wanted["lm_head.weight"] = changed if trained == "lm_head" else table
    run(*toy.merging(tensors))
    assert_same(weights(toy.out), wanted)
    assert config_of(toy.out)["tie_word_embeddings"] == ("lm_head.weight" not in wanted)


def test_a_jobs_state_becomes_an_adapter_or_a_merged_model(toy):
    moment = f"optim.state.{PEFT}block.up.lora_A.default.weight.exp_avg"
    step, adapter = toy.step({moment: torch.ones(2, 4)}, dtype="bfloat16"), toy.folder / "adapter"
    write_model(step, CONFIG)
    done = report("convert", step, adapter, *TO_HF)
    assert done["warnings"] == []
    assert "frozen base" in key_actions(done)[f"model.{PEFT}block.up.base_layer.weight"]
    assert moment in key_actions(done)
    assert_same(weights(adapter), {PEFT + key: t for key, t in toy.factors.items()})
    assert sorted(os.listdir(adapter)) == ["adapter_config.json", "adapter_model.safetensors"]
    assert snapshot(adapter)["adapter_config.json"] == snapshot(step)["adapter_config.json"]

    assert report(*toy.merging_from(write_settings(step)))["warnings"] == []
    assert_same(weights(toy.out), toy.merged())
    assert sorted(os.listdir(toy.out)) == ["config.json", "model.safetensors"]
    run("diff", step, toy.out, "--values", "--model", toy.model)


def test_an_exported_config_holds_no_secret(toy):
    done = run("convert", toy.step(token="hf_private"), toy.out, *TO_HF, "--json")
    assert json.loads((toy.out / "adapter_config.json").read_text()) == SETTINGS | {"token": None}
    assert "hf_private" not in done.stdout


def test_verls_few_settings_become_a_whole_config(toy):
    actor = toy.folder / "actor"
    write_model(actor / "huggingface", CONFIG)
    state = {key.removeprefix("model."): t for key, t in as_live(toy.base, toy.factors).items()}
    torch.save(state, actor / "model_world_size_1_rank_0.pt")
    (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": 1}))
    (actor / "lora_train_meta.json").write_text(json.dumps({"r": 2, "lora_alpha": 6}))
    run("convert", actor, toy.folder / "adapter", *TO_HF)
    settings = json.loads((toy.folder / "adapter/adapter_config.json").read_text())
    targets = {"target_modules": ["block.down", "block.up"], "inference_mode": True}
    assert settings == SETTINGS | targets
    for source in (actor, toy.folder / "adapter"):
        run(*toy.merging_from(source), "--force")
        assert_same(weights(toy.out), toy.merged())


def test_one_of_several_adapters_must_be_chosen(toy):
    step = toy.step(as_live({}, factors("block.up", (6, 4)), adapter="second"))
    said = refusal(*toy.merging_from(step))
    assert "holds the adapters default and second" in said and "--exclude '*.second.*'" in said
    run(*toy.merging_from(step), "--exclude", "*.second.*")
    assert_same(weights(toy.out), toy.merged())


@pytest.mark.parametrize("merges", [False, True])
def test_a_state_without_its_alpha_is_refused(toy, merges):
    step = toy.step()
    (step / "adapter_config.json").unlink()
    words = toy.merging_from(step) if merges else ("convert", step, toy.out, *TO_HF)
    assert "not the alpha that scales it" in refusal(*words)


@pytest.mark.parametrize("key", ["block.up.lora_A", "block.up.lora_B", "block.up.base_layer"])
def test_a_damaged_input_stops_the_merge(toy, key):
    step = toy.step()
    [tensor] = [t for name, t in as_live(toy.base, toy.factors).items() if key in name]
    file, first_chunk = step / "__0_0.distcp", tensor.chunk(2)[0].numpy().tobytes()
    content = bytearray(file.read_bytes())
    content[content.index(first_chunk)] ^= 1
    file.write_bytes(content)
    assert key in refusal(*toy.merging_from(step), status=1)
    assert not toy.out.exists()


A, B = "block.up.lora_A.weight", "block.up.lora_B.weight"


@pytest.mark.parametrize(
    "changes, settings, reason",
    [
        ({}, {"peft_type": "ADALORA"}, "only LORA adapters"),
        ({}, {"lora_bias": True}, "sets 'lora_bias'"),
        ({}, {"alora_invocation_tokens": [5]}, "sets 'alora_invocation_tokens'"),
        ({}, {"unheard_of": 1}, "sets 'unheard_of'"),
        ({}, {"init_lora_weights": "olora"}, "changes the base's weights"),
        ({}, {"use_dora": True}, "has no lora_magnitude_vector"),
        ({}, {"r": 4}, "the rank 4"),
        ({}, {"lora_alpha": 0}, "turns the adapter off"),
        ({}, {"lora_alpha": "six"}, "must be a number"),
        ({}, {"rank_pattern": {"(": 2}}, "no regular expression"),
        ({B: None}, {}, "lacks lora_B of 'block.up'"),
        ({B: torch.empty(0)}, {}, "without gathering it"),
        ({A: torch.ones(2, 5)}, {}, "do not fit"),
        ({A: torch.ones(2, 4, dtype=torch.int8)}, {}, "cannot be merged"),
        ({"block.up.lora_B.bias": torch.ones(6)}, {}, "neither LoRA nor DoRA"),
        (factors("block.side", (4, 4)), {}, "trained on another model"),
        ({}, {"target_modules": ["up"]}, "factors for 'block.down', which"),
        ({}, {"target_modules": "up|down"}, "does not target"),
        ({}, {"exclude_modules": ["up"]}, "factors for 'block.up', which"),
        ({A: None, B: None}, SETTINGS, "no factors for 'block.up.weight'"),
        ({A: None, B: None}, {"target_modules": "block.*"}, "no factors for 'block.up.weight'"),
        ({}, {"modules_to_save": ["lm_head"]}, "lacks 'lm_head.weight'"),
        ({}, {"modules_to_save": ["classifier", "score"]}, "lacks 'classifier'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_merged_is_refused_with_its_reason(toy, changes, settings, reason):
    tensors = {key: t for key, t in (toy.factors | changes).items() if t is not None}
    assert reason in refusal(*toy.merging(tensors, **settings))
    assert not toy.out.exists()


def test_another_kind_of_adapter_is_named_or_copied(toy):
    tensors = {"block.up.ia3_l": torch.ones(6, 1)}
    assert '"IA3", and only LORA' in refusal(*toy.merging(tensors, peft_type="IA3"))
    run("convert", toy.folder / "adapter", toy.out, *TO_HF)
    assert_same(weights(toy.out), weights(toy.folder / "adapter"))


def test_a_base_without_plain_weights_is_refused(toy):
    words = toy.merging(toy.factors)
    packed = {"block.up.weight": torch.ones(12, 1, dtype=torch.uint8)}
    write_model(toy.model, CONFIG, toy.base | packed)
    assert "give --model the unquantized model" in refusal(*words)
    (toy.model / "model.safetensors").unlink()
    assert "give --model the folder of the base model" in refusal(*words)
