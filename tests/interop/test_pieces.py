"""Real model-parallel jobs save their pieces, and the export is the model that they held."""

import piece_jobs
import pytest
import torch
from harness import report
from model_cases import assert_same, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def megatron_jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    piece_jobs.run_megatron(folder, piece_jobs.MEGATRON_JOBS)
    return folder


@pytest.fixture(scope="module")
def autotp_jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("autotp")
    piece_jobs.run_autotp(folder, piece_jobs.AUTOTP_JOBS)
    return folder


def export(job, out):
    written = report("convert", job / "run", out, "--to", "hf", "--model", job / "base")
    assert written["warnings"] == []
    return out


@pytest.mark.parametrize("name", piece_jobs.MEGATRON_JOBS)
def test_megatrons_legacy_files_export_with_its_logits(megatron_jobs, tmp_path, name):
    from transformers import AutoModelForCausalLM

    job = megatron_jobs / name
    assert list(job.glob("run/iter_0000010/mp_rank_*/model_optim_rng.pt"))
    model, misfits = AutoModelForCausalLM.from_pretrained(
        export(job, tmp_path / "out"), output_loading_info=True
    )
    assert not any(misfits.values())
    found, wanted = model(piece_jobs.TOKENS).logits, torch.load(job / "logits.pt")
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", piece_jobs.AUTOTP_JOBS)
def test_autotps_files_export_as_the_model_that_it_cut(autotp_jobs, tmp_path, name):
    job = autotp_jobs / name
    assert_same(weights(export(job, tmp_path / "out")), weights(job / "base"))
