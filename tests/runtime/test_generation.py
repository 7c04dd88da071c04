"""Sampling, streams, batches, completion and threads, on a random model in which every part shows in the output."""

import copy
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from gguf_models import own_tokenizer, random_model
from helpers import (
    NATIVE_FORMAT,
    WORDS,
    Answer,
    Decoder,
    Request,
    Sampling,
    chat,
    complete,
    decoded_logits,
    generate,
    generate_batch,
    generate_ids,
    load_tokenizer,
    quantize_model,
)
from tiny_transformers import byte_level, sentencepiece_like
from tokenizers import decoders

from niels_gpt.runtime import decoder, kernels
from niels_gpt.runtime.generation import Stream, stream
from niels_gpt.runtime.precision import use_profile
from niels_gpt.runtime.tokenizer import encode_text

QUESTION = chat("Who are you?")
CHATS = [chat(" ".join(WORDS[number : 3 * number + 1])) for number in (5, 0, 12, 2, 7, 1, 9)]
UNEQUAL = [Request([2, *range(10, 10 + length)], 2 * length, -1) for length in (9, 3, 15)]
HOT = {"temperature": 1.5, "top_p": 0.95, "repetition_penalty": 1.2, "seed": 3}


@pytest.fixture(scope="module")
def tokenizer():
    return own_tokenizer("unigram").runtime


@pytest.fixture(params=[{}])
def model(request):
    return random_model(own_tokenizer("unigram"), **request.param).model


