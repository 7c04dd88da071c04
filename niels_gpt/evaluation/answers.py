"""How a model's own answers behave: whether they stop, say nothing or go round in circles."""

from statistics import fmean

from niels_gpt.checkpoint import SavedModel
from niels_gpt.console import progress
from niels_gpt.data.examples import Example, even_picks
from niels_gpt.evaluation.held_out import HeldOut
from niels_gpt.runtime.generation import MAX_CAP, greedy_ids, repeated_4gram_fraction

DEFAULT_ANSWERS = 50
REPETITIVE = 1 / 3  # an answer repeats itself if more than this share of its 4-grams came before


def answer_figures(saved: SavedModel, data: HeldOut, limit: int | None) -> dict[str, float]:
    """Greedy answers to the first turns of an even sample of the chats, within a bundle's default cap."""
    chats = (chat for source in data.sources.values() for chat in source.for_scoring(None))
    prompts = list(dict.fromkeys(map(_first_prompt, chats)))
    picks = even_picks(len(prompts), limit or DEFAULT_ANSWERS)
    context, stop_id = saved.model.config.max_seq_len, saved.tokenizer.chat_format.stop_id
    answers, stopped = [], 0
    with progress("answering") as update:
        for number, pick in enumerate(picks):
            update(number / len(picks), f"{number:,} of {len(picks):,}")
            cap = min(MAX_CAP, context // 2, context - len(prompts[pick]))
            generated = greedy_ids(saved.model, list(prompts[pick]), cap, stop_id, "fp32_native")
            stopped += generated[-1] == stop_id
            answers.append([token for token in generated if token != stop_id])
    return {
        "answers": len(answers),
        "stopped": stopped / len(answers),
        "empty": fmean(not saved.tokenizer.decode(answer).strip() for answer in answers),
        "repetitive": fmean(repeated_4gram_fraction(answer) > REPETITIVE for answer in answers),
    }


def _first_prompt(chat: Example) -> tuple[int, ...]:
    assert chat.supervised is not None
    return tuple(chat.ids[: chat.supervised.argmax()].tolist())
