"""The parts of the race on which its fairness rests. nanochat itself is not installed for the tests."""

import math
from dataclasses import replace

import pytest
from common import Bundle, read_books
from helpers import documents, write_documents
from racing.drawing import ladder_of
from racing.ladder import describe_multiplier
from racing.scoring import bits_per_byte
from racing.search import descend
from racing.setting import Setting
from racing.texts import for_scoring

from niels_gpt import api


def test_the_evaluator_agrees_with_evaluate(bundle, tmp_path):
    books = write_documents(tmp_path / "books", documents(3, seed=5))
    expected = api.evaluate(model=bundle, text=books, device="cpu")["text"]
    loaded = Bundle(bundle)
    found = bits_per_byte(loaded.model, for_scoring(read_books(books), loaded.tokenizer), expected["seq_len"])
    assert found == pytest.approx(expected["bits_per_byte"], rel=1e-5)


def test_the_search_turns_each_knob_the_way_that_helps():
    def loss(setting):
        return 1 + abs(math.log(setting.lr / 0.012)) + abs(math.log(setting.batch / 16)) + setting.depth % 3

    found = descend(start := Setting(lr=0.003, batch=32), ["lr", "batch", "depth"], loss, max_turns=3)
    assert found == replace(start, lr=0.012, batch=16)


@pytest.mark.parametrize(
    ("budget", "loss", "multiplier"),
    [(480, 1.6, "1.00"), (480, 1.7, "2.00"), (1920, 1.55, "2.00"), (120, 1.9, "2.00 (extrapolated)")],
)
def test_a_time_multiplier_is_read_off_the_ladder(budget, loss, multiplier):
    assert describe_multiplier({120: 1.8, 480: 1.6, 1920: 1.5}, budget, loss) == multiplier


def test_a_ladder_has_the_best_setting_of_the_peer_but_only_the_default_of_ours():
    scores = {"ours 120s": 1.6, "ours 120s seed=1": 1.5, "nanochat 120s": 1.9, "nanochat 120s depth=2": 1.8}
    runs = {key: {"trainer": key.split()[0], "budget": 120, "bits_per_byte": loss} for key, loss in scores.items()}
    assert [ladder_of(runs, trainer) for trainer in ("ours", "nanochat")] == [{120: 1.6}, {120: 1.8}]


@pytest.mark.parametrize("ladder", [{120: 1.8}, {120: 1.8, 480: 1.8}, {120: 1.8, 480: 1.7999}])
def test_a_ladder_that_does_not_fall_gives_no_multiplier(ladder):
    assert describe_multiplier(ladder, 480, 1.7) == ""