def flags():
    cuda, modes = torch.backends.cuda, (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    return *modes, torch.is_autocast_enabled("cpu"), cuda.flash_sdp_enabled(), torch.backends.cudnn.allow_tf32


def their_scores(logits, seen, settings):
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    chain = transformers.LogitsProcessorList(kind(settings[key]) for key, kind in processors.items() if key in settings)
    return chain(torch.tensor([seen]), torch.tensor(logits[None]).double())[0]


def test_the_filters_leave_the_distribution_that_transformers_leaves():
    choices = {
        "temperature": [0.05, 0.7, 3.0],
        "top_k": [1, 7, 1000],
        "top_p": [1e-9, 0.5, 0.9, 1.0],
        "min_p": [0.0, 0.1, 1.0],
        "repetition_penalty": [0.8, 1.5],
    }
    rng = random.Random(0)
    for trial in range(300):
        settings = {key: rng.choice(choices[key]) for key in rng.sample(list(choices), rng.randint(1, 5))}
        logits = np.random.default_rng(trial).normal(size=200).astype(np.float32) * 3
        seen = rng.choices(range(200), k=60)
        ours = torch.tensor(Sampling(**settings).scores(logits, seen))
        theirs = their_scores(logits, seen, settings)
        assert torch.equal(ours.isinf(), theirs.isinf()), settings
        torch.testing.assert_close(ours.softmax(0), theirs.softmax(0))


def test_tokens_are_drawn_as_often_as_they_are_likely():
    settings, logits = {"temperature": 0.8, "top_k": 5}, np.float32([2, 0, 1, -1, 0.5, -3, 1.5])
    sampling, generator = Sampling(**settings), np.random.default_rng(0)
    shares = np.bincount([sampling.choose(logits, [], generator) for _ in range(10_000)], minlength=7) / 10_000
    assert shares == pytest.approx(their_scores(logits, [0], settings).softmax(0).numpy(), abs=0.015)
    assert shares[[3, 5]].tolist() == [0, 0]


def test_a_seed_gives_its_answer_again_and_no_global_generator_moves(model, tokenizer):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first, second = (generate(model, tokenizer, QUESTION, 20, top_k=50) for _ in range(2))
    assert first["generated_token_ids"] != second["generated_token_ids"]
    assert generate(model, tokenizer, QUESTION, 20, **first["sampling"]) == first
    assert states() == before


@pytest.mark.parametrize(
    "settings", [{"seed": 1}, {"temperature": 0, "top_p": 0.9}, {"top_k": 1}, {"temperature": 1e-320}]
)
def test_these_settings_are_greedy(model, tokenizer, settings):
    greedy, found = (generate(model, tokenizer, QUESTION, 12, **chosen) for chosen in ({}, settings))
    assert found["generated_token_ids"] == greedy["generated_token_ids"]


def test_numpys_numbers_are_settings_too(model, tokenizer):
    found = generate(model, tokenizer, QUESTION, 5, temperature=np.float32(0.5), seed=np.int64(3))
    assert json.loads(json.dumps(found)) == generate(model, tokenizer, QUESTION, 5, temperature=0.5, seed=3)


def test_a_model_that_was_cast_to_bf16_is_told_its_profile(model, tokenizer):
    with pytest.raises(ValueError, match="Use bf16_native"):
        generate(model.bfloat16(), tokenizer, QUESTION, 3)
    assert generate(model, tokenizer, QUESTION, 3, "bf16_native")["generated_token_ids"]


def test_bad_settings_are_rejected_by_name_and_before_the_first_chunk(model, tokenizer):
    for name, values in {
        "temperature": [-1, float("nan"), float("inf"), 10**400, "1"],
        "top_k": [0, 1.5, True, np.True_],
        "top_p": [0, 1.1],
        "min_p": [-0.1, 2],
        "repetition_penalty": [0],
        "seed": [-1, 0.5],
    }.items():
        for value in values:
            with pytest.raises(ValueError, match=f"^{name} must be"):
                stream(model, tokenizer, QUESTION, **{name: value})


@pytest.mark.parametrize("settings", [{}, HOT], ids=["greedy", "sampled"])
@pytest.mark.parametrize("model", [{}, {"qk_norm": True, "n_kv_heads": 4}], indirect=True, ids=str)
def test_each_chat_of_a_batch_gets_the_answer_that_it_gets_alone(model, tokenizer, device, settings):
    arguments = {"cap": 16, "profile": "fp32_native", **settings}
    alone = [generate(model.to(device), tokenizer, messages, **arguments) for messages in CHATS]
    assert generate_batch(model, tokenizer, CHATS, **arguments) == alone
    assert generate_batch(model, tokenizer, []) == []
    with pytest.raises(ValueError, match="chat 1: Messages must be"):
        generate_batch(model, tokenizer, [QUESTION, []])


def test_repeats_of_a_chat_get_different_samples_that_their_seeds_give_again(model, tokenizer):
    first, second = (generate_batch(model, tokenizer, [QUESTION] * 4, 12, **HOT | {"seed": seed}) for seed in (0, 1))
    assert len({tuple(result["generated_token_ids"]) for result in first + second}) == 8
    assert generate_batch(model, tokenizer, [QUESTION] * 4, 12, **HOT | {"seed": 0}) == first
    assert [generate(model, tokenizer, QUESTION, 12, **result["sampling"]) for result in first] == first


def test_logprobs_are_the_models_own_whatever_the_sampling(model, tokenizer):
    result = generate(model, tokenizer, QUESTION, 12, logprobs=True, **HOT)
    prompt, ids = result["prompt_token_ids"], result["generated_token_ids"]
    expected = model(torch.tensor([prompt + ids]))[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
    assert result["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_confidences_of_all_choices_add_up_to_one(model, tokenizer):
    options = {"choices": ["a b c", "a d", "e"], "temperature": 99, "seed": 0, "confidence": True, "logprobs": True}
    results = generate_batch(model, tokenizer, [QUESTION] * 30, **options)
    assert sum({one["output_text_for_scoring"]: one["confidence"] for one in results}.values()) == pytest.approx(1)
    assert all(len(one["logprobs"]) == len(one["generated_token_ids"]) for one in results)


def test_an_answer_ends_before_the_first_stop_text_and_a_stream_never_shows_it(model, tokenizer):
    whole = generate(model, tokenizer, QUESTION, 20, **HOT)["output_text_for_scoring"]
    for start in range(0, 30, 3):
        if "\ufffd" in (stop := whole[start : start + 7]):
            continue
        streamed = stream(model, tokenizer, QUESTION, 20, stop=["never said", stop], **HOT)
        assert "".join(streamed) == whole.partition(stop)[0] == streamed.result["output_text_for_scoring"]
        assert streamed.result == generate(model, tokenizer, QUESTION, 20, stop=stop, **HOT)
        assert streamed.result["stop_reason"] == "stop"
    assert "".join(stream(model, tokenizer, QUESTION, 20, stop="never said", **HOT)) == whole


@pytest.mark.parametrize("onednn", [kernels.ONEDNN_LINEAR, None], ids=["with", "without"])
@pytest.mark.parametrize("model", [{"n_kv_heads": 1, "head_dim": 6, "d_ff": 37}], indirect=True, ids=["odd"])
def test_a_large_batch_gets_the_same_answers_with_onednn_or_without(model, monkeypatch, onednn):
    monkeypatch.setattr(kernels, "ONEDNN_LINEAR", onednn)
    requests = [Request([2, *range(10, 10 + length)], length, -1) for length in range(2, 13)]
    assert generate_ids(model, requests, None) == [generate_ids(model, [one], None)[0] for one in requests]


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
SHAPES = [
    {},
    {"qk_norm": True, "n_kv_heads": 4, "tie_embeddings": True, "norm_eps": 0.5},
    {"qk_norm": True, "n_kv_heads": 1, "head_dim": 6, "d_ff": 37, "dropout": 0.5},
    {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 500.0},
]


@pytest.mark.parametrize("model", SHAPES, indirect=True, ids=range(len(SHAPES)))
@pytest.mark.parametrize("onednn", [False, True])
def test_the_swapped_layers_give_the_models_own_logits(model, monkeypatch, onednn):
    monkeypatch.setattr(kernels, "ONEDNN_IS_FASTER", onednn)
    monkeypatch.setattr(kernels, "ONEDNN_SMALL_PIECES", range(8, 17, 8))
    monkeypatch.setattr(kernels, "ONEDNN_LARGE_PIECE", 48)
    ids = list(range(7, 1000, 13))
    expected = model(torch.tensor([ids]))[0]
    with torch.inference_mode():
        as_a_prompt = kernels.for_decoding(model, "fp32_native")(torch.tensor([ids]))[0]
    torch.testing.assert_close(as_a_prompt, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(decoded_logits(model.train(), ids), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("profile", ["bf16_native", "fp32_math", "fp32_native"])
@pytest.mark.parametrize("model", SHAPES[1:2], indirect=True, ids=["tied"])
def test_decoding_leaves_the_model_as_it_was(model, profile, quantize):
    def structure():
        return [(name, module, module.training, set(vars(module))) for name, module in model.named_modules()]

    quantize_model(model, quantize).train()
    before, weights = structure(), copy.deepcopy(model.state_dict())
    generate_ids(model, UNEQUAL, profile)
    assert structure() == before
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("model", SHAPES[2:3], indirect=True, ids=["odd"])
def test_matrices_cut_into_a_band_for_each_thread_give_the_same_logits(model, monkeypatch):
    ids, expected = list(range(7, 200, 13)), [generate_ids(model, [request], None)[0] for request in UNEQUAL]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    torch.testing.assert_close(decoded_logits(model, ids), model(torch.tensor([ids]))[0], atol=1e-4, rtol=0)
    assert generate_ids(model, UNEQUAL, None) == expected


@pytest.mark.parametrize("change", ["hook", "forward", "bias", "layer"])
def test_what_is_added_to_a_model_takes_part_in_every_step(model, change):
    ids, mlp = list(range(7, 200, 13)), model.blocks[1].mlp
    if change == "hook":
        mlp.w2.register_forward_hook(lambda layer, inputs, output: -output)
    elif change == "forward":
        mlp.forward = torch.tanh
    elif change == "bias":
        mlp.w2.bias = torch.nn.Parameter(torch.ones(mlp.w2.out_features))
    else:
        mlp.w2 = torch.nn.Sequential(mlp.w2, torch.nn.Tanh())
    torch.testing.assert_close(decoded_logits(model, ids), model(torch.tensor([ids]))[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("static_shapes", [False, True])
def test_long_answers_get_a_longer_cache_with_fewer_rows(model, monkeypatch, static_shapes):
    requests = [Request([2, *range(10, 10 + length)], cap, -1) for length, cap in enumerate((40, 3, 25, 12, 30))]
    expected, runner = generate_ids(model, requests, None), Decoder(model, None)
    monkeypatch.setattr(decoder, "DEFAULT_CAP", 4)
    monkeypatch.setattr(decoder, "MAX_CACHE_BYTES", 40 * 8 * model.config.n_layers * model.config.qkv_sizes[1])
    answers, runner.static_shapes = [Answer(request) for request in requests], static_shapes
    shapes = {(len(runner.cached_ids), runner.cache.capacity) for _ in runner.run(answers)}
    assert [answer.ids for answer in answers] == expected
    assert shapes == {(4, 9), (2, 18), (1, 36), (1, 72)}


@pytest.mark.parametrize("static_shapes", [False, True])
def test_rows_that_finish_early_make_way_for_those_that_wait(model, monkeypatch, static_shapes):
    """Against the model without a cache. Static shapes are what GPUs use."""
    monkeypatch.setattr(decoder, "MAX_BATCH_SIZE", 3)
    rng = random.Random(0)
    requests = [
        Request([2, 5, *rng.choices(range(900), k=rng.randint(0, 20))], cap, -1) for cap in (9, 1, 4, 12, 2, 7, 3)
    ]
    answers, runner, shapes = [Answer(request) for request in requests], Decoder(model, None), set()
    runner.static_shapes, step = static_shapes, decoder.ragged_step
    monkeypatch.setattr(decoder, "ragged_step", lambda *args: shapes.add(args[1].entries.shape) or step(*args))
    list(runner.run(answers))
    assert (len(shapes) == 1) == static_shapes
    for request, answer in zip(requests, answers, strict=True):
        logits = model(torch.tensor([request.prompt + answer.ids]))[0]
        assert answer.ids == logits[len(request.prompt) - 1 : -1].argmax(-1).tolist()
        assert len(answer.ids) == request.cap


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Decoding without a CUDA graph")
@pytest.mark.parametrize("profile", ["bf16_native", "fp32_math", "fp32_native"])
def test_a_cuda_graph_is_captured_and_changes_no_token(model, monkeypatch, profile):
    if not torch.cuda.is_available():
        pytest.skip("needs a cuda device")
    replayed = generate_ids(model.cuda(), UNEQUAL, profile)
    monkeypatch.setattr(decoder, "cuda_graph", lambda step, device: step)
    assert replayed == generate_ids(model, UNEQUAL, profile)


def test_a_failed_capture_falls_back_and_says_so(monkeypatch):
    def refuse(device):
        raise RuntimeError("no capture today")

    monkeypatch.setattr(torch.cuda, "device", refuse)
    with pytest.warns(UserWarning, match="without a CUDA graph.*no capture today"):
        assert decoder.cuda_graph(print, torch.device("cuda")) is print


def test_a_default_system_turn_opens_each_chat_that_has_none(model, tokenizer):
    briefed = load_tokenizer(tokenizer.to_str(), replace(NATIVE_FORMAT, default_system="Be brief."), "test")
    default, own = ([{"role": "system", "content": text}, *QUESTION] for text in ("Be brief.", "Rhyme."))
    expected = [generate(model, tokenizer, messages, 5) for messages in (default, own)]
    assert [generate(model, briefed, messages, 5) for messages in (QUESTION, own)] == expected
    assert generate_batch(model, briefed, [QUESTION, own], 5) == expected
    assert "".join(stream(model, briefed, QUESTION, 5)) == expected[0]["output_text_for_scoring"]
    assert complete(model, briefed, "Once", 5) == complete(model, tokenizer, "Once", 5)
    with pytest.raises(ValueError, match="Use the one that load_bundle returned"):
        generate(model, copy.deepcopy(briefed), QUESTION, 5)  # the copy would answer without the turn


def test_a_completion_continues_a_document(model, tokenizer):
    result = complete(model, tokenizer, "Once upon [EOS]", 10)
    prompt, answer = result["prompt_token_ids"], result["generated_token_ids"]
    assert prompt == [2, *encode_text(tokenizer, "Once upon [EOS]")]
    assert answer == model(torch.tensor([prompt + answer]))[0, len(prompt) - 1 : -1].argmax(-1).tolist()
    assert "".join(stream(model, tokenizer, "Once upon [EOS]", 10)) == result["output_text_for_scoring"]
    assert complete(model, tokenizer, "", 1)["prompt_token_ids"] == [2]
    for text, message in ((QUESTION, "must be a string"), ("\ud800", "surrogate"), ("long " * 600, "Context overflow")):
        with pytest.raises(ValueError, match=message):
            complete(model, tokenizer, text)


class Reciter:
    """A decoder whose model says `ids`."""

    profile = "fp32_native"

    def __init__(self, ids):
        self.ids = ids

    def stream(self, answer):
        yield from map(answer.ids.append, self.ids)


def space_stripping():
    """As Llama 2's, which drops the space that opens a text."""
    found = sentencepiece_like()
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)
    found.decoder = decoders.Sequence(list(steps))
    return load_tokenizer(found.to_str(), NATIVE_FORMAT, "test")


@pytest.mark.parametrize("kind", ["ours", "byte-level", "space-stripping"])
def test_streamed_chunks_join_to_the_text_even_when_its_bytes_are_broken(tokenizer, kind):
    if kind != "ours":
        tokenizer = load_tokenizer(byte_level().to_str(), NATIVE_FORMAT, "") if "byte" in kind else space_stripping()
    text = "A naïve 🦩 is\n what 鬱蒼 and a token"
    whole, rng = encode_text(tokenizer, text), random.Random(0)
    pieces = list(Stream(Reciter(whole), tokenizer, Request([2], len(whole), -1)))
    assert "".join(pieces) == text
    assert len(pieces) > 5
    for _ in range(200):
        ids = [token for token in whole if rng.random() < 0.8][: rng.randint(1, len(whole))]
        found = Stream(Reciter(ids), tokenizer, Request([2], len(ids), -1))
        assert "".join(found) == tokenizer.decode(ids, False) == found.result["output_text_for_scoring"]


def test_a_continuation_keeps_its_first_space():
    tokenizer = space_stripping()
    prompt, ids = [1, *encode_text(tokenizer, "what is")], encode_text(tokenizer, "a token")
    assert "".join(Stream(Reciter(ids), tokenizer, Request(prompt, len(ids), -1, continues_text=True))) == " a token"


@pytest.mark.parametrize("profile", ["bf16_native", "fp32_math"])
def test_a_paused_stream_holds_nothing_and_any_thread_can_finish_it(model, tokenizer, profile):
    before, expected = flags(), generate(model, tokenizer, QUESTION, 20, profile, **HOT)
    paused = stream(model, tokenizer, QUESTION, 20, profile, **HOT)
    first = next(paused)
    assert (flags(), paused.result) == (before, None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(generate, model, tokenizer, CHATS[0], 5, "fp32_native").result(timeout=600)
        assert first + pool.submit("".join, paused).result() == expected["output_text_for_scoring"]
    assert paused.result == expected


def test_two_threads_are_inside_one_model_at_the_same_time(model, tokenizer):
    alone, before = [generate(model, tokenizer, messages, 12, "fp32_math") for messages in CHATS[:2]], flags()
    meeting = threading.Barrier(2, timeout=600)

    @model.blocks[1].register_forward_pre_hook
    def meet(block, inputs):
        meeting.wait()

    with ThreadPoolExecutor(2) as pool:
        assert (
            list(pool.map(lambda messages: generate(model, tokenizer, messages, 12, "fp32_math"), CHATS[:2])) == alone
        )
    assert flags() == before


def test_generating_inside_another_profile_puts_that_one_back(model, tokenizer):
    with use_profile("fp32_math", model.device):
        inside = flags()
        generate(model, tokenizer, QUESTION, 2, "bf16_native")
        assert flags() == inside
    assert flags() != inside


def test_a_repetition_penalty_spares_the_stop_token_of_the_prompt():
    for stop_id, due in ((0, 0), (2, 1)):
        answer = Answer(Request([0], 4, stop_id, Sampling(repetition_penalty=1.1)))
        answer.add(np.array([-100, -101, -102], np.float32))  # GPT-2's logits are this low
        assert answer.ids == [due]
