"""What we say of Megatron's settings, against the installed Megatron."""

import dataclasses
import json
import re
import runpy

import pytest
from harness import FIXTURES, ROOT, run
from model_cases import CASES, unpack

pytestmark = pytest.mark.slow


def table(name):
    text = (ROOT / f"formats/mappings/megatron-{name}.json").read_text()
    return json.loads(re.sub(r"(?m)^ *//.*", "", text))


def test_each_model_setting_is_classified_once_and_has_its_defaults():
    installed = runpy.run_path(str(FIXTURES / "make/megatron_defaults.py"))["model_settings"]()
    groups = table("settings")["shaping"] + table("settings")["harmless"]
    assert sorted(name for group in groups for name in group["names"]) == sorted(installed)
    assert table("defaults")["model"] == installed


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("megatron")])
def test_an_import_has_the_settings_of_the_job_that_saved_the_model(tmp_path, name):
    import yaml
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    models = unpack(tmp_path / "models")
    run("convert", models / name / "hf", tmp_path / "start", "--to", "megatron")
    ours = yaml.safe_load((tmp_path / "start/release/run_config.yaml").read_text())["model"]
    theirs = yaml.safe_load((models / name / "ckpt/run_config.yaml").read_text())["model"]
    theirs |= theirs["transformer"]
    config = MLATransformerConfig if theirs["multi_latent_attention"] else TransformerConfig
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    groups = table("settings")
    shown_by_tensors = groups["harmless"][0]["names"] + groups["harmless"][1]["names"]
    shaping = [name for group in groups["shaping"] for name in group["names"]]
    # Megatron derives the first two, and the others matter only where a family does not use them.
    derived = {"hash_moe_vocab_size", "hetereogenous_dist_checkpoint", "vocab_size"}
    names = (set(shaping + shown_by_tensors) - derived) & theirs.keys() & (defaults | ours).keys()
    assert {name: (defaults | ours)[name] for name in names} == {name: theirs[name] for name in names}
