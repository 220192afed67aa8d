"""Scaled fp8, MXFP8 and MXFP4 weights are dequantised as PyTorch would."""

import checkpoints
import pytest
import quantized
import torch
from harness import refusal, run
from model_cases import assert_same, config_of, weights, write_model

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [4, 3]}


def deepseek_in_fp8(models):
    """No side of most weights is a multiple of the block's."""
    folder = models / "torchtitan-0.4.0-deepseek-v3/hf"
    plain = {key: tensor.bfloat16() for key, tensor in weights(folder).items()}
    config = config_of(folder) | {"dtype": "bfloat16", "quantization_config": FP8}
    return config, *quantized.fp8_blocks(plain, FP8["weight_block_size"])


def gpt_oss_in_mxfp4(models):
    """A block has 32 numbers, so the fixture's hidden size and expert size grow."""
    folder, grown = models / "torchtitan-0.4.0-gpt-oss/hf", {17: 64, 7: 96, 14: 192}
    plain = {
        key: torch.randn([grown.get(size, size) for size in tensor.shape]).bfloat16()
        for key, tensor in weights(folder).items()
    }
    config = config_of(folder) | {"hidden_size": 64, "intermediate_size": 96, "dtype": "bfloat16"}
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, *quantized.mxfp4(plain)


@pytest.fixture(params=[deepseek_in_fp8, gpt_oss_in_mxfp4])
def released(request, models, tmp_path):
    """A quantized folder, and its values in float32."""
    torch.manual_seed(0)
    config, stored, values = request.param(models)
    return write_model(tmp_path / "released", config, stored), values


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_an_export_has_the_values_and_a_config_without_quantization(released, tmp_path, dtype):
    (source, values), out = released, tmp_path / "out"
    run(
        "convert", source, out, "--to", "hf", "--model", source, *(["--dtype", dtype] * bool(dtype))
    )
    dtype = dtype or "bfloat16"
    assert_same(weights(out), {key: t.to(getattr(torch, dtype)) for key, t in values.items()})
    config = config_of(source) | {"dtype": dtype}
    del config["quantization_config"]
    assert config_of(out) == config


@pytest.mark.parametrize("target, inner", [("torchtitan", ""), ("megatron", "release")])
def test_a_framework_gets_what_the_plain_model_would_give_it(released, tmp_path, target, inner):
    source, values = released
    plain = write_model(tmp_path / "plain", config_of(source), values)
    layout = ["--to", target, "--world-size", 3, "--dtype", "float32"]
    run("convert", source, tmp_path / "found", *layout)
    run("convert", plain, tmp_path / "wanted", *layout)
    assert_same(*(checkpoints.load(tmp_path / name / inner) for name in ("found", "wanted")))


def test_without_a_model_the_quantized_weights_are_copied(released, tmp_path):
    source, _ = released
    run("convert", source, tmp_path / "out", "--to", "hf")
    assert_same(weights(tmp_path / "out"), weights(source))
    assert config_of(tmp_path / "out") == config_of(source)


@pytest.mark.parametrize(
    "settings, reason",
    [
        ({"quant_method": "fp8"}, "weight_block_size"),
        (FP8 | {"weight_block_size": [2, 2]}, "scale"),
    ],
)
def test_scales_that_the_config_does_not_explain_are_refused(models, tmp_path, settings, reason):
    config, stored, _ = deepseek_in_fp8(models)
    source = write_model(tmp_path / "in", config | {"quantization_config": settings}, stored)
    assert reason in refusal("convert", source, tmp_path / "out", "--to", "torchtitan")


def one_scale(rows, columns):
    return torch.rand(()) + 0.5


def a_scale_for_each_row(rows, columns):
    return torch.rand(rows, 1) + 0.5


def a_flat_scale_for_each_row(rows, columns):
    return torch.rand(rows) + 0.5


def an_exponent_for_each_32(rows, columns):
    return torch.randint(120, 130, (rows, columns // 32), dtype=torch.uint8)


@pytest.mark.parametrize(
    "make_scales, suffix, of_inputs",
    [
        (one_scale, "weight_scale_inv", "activation_scale"),
        (one_scale, "weight_scale", "input_scale"),
        (a_scale_for_each_row, "weight_scale", None),
        (a_flat_scale_for_each_row, "weight_scale", "k_scale"),
        (an_exponent_for_each_32, "weight_scale_inv", None),
    ],
)
def test_scales_whose_shape_tells_their_block_need_no_block_size(
    models, tmp_path, make_scales, suffix, of_inputs
):
    folder, grown = models / "megatron-qwen3/hf", {12: 64}
    values = {
        key: torch.randn([grown.get(size, size) for size in tensor.shape])
        for key, tensor in weights(folder).items()
    }
    stored = dict(values)
    for key in [key for key in values if key.endswith(("q_proj.weight", "up_proj.weight"))]:
        module, scales = key.removesuffix("weight"), make_scales(*values[key].shape)
        stored[key], stored[module + suffix] = values[key].to(torch.float8_e4m3fn), scales
        if of_inputs:
            stored[module + of_inputs] = torch.tensor(3.0)
        if scales.dtype == torch.uint8:
            scales = (2.0 ** (scales.float() - 127)).repeat_interleave(32, 1)
        values[key] = stored[key].float() * (scales[:, None] if scales.ndim == 1 else scales)
    settings = {"quant_method": "fp8", "weight_block_size": None}
    config = {"hidden_size": 64, "dtype": "float32", "quantization_config": settings}
    source = write_model(tmp_path / "in", config_of(folder) | config, stored)
    run("convert", source, tmp_path / "out", "--to", "hf", "--model", source)
    assert_same(weights(tmp_path / "out"), values)
    assert "quantization_config" not in config_of(tmp_path / "out")


@pytest.mark.parametrize("section", ["quantization_config", "compression_config"])
def test_nothing_of_the_quantization_is_left_beside_plain_weights(models, tmp_path, section):
    config, stored, values = deepseek_in_fp8(models)
    del config["quantization_config"]
    groups = {"group_0": {"weights": {"block_structure": FP8["weight_block_size"]}}}
    stored["model.layers.0.self_attn.v_scale"] = torch.tensor(2.0)
    source = write_model(tmp_path / "in", config | {section: {"config_groups": groups}}, stored)
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    run("convert", source, tmp_path / "out", "--to", "hf", "--model", source)
    assert_same(weights(tmp_path / "out"), {key: t.bfloat16() for key, t in values.items()})
    assert config_of(tmp_path / "out") == config
    assert not (tmp_path / "out/hf_quant_config.json").exists()


def test_weights_whose_inputs_are_scaled_are_refused(models, tmp_path):
    config, stored, _ = deepseek_in_fp8(models)
    stored["model.layers.0.self_attn.o_proj.pre_quant_scale"] = torch.ones(3)
    source = write_model(tmp_path / "in", config, stored)
    assert "scales the inputs" in refusal("inspect", source, "--model", source)


def test_weights_without_their_scales_are_refused(released):
    source, _ = released
    assert "without its scales" in refusal(
        "inspect", source, "--model", source, "--exclude", "*_scale*"
    )


def test_another_kind_of_quantization_is_refused_for_a_framework(models, tmp_path):
    config, stored, _ = deepseek_in_fp8(models)
    unscaled = {key: tensor for key, tensor in stored.items() if "_scale" not in key}
    source = write_model(tmp_path / "in", config, unscaled)
    reason = refusal("convert", source, tmp_path / "out", "--to", "torchtitan")
    assert "only fp8 with scales and MXFP4" in reason
