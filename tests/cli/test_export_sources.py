"""What `--to hf` makes of the other things that lie in a model's folder."""

import json
import shutil
import stat

import pytest
import torch
from harness import codes, fixture, report, snapshot
from safetensors.torch import save_file
from steps import places, said


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "tiny"}')
    for path in folder.iterdir():
        path.chmod(0o644)
    return folder


def export(source):
    out = source.parent / "out"
    return out, report("convert", source, out, "--to", "hf", umask=0o022)["warnings"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_what_a_link_leads_to_stays_closed_to_those_who_could_not_follow_it(tmp_path, model):
    (tmp_path / "private/data").mkdir(parents=True)
    (tmp_path / "private/data/vocab.txt").write_text("secret")
    (tmp_path / "private").chmod(0o700)
    (model / "tokenizer").symlink_to("../private/data")
    out, _ = export(model)
    names = ("tokenizer", "tokenizer/vocab.txt", "config.json")
    assert tuple(mode(out / name) for name in names) == (
        0o700,
        0o600,
        0o644,
    )

    shutil.rmtree(out)
    (model / "model.safetensors").rename(tmp_path / "private/blob")
    (model / "model.safetensors").symlink_to("../private/blob")
    assert mode(export(model)[0] / "model.safetensors") == 0o600


def test_a_private_file_that_stays_behind_limits_no_other_of_its_name(model):
    shutil.copytree(model, model / "checkpoint-5").chmod(0o700)
    assert mode(export(model)[0] / "config.json") == 0o644


def test_a_copy_of_the_model_in_a_subfolder_stays_behind_and_another_model_comes_along(model):
    shutil.copytree(model, model / "best_model")
    (model / "vocoder").mkdir()
    save_file({"v": torch.ones(2)}, model / "vocoder/model.safetensors")
    out, warnings = export(model)
    assert {name for name in snapshot(out) if "/" in name} == {"vocoder/model.safetensors"}
    assert warnings == []


def test_files_that_were_never_fetched_or_are_another_programs_do_not_stop_it(model):
    (model / "training_args.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    shutil.make_archive(model.parent / "other", "zip", model, "config.json")
    (model.parent / "other.zip").rename(model / "other.bin")
    (model / ".old.shardkit-staging").mkdir()
    (model / ".old.shardkit-staging/left").write_text("over")
    out, warnings = export(model)
    assert not (out / "training_args.bin").exists()
    assert [one["code"] for one in warnings] == ["dropped"] and not (out / "other.bin").exists()
    assert not (out / ".old.shardkit-staging").exists()


def test_a_config_that_does_not_parse_is_named(model):
    (model / "config.json").write_text('{"model_type": "ti')
    assert places(export(model)[1], "bad-metadata") == ["config.json"]


@pytest.mark.parametrize(
    ("stem", "config", "written"),
    [
        ("open_clip_model", None, "open_clip_model"),
        ("weights", {"model_type": "tiny"}, "model"),
        (
            "model",
            {"_class_name": "UNet2DModel", "_diffusers_version": "0.30"},
            "diffusion_pytorch_model",
        ),
    ],
)
def test_the_stem_is_kept_unless_the_configs_library_would_not_find_it(
    model, stem, config, written
):
    (model / "model.safetensors").rename(model / f"{stem}.safetensors")
    (model / "config.json").unlink()
    if config:
        (model / "config.json").write_text(json.dumps(config))
    assert (export(model)[0] / f"{written}.safetensors").exists()


def test_tensors_without_data_are_named_by_a_writer_too(tmp_path):
    torch.save({"w": torch.ones(2), "m": torch.ones(2, device="meta")}, tmp_path / "in.pt")
    assert "no-data" in codes(
        report("convert", tmp_path / "in.pt", tmp_path / "out", "--to", "dcp")["warnings"]
    )


def test_a_reshard_keeps_the_further_checkpoints_in_a_model_folder(tmp_path, model):
    shutil.copytree(model, model / "best_model")
    shutil.copytree(fixture("good/hf_distributed"), model / "sharded")
    written = report("reshard", model, tmp_path / "out", "--world-size", 2)
    for folder in ("best_model", "sharded"):
        assert snapshot(tmp_path / "out" / folder) == snapshot(model / folder)
    assert said(written["warnings"], "dropped") == ""


def test_megatrons_description_of_its_checkpoint_stays_behind(model):
    (model / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    out, warnings = export(model)
    assert not (out / "metadata.json").exists()
    assert said(warnings, "dropped") == ""
