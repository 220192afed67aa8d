"""A Llama with a LoRA adapter, and PEFT's merge of them. Only these need transformers and PEFT."""

import os

import torch

LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
SHARD_SIZE = "300MB"


def import_libraries():
    """Both load their modules on first use, which is start-up and no part of the job."""
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM, PeftModel


def base_and_adapter(path, layers=22):
    """2.0 GiB of bfloat16, and an adapter of rank 16 on every linear layer but the head."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **LLAMA))
    model = model.bfloat16().to_empty(device="cpu").requires_grad_(False)
    noise = torch.randn(max(map(torch.numel, model.parameters()))) * 0.02
    for weight in model.parameters():
        weight.copy_(noise[: weight.numel()].view_as(weight))
    model.save_pretrained(path / "base", max_shard_size=SHARD_SIZE)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(model, config).save_pretrained(path / "adapter")


def merge_with_peft(source, out):
    llama, peft_model = import_libraries()
    base = llama.from_pretrained(source / "base", dtype=torch.bfloat16)
    merged = peft_model.from_pretrained(base, source / "adapter").merge_and_unload()
    merged.save_pretrained(out, max_shard_size=SHARD_SIZE)
    for file in out.iterdir():
        os.fsync(os.open(file, os.O_RDONLY))
    return merged
