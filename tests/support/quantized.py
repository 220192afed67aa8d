"""Models in the two quantized forms that are released, each with the values that it stands for."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8_blocks(tensors, block):
    """Returns what is stored, and its values in float32. Only the projections are quantized."""
    stored, values = dict(tensors), {key: tensor.float() for key, tensor in tensors.items()}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        rows, columns = tensors[key].shape
        scales = torch.rand(-(-rows // block[0]), -(-columns // block[1])) + 0.5
        stored[key], stored[f"{key}_scale_inv"] = tensors[key].to(torch.float8_e4m3fn), scales
        each = scales[torch.arange(rows) // block[0]][:, torch.arange(columns) // block[1]]
        values[key] = stored[key].float() * each
    return stored, values


def mxfp4(tensors):
    """The same for GPT-OSS, whose experts get random codes."""
    stored, values = dict(tensors), {key: tensor.float() for key, tensor in tensors.items()}
    for key in [
        key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        experts, inputs, outputs = stored.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(118, 130, codes.shape[:-1])
        stored[f"{key}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{key}_scales"] = scales.to(torch.uint8)
        values[key] = (E2M1[codes] * 2.0 ** (scales[..., None] - 127)).flatten(2).transpose(1, 2)
    return stored, values
