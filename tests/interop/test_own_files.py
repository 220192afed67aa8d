"""transformers loads from an export the config, the tokenizer and the template that the job had."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import report
from model_cases import messages

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Save <tool> now"}]
TEMPLATE = "{% for turn in messages %}<tool>{{ turn.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny model with a published tokenizer, whose template lies in tokenizer_config.json."""
    from huggingface_hub import snapshot_download
    from transformers import LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("base")
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["token*.json", "special_tokens_map.json", "vocab.json", "merges.txt"],
        local_dir=folder,
    )
    sizes = {"vocab_size": 49152, "hidden_size": 8, "intermediate_size": 12}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def job(base):
    """A model and its tokenizer after a job has changed the RoPE, the tokens and the template."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = TEMPLATE
    rope = {"rope_type": "default", "rope_theta": 3.0}
    model = AutoModelForCausalLM.from_pretrained(base, rope_parameters=rope)
    model.resize_token_embeddings(len(tokenizer))
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    model.config.architectures = ["FSDPLlamaForCausalLM"]
    return model, tokenizer


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize(
    ("part", "home"), [("pytorch_model_fsdp_0", "."), ("dist_ckpt", "huggingface")]
)
def test_transformers_loads_what_the_job_had(tmp_path, base, job, part, home, has_base):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = job
    step, out = tmp_path / "step", tmp_path / "out"
    dcp.save({"model": model.state_dict()}, checkpoint_id=step / part, no_dist=True)
    for saved in (model.config, model.generation_config, tokenizer):
        saved.save_pretrained(step / home)
    document = report("convert", step, out, "--to", "hf", *(["--model", base] if has_base else []))
    assert ("rope_theta is 3.0" in messages(document, "own-config")) == has_base

    assert AutoConfig.from_pretrained(out).architectures == ["LlamaForCausalLM"]
    tokens = tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    loaded = AutoTokenizer.from_pretrained(out)
    assert torch.equal(loaded.apply_chat_template(CHAT, return_tensors="pt")["input_ids"], tokens)
    exported = AutoModelForCausalLM.from_pretrained(out)
    assert exported.generation_config.eos_token_id == loaded.eos_token_id == tokens[0, -1]
    assert torch.equal(exported(tokens).logits, model(tokens).logits)


def test_a_template_that_only_the_base_has_is_loaded(tmp_path, base):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    step, out = tmp_path / "step", tmp_path / "out"
    state = AutoModelForCausalLM.from_pretrained(base).state_dict()
    dcp.save({"model": state}, checkpoint_id=step / "pytorch_model_fsdp_0", no_dist=True)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>")
    wanted = tokenizer.apply_chat_template(CHAT, tokenize=False)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(step)
    report("convert", step, out, "--to", "hf", "--model", base)
    loaded = AutoTokenizer.from_pretrained(out)
    assert loaded.apply_chat_template(CHAT, tokenize=False) == wanted
    assert loaded.pad_token == "<|endoftext|>"
