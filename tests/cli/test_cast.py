"""--dtype casts the weights, spares the rest, and takes the config along."""

import json
import math
import struct

import checkpoints
import model_cases
import pytest
import s3
import torch
import torch.distributed.checkpoint as dcp
from harness import allow_loss, fixture, key_actions, losses, refusal, report, run
from mpi import finish, mpirun
from safetensors.torch import load_file, save_file
from torch import nn

FP8 = torch.float8_e4m3fn


def model_folder(path, tensors, **config):
    model_cases.write_model(path, {"model_type": "other"} | config, tensors)
    return path


def trained(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    optimizer = kind(model.parameters(), lr=1e-3)
    (model(torch.randn(32, 8)).square().mean() / 100).backward()
    optimizer.step()
    return model, optimizer


def spared_of(tmp_path, tensors, dtype="bfloat16"):
    """Casts a file, and returns the floats that keep their values. The plan must name them."""
    save_file(tensors, tmp_path / "in")
    found = report(
        "convert", tmp_path / "in", tmp_path / "out", "--to", "safetensors", "--dtype", dtype
    )
    assert found["warnings"] == []
    out, spared = load_file(tmp_path / "out"), set()
    for key, tensor in tensors.items():
        if tensor.dtype == torch.float32 == out[key].dtype:
            assert torch.equal(out[key], tensor)
            spared.add(key)
    assert spared <= set(key_actions(found, "copy"))
    return spared


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
@pytest.mark.parametrize("target", ["torch", "dcp", "safetensors"])
def test_an_optimizer_under_any_key_is_spared(tmp_path, kind, target):
    model, optimizer = trained(kind)
    state = {"net": model.state_dict(), "solver": optimizer.state_dict()}
    torch.save(state | {"scaler": {"scale": torch.tensor([65536.0])}}, tmp_path / "in.pt")
    words = "convert", tmp_path / "in.pt", tmp_path / "out", "--to", target, "--dtype", "float16"
    spared = key_actions(report(*words), "copy")
    for tensor in report("inspect", tmp_path / "out")["tensors"]:
        is_weight = tensor["key"].startswith("net.") and tensor["shape"] != []
        assert (tensor["dtype"] == "float16") == is_weight, tensor
        assert (tensor["key"] in spared) == (
            tensor["key"].startswith("solver")
            and tensor["shape"] != []
            or tensor["key"] == "scaler.scale"
        )
    run("diff", tmp_path / "in.pt", tmp_path / "out", "--values", "--include", "solver.state.*")


def test_narrowed_state_casts_the_rest_but_no_counter(tmp_path):
    model, optimizer = trained(torch.optim.Adam)
    state = optimizer.state_dict()
    state["state"][0]["step"] = torch.tensor([4097.0])
    torch.save(state, tmp_path / "optimizer.pt")
    out = tmp_path / "out.pt"
    words = "convert", tmp_path / "optimizer.pt", out, "--to", "torch", "--dtype", "bfloat16"
    allow_loss("narrowed-state", "exp_avg", out, *words)
    found = torch.load(out)["state"][0]
    assert torch.equal(found["exp_avg"], state["state"][0]["exp_avg"].bfloat16())
    assert found["step"].tolist() == [4097]


@pytest.mark.parametrize("case", ["good/verl_small", "ecosystem/megatron-0.12-model-space-tp2-dp2"])
def test_a_reshard_narrows_only_the_weights(tmp_path, case):
    source = fixture(case)
    run("reshard", source, tmp_path / "out", "--world-size", 2, "--dtype", "float16")
    run("validate", tmp_path / "out")
    run("diff", source, tmp_path / "out", "--values", "--include", "*exp_avg*")
    tensors = report("inspect", tmp_path / "out")["tensors"]
    assert {
        t["dtype"] for t in tensors if t["role"] == "weight" and t["key"].endswith("weight")
    } == {"float16"}


QUANTIZED = {
    "fp8": ({"up.weight": FP8}, ["up.weight_scale_inv", "up.input_scale", "up.scale"]),
    "fp8-experts": ({"moe.up_proj": FP8}, ["moe.up_proj_scale"]),
    "gptq": ({"up.qweight": torch.int32, "up.qzeros": torch.int32}, ["up.scales"]),
    "bnb-4": ({"up.weight": torch.uint8}, ["up.weight.absmax", "up.weight.nested_quant_map"]),
    "bnb-8": ({"up.weight": torch.int8}, ["up.SCB"]),
    "compressed": ({"up.weight_packed": torch.int32}, ["up.weight_scale", "up.weight_zero_point"]),
    "nvfp4": ({"up.weight": torch.uint8, "up.weight_scale": FP8}, ["up.weight_scale_2"]),
    "quanto": ({"up.weight._data._data": torch.uint8}, ["up.weight._scale", "up.weight._shift"]),
    "modelopt": ({"up.weight": FP8}, ["up.weight_quantizer._scale"]),
    "marlin": ({"up.B": torch.int32}, ["up.s"]),
    "unknown": ({"up.weight": torch.int8}, ["up.alpha"]),
    "te": ({}, ["up.fp8_meta.amax_history_fwd", "up.fp8_meta.scale_fwd"]),
}
INNOCENT = ["up.bias", "moe.up_proj_bias", "logit_scale", "layer_scale", "norm.scale", "ls.gamma"]


@pytest.mark.parametrize("kind", QUANTIZED)
def test_scales_are_spared_and_innocent_names_are_not(tmp_path, kind):
    codes, scales = QUANTIZED[kind]
    tensors = {key: torch.ones(4, 4).to(dtype) for key, dtype in codes.items()}
    tensors |= {key: torch.rand(4) for key in scales + INNOCENT}
    assert spared_of(tmp_path, tensors) == set(scales)


def test_a_layer_may_be_named_like_an_optimizer(tmp_path):
    layers = ["model.fc", "model.optim_head", "optimizer_net.0", "model.amax"]
    state = {"master_params.fc.weight", "opt_state.mu.fc.weight", "optim.m.other.weight"}
    tensors = {key: torch.rand(4) for key in [f"{layer}.weight" for layer in layers] + list(state)}
    assert spared_of(tmp_path, tensors) == state
    of_one_layer = {key: torch.rand(4) for key in ("model.weight", "master_params.weight")}
    (tmp_path / "out").unlink()
    assert spared_of(tmp_path, of_one_layer) == {"master_params.weight"}


@pytest.mark.parametrize("words", [["convert", "--to", "torch"], ["reshard", "--keep-format"]])
def test_a_cast_that_reaches_nothing_is_a_loss(tmp_path, words):
    words = words + ["--world-size", 2] * (words[0] == "reshard")
    torch.save({"model": nn.Linear(2, 2), "epoch": 3}, tmp_path / "in.pt")
    out = tmp_path / "out.pt"
    command = *words, tmp_path / "in.pt", out, "--dtype", "float16"
    allow_loss("unused-flag", "--dtype finds nothing to cast", out, *command)
    assert torch.load(out, weights_only=False)["model"].weight.dtype == torch.float32
    torch.save(nn.Linear(2, 2).half().state_dict(), tmp_path / "in.pt")
    run(*command, "--force")


def test_what_any_model_keeps_in_float32(tmp_path):
    kept = ["gate.e_score_correction_bias", "moe.expert_bias_E", "rotary.inv_freq"]
    tensors = {key: torch.rand(4) for key in [*kept, "gate.weight", "bn.running_var"]}
    assert spared_of(tmp_path, tensors) == set(kept)


@pytest.mark.parametrize("dtype, kept", [("float16", {"network.wo.weight"}), ("bfloat16", set())])
def test_the_config_beside_a_file_names_its_family(tmp_path, dtype, kept):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    tensors = {"network.wo.weight": torch.rand(4), "network.wi.weight": torch.rand(4)}
    assert spared_of(tmp_path, tensors, dtype) == kept


@pytest.mark.parametrize("target", ["hf", "dcp", "torch", "megatron", "torchtitan:0.4.0"])
@pytest.mark.parametrize("with_base", [False, True])
def test_a_router_stays_in_float32_for_every_target(tmp_path, models, target, with_base):
    source = models / "torchtitan-0.4.0-deepseek-v3/hf"
    flags = ["--to", target, "--dtype", "bfloat16", *["--model", source] * with_base]
    run("convert", source, tmp_path / "out", *flags)
    tensors = report("inspect", tmp_path / "out", "--model", source)["tensors"]
    kept = {t["key"].split(".mlp.")[-1] for t in tensors if t["dtype"] == "float32"}
    assert kept == {"gate.weight", "gate.e_score_correction_bias"}


def test_a_narrow_base_shows_what_stays_in_float32(tmp_path, models):
    case = models / "torchtitan-0.4.0-deepseek-v3"
    want = {
        key: t if key.endswith(("correction_bias", "model.norm.weight")) else t.bfloat16()
        for key, t in model_cases.weights(case / "hf").items()
    }
    model_cases.write_model(tmp_path / "base", model_cases.config_of(case / "hf"), want)
    flags = "--to", "hf", "--model", tmp_path / "base", "--dtype", "bfloat16"
    run("convert", case / "ckpt", tmp_path / "out", *flags)
    torch.testing.assert_close(model_cases.weights(tmp_path / "out"), want, rtol=0, atol=0)


CONFIG = """{ "model_type":"other", "limit": Infinity, "note": "\\"dtype\\": \\"float32\\" {",
   "torch_dtype" : "%s", "ssm_dtype": "float32", "rate": 1e-05,
   "text_config": {"dtype": "%s"}, "decoder": {"dtype": "%s", "model_type": "bert"},
   "cache": {"dtype": "float32"}}"""


@pytest.mark.parametrize(
    "words",
    [
        ["convert", "IN", "OUT", "--to", "hf"],
        ["convert", "IN", "OUT", "--to", "hf", "--model", "IN"],
        ["convert", "IN", "OUT", "--to", "dcp"],
        ["convert", "IN", "OUT", "--to", "dcp", "--model", "IN"],
        ["reshard", "IN", "OUT", "--world-size", 2],
        ["average", "IN", "IN", "-o", "OUT"],
        ["average", "IN", "IN", "-o", "OUT", "--world-size", 2],
    ],
)
def test_the_config_follows_and_keeps_its_text(tmp_path, words):
    paths = {"IN": model_folder(tmp_path / "in", {"w": torch.rand(4, 4)}), "OUT": tmp_path / "out"}
    (tmp_path / "in/config.json").write_text(CONFIG % (("float32",) * 3))
    run(*(paths.get(word, word) for word in words), "--dtype", "bfloat16")
    assert (tmp_path / "out/config.json").read_text() == CONFIG % (("bfloat16",) * 3)


def test_a_jobs_own_settings_do_not_follow(tmp_path):
    checkpoints.save({"w": torch.rand(4, 4)}, tmp_path / "in/model", 2)
    (tmp_path / "in/config.json").write_text('{"dtype": "float32"}')
    (tmp_path / "in/huggingface").mkdir()
    (tmp_path / "in/huggingface/config.json").write_text('{"model_type": "x", "dtype": "float32"}')
    run("reshard", tmp_path / "in", tmp_path / "out", "--world-size", 3, "--dtype", "float16")
    assert model_cases.config_of(tmp_path / "out")["dtype"] == "float32"
    assert model_cases.config_of(tmp_path / "out/huggingface")["dtype"] == "float16"


def test_a_plan_shows_the_bytes_after_the_cast(tmp_path):
    state = {"model": {"w": torch.rand(64, 8)}, "optim": {"w": torch.rand(64, 8)}}
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    flags = "--world-size", 2, "--dtype", "bfloat16"
    plan = report("plan", tmp_path / "in", *flags, "-o", tmp_path / "plan.json")
    assert [rank["bytes"] for rank in plan["ranks"]] == [32 * 8 * (2 + 4)] * 2
    assert key_actions(plan, "copy") == {"optim.w": "--dtype spares optimizer state"}
    run("reshard", tmp_path / "in", tmp_path / "out", "--plan", tmp_path / "plan.json", *flags[2:])


def test_an_overflow_is_a_loss(tmp_path):
    tensors = {"fine": torch.ones(2), "large": torch.tensor([1.0, 7e4])}
    save_file(tensors, tmp_path / "in")
    out = tmp_path / "out"
    words = "convert", tmp_path / "in", out, "--to", "safetensors", "--dtype", "float16"
    allow_loss("overflow", "1 value became infinite: large", out, *words)
    assert load_file(out)["large"].tolist() == [1, math.inf]


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
@pytest.mark.parametrize("flags", [[], ["--dtype", "float16"]])
def test_an_overflow_in_dequantising_is_a_loss(tmp_path, kind, flags):
    if kind == "fp8":
        tensors = {"up": torch.ones(8, 8).to(FP8), "up_scale_inv": torch.tensor([[1e5]])}
    else:
        tensors = {"up_blocks": torch.full((2, 1, 16), 0x22), "up_scales": torch.full((2, 1), 144)}
        tensors = {key: tensor.byte() for key, tensor in tensors.items()}
    quantization = {"quant_method": kind, "weight_block_size": [8, 8]}
    source = model_folder(
        tmp_path / "in", tensors, dtype="float16", quantization_config=quantization
    )
    out = tmp_path / "out"
    words = "convert", source, out, "--to", "hf", "--model", source, *flags
    allow_loss("overflow", "too large for their dtype: up", out, *words)
    assert model_cases.weights(out)["up"].isinf().all()


def test_a_long_copy_stops_at_its_first_overflow(tmp_path):
    count = 1 << 30
    header = json.dumps({"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}})
    with open(tmp_path / "in.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode() + struct.pack("<f", 1e6))
        file.truncate(8 + len(header) + 4 * count)
    flags = "--to", "safetensors", "--dtype", "float16"
    found = losses("convert", tmp_path / "in.safetensors", tmp_path / "out", *flags)
    assert "infinite in w, and the copy stopped there" in found["overflow"]
    assert [file.name for file in tmp_path.iterdir()] == ["in.safetensors"]


@pytest.mark.parametrize("command", ["convert", "average"])
def test_an_overflow_leaves_nothing_under_mpi_or_in_a_bucket(tmp_path, port, key, command):
    weights = torch.ones(2000, 1600)
    weights[-1, -1] = 1e6
    wide = checkpoints.save({"w": weights}, tmp_path / "wide", 3)
    narrow = checkpoints.save({"w": torch.ones(2000, 1600).half()}, tmp_path / "narrow", 3)
    before = {"convert": [wide, "--dtype", "float16"], "average": [wide, narrow, "-o"]}[command]
    env, bucket = s3.environment(port), f"s3://runs/{key}/out"
    assert "--allow overflow" in refusal(command, *before, bucket, "--to", "dcp", env=env)
    for target in tmp_path / "out", bucket:
        job = mpirun(3, command, *before, target, "--to", "dcp", env=env)
        assert "--allow overflow" in finish(job, status=2)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["narrow", "wide"]
    assert s3.snapshot(port, key) == {}
