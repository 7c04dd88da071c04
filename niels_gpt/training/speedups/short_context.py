"""Training mostly on short sequences. A small model has little use for distant tokens, which cost time."""

from niels_gpt.data.examples import Example

FULL_LENGTH_EVERY = 4  # steps. Without them a model cannot use its far positions, and validation misleads


def shortened(examples: list[Example], length: int | None, step: int) -> list[Example]:
    """The step's sequences cut into pieces of `length` tokens, unless it is one of the steps at full length."""
    if not length or (step + 1) % FULL_LENGTH_EVERY == 0:
        return examples
    return [Example(ids[at : at + length + 1]) for ids, _ in examples for at in range(0, len(ids) - 1, length)]
