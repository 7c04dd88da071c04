"""A real model on a few real items of every task, against lm-evaluation-harness."""

import pytest
import torch
from conftest import missing
from helpers import open_model
from huggingface_hub import hf_hub_download

from niels_gpt.evaluation.tasks import read_task, score_choices, task_metrics

pytestmark = [pytest.mark.download, pytest.mark.real_data]


@pytest.fixture(scope="module")
def peer(shared_data):
    try:
        import lm_harness  # here, since the harness takes seconds to import
    except ModuleNotFoundError as error:
        missing(f"{error.name}, which `make install` brings")
    return lm_harness


@pytest.fixture(scope="module")
def models(peer):
    try:
        hf_hub_download(peer.MODEL, "config.json")
    except Exception:
        missing(f"{peer.MODEL} from the Hugging Face hub")
    return open_model(peer.MODEL), peer.their_model(peer.MODEL, batch_size=4)


@pytest.mark.parametrize(
    ("name", "count"), [("blimp", 6), ("lambada", 2), ("hellaswag", 2), ("piqa", 3), ("arc_easy", 3)]
)
@torch.no_grad()
def test_scores_and_likelihoods_are_the_harnesss(peer, models, shared_data, tmp_path, name, count):
    """No command shows the log-likelihood of a single choice, so this asks the evaluator itself."""
    saved, harness = models
    file = peer.write_sample(shared_data / "evals" / name, count, tmp_path / "items.jsonl")
    scored = score_choices(saved, name, read_task(name, str(file), None))
    theirs = peer.their_results(harness, name, file)
    assert len(scored) == count
    expected = [value for sample in theirs["samples"][name] for value, _ in sample["filtered_resps"]]
    assert [choice.log_probability for _, choices in scored for choice in choices] == pytest.approx(expected, abs=1e-3)

    ours, their_scores = task_metrics(scored, saved.model.config.vocab_size), theirs["results"][name]
    shared = {key: their_scores[its] for key, its in peer.METRICS.items() if its in their_scores}
    assert len(shared) == (1 if name in ("blimp", "lambada") else 2)
    assert {key: ours[key] for key in shared} == pytest.approx(shared)
