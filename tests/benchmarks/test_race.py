"""The parts of the race on which its fairness rests. nanochat itself is not installed for the tests."""

import math
from dataclasses import replace

import pytest
from common import Bundle, read_books
from helpers import documents, write_documents
from racing.scoring import bits_per_byte
from racing.search import descend
from racing.setting import Setting
from racing.texts import for_scoring

from niels_gpt import api


def test_the_evaluator_agrees_with_evaluate(chat_run, bundle, tmp_path):
    books = write_documents(tmp_path / "books", documents(3, seed=5))
    expected = api.evaluate(model=bundle, text=books, device="cpu")["text"]
    found = bits_per_byte(Bundle(bundle).model, for_scoring(read_books(books), chat_run), expected["seq_len"])
    assert found == pytest.approx(expected["bits_per_byte"], rel=1e-5)


def test_the_search_turns_each_knob_the_way_that_helps():
    def loss(setting):
        return 1 + abs(math.log(setting.lr / 0.012)) + abs(math.log(setting.batch / 16)) + setting.depth % 3

    found = descend(start := Setting(lr=0.003, batch=32), ["lr", "batch", "depth"], loss, max_turns=3)
    assert found == replace(start, lr=0.012, batch=16)
