"""Speculative decoding changes how many passes an answer takes, and nothing else."""

import pytest
import torch
from gguf_models import own_tokenizer, random_model
from helpers import Answer, Decoder, Request, Sampling

SMALL_VOCABULARY = 12  # of the prompts, so that drafts are frequent


@pytest.fixture(scope="module")
def model():
    return random_model(own_tokenizer("unigram"), max_seq_len=64).model


@torch.no_grad()
def without_a_cache(model, request):
    answer = Answer(request)
    while not answer.done:
        answer.add(model(torch.tensor([request.prompt + answer.ids]))[0, -1].numpy())
    return answer


@pytest.mark.parametrize("sampling", [{}, {"repetition_penalty": 1.1}, {"temperature": 0.3, "seed": 1}])
def test_answers_are_those_of_the_plain_forward_pass_up_to_the_end_of_the_context(model, sampling):
    decoder, generator = Decoder(model, "fp32_native"), torch.Generator().manual_seed(0)
    for length in range(2, 40, 4):  # One decoder answers all, so a wrong draft must not stay in its cache.
        prompt = torch.randint(10, 10 + SMALL_VOCABULARY, (length,), generator=generator).tolist()
        for _ in range(2):
            request = Request(prompt, min(30, 64 - len(prompt)), -1, Sampling(**sampling), logprobs=True)
            answer, due = Answer(request), without_a_cache(model, request)
            list(decoder.run([answer]))
            assert answer.ids == due.ids
            assert answer.logprobs == pytest.approx(due.logprobs, abs=1e-3)
            prompt = (prompt + answer.ids)[:60]


class Copying(Answer):
    """Says its prompt again, whatever the logits are."""

    def add(self, logits):
        self.ids.append(self.request.prompt[len(self.ids)])


@pytest.mark.parametrize(("profile", "passes"), [("fp32_native", 8), ("fp32_math", 24), ("bf16_native", 24)])
def test_a_copied_passage_takes_a_pass_for_four_tokens_except_in_the_exact_profiles(model, profile, passes):
    prompt = list(range(10, 40))
    answer = Copying(Request(prompt, cap=30, stop_id=prompt[23]))
    assert len(list(Decoder(model, profile).run([answer]))) == passes
    assert answer.ids == prompt[:24]
