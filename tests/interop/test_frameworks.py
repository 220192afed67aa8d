"""Hugging Face's libraries load what shardkit makes of their folders, and resume where it says.

The libraries are imported inside the tests, so that a quick run does not need them.
"""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoints import assert_holds, describe
from harness import ROOT, digests, report, run

pytestmark = pytest.mark.slow


def tiny_llama(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return LlamaForCausalLM(config)


def tiny_unet(seed=0):
    from diffusers import UNet2DModel

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(sample_size=8, block_out_channels=[8], norm_num_groups=2, **blocks)


def weights_of(model):
    return {key: describe(tensor) for key, tensor in model.state_dict().items()}


def digests_of(model):
    return {key: facts["sha256"] for key, facts in weights_of(model).items()}


@pytest.fixture(params=["directly", "through-dcp"])
def export(request, tmp_path):
    """Gives the folder that `--to hf` makes of a source. It must need no warning about loading."""

    def convert(source):
        if request.param == "through-dcp":
            run("reshard", source, tmp_path / "dcp", "--world-size", 3)
            source = tmp_path / "dcp"
        done = report("convert", source, tmp_path / "out", "--to", "hf", "--max-shard-size", "8KB")
        assert [w for w in done["warnings"] if w["code"] != "dropped"] == []
        return str(tmp_path / "out")

    return convert


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "8KB"}, {"variant": "fp16"}], ids=str)
def test_transformers_loads_the_export(tmp_path, export, options):
    from transformers import AutoModelForCausalLM

    model = tiny_llama()
    model.save_pretrained(tmp_path / "in", **options)
    loaded = AutoModelForCausalLM.from_pretrained(export(tmp_path / "in"))
    assert weights_of(loaded) == weights_of(model)


def test_transformers_loads_a_tokenizer_with_its_templates_and_no_secret(tmp_path, export):
    from tokenizers import Tokenizer, models
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    source, templates = tmp_path / "in", {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
    tiny_llama().save_pretrained(source)
    words = Tokenizer(models.WordLevel({"?": 0, "token": 1}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template=templates)
    tokenizer.save_pretrained(source)
    config = source / "tokenizer_config.json"
    config.write_text(config.read_text().replace("{", '{"token": "s3cr3t",', 1))
    loaded = AutoTokenizer.from_pretrained(export(source))
    assert (loaded.chat_template, loaded.encode("token")) == (templates, [1])
    assert "s3cr3t" not in (tmp_path / "out" / config.name).read_text()


def test_transformers_and_shardkit_choose_the_same_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    tiny_llama(1).save_pretrained(tmp_path / "in", max_shard_size="8KB")
    tiny_llama(2).save_pretrained(tmp_path / "whole")
    (tmp_path / "whole/model.safetensors").rename(tmp_path / "in/model.safetensors")
    torch.save(tiny_llama(3).state_dict(), tmp_path / "in/pytorch_model.bin")
    for winner in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "in")
        assert digests(tmp_path / "in") == digests_of(loaded)
        (tmp_path / "in" / winner).unlink()


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_peft_loads_the_export(tmp_path, export, safe_serialization):
    from peft import LoraConfig, PeftModel, get_peft_model

    config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_llama(), config)
    model.save_pretrained(tmp_path / "in", safe_serialization=safe_serialization)
    loaded = PeftModel.from_pretrained(tiny_llama(), export(tmp_path / "in"))
    assert weights_of(loaded) == weights_of(model)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_shard_size": "8KB", "variant": "fp16"},
        {"safe_serialization": False},
        {"safe_serialization": False, "max_shard_size": "8KB"},
    ],
    ids=str,
)
def test_diffusers_loads_the_export(tmp_path, export, options):
    from diffusers import UNet2DModel

    model = tiny_unet()
    model.save_pretrained(tmp_path / "in", **options)
    assert weights_of(UNet2DModel.from_pretrained(export(tmp_path / "in"))) == weights_of(model)


def test_diffusers_and_shardkit_choose_the_same_weights(tmp_path):
    from diffusers import UNet2DModel

    folder, stem = tmp_path / "in", "diffusion_pytorch_model"
    tiny_unet(1).save_pretrained(folder, max_shard_size="8KB")
    others = [{}, {"safe_serialization": False}, {"variant": "fp16"}]
    for seed, options in enumerate(others, 2):
        tiny_unet(seed).save_pretrained(tmp_path / "other", **options)
        [file] = (tmp_path / "other").glob(f"{stem}*")
        file.rename(folder / file.name)
    for winner in ("safetensors.index.json", "safetensors", "bin"):
        assert digests(folder) == digests_of(UNet2DModel.from_pretrained(folder))
        (folder / f"{stem}.{winner}").unlink()


def test_sentence_transformers_loads_the_export(tmp_path, export):
    from sentence_transformers import SentenceTransformer, models
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "checkpoint"]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": len(words)}
    bert = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
    bert.save_pretrained(tmp_path / "bert")
    (tmp_path / "bert/vocab.txt").write_text("\n".join(words))
    BertTokenizer.from_pretrained(tmp_path / "bert").save_pretrained(tmp_path / "bert")
    encoder = models.Transformer(str(tmp_path / "bert"))
    modules = [encoder, models.Pooling(16, "max"), models.Dense(16, 4), models.Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save(str(tmp_path / "in"), create_model_card=False)

    loaded = SentenceTransformer(export(tmp_path / "in"), device="cpu")
    assert weights_of(loaded) == weights_of(model)
    assert loaded.encode("a checkpoint").tolist() == model.encode("a checkpoint").tolist()


def test_safetensors_and_shardkit_read_each_others_fnuz_floats(tmp_path):
    """The library knows these from version 0.8 on, which the frameworks bring with them."""
    from safetensors.torch import load_file, save_file

    dtypes = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
    tensors = {str(dtype): torch.rand(3, 2).to(dtype) for dtype in dtypes}
    save_file(tensors, tmp_path / "in.safetensors")
    run("convert", tmp_path / "in.safetensors", tmp_path / "out", "--to", "safetensors")
    assert_holds(load_file(tmp_path / "out"), {k: describe(t) for k, t in tensors.items()})


@pytest.fixture(scope="module")
def uninterrupted_weights(tmp_path_factory):
    import killed_trainer

    trainer = killed_trainer.make_trainer(tmp_path_factory.mktemp("run"))
    trainer.train()
    return weights_of(trainer.model)


@pytest.mark.parametrize("moment", ["before-optimizer", "inside-optimizer", "before-state"])
def test_a_trainer_that_is_killed_while_saving_resumes_from_the_latest_step(
    tmp_path, uninterrupted_weights, moment
):
    import killed_trainer

    command = [sys.executable, ROOT / "tests/support/killed_trainer.py", tmp_path, moment]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL, killed.stderr[-2000:]
    unfinished = tmp_path / killed_trainer.KILLED_STEP
    assert (unfinished / "model.safetensors").exists()
    assert (unfinished / "optimizer.pt").exists() == (moment != "before-optimizer")
    assert not (unfinished / "trainer_state.json").exists()

    step = Path(report("latest", tmp_path)["path"])
    assert step.name == killed_trainer.LAST_WHOLE_STEP

    trainer = killed_trainer.make_trainer(tmp_path)
    trainer.train(resume_from_checkpoint=str(step))
    assert weights_of(trainer.model) == uninterrupted_weights
