"""Drafts for speculative decoding, by prompt lookup: an answer often goes on as an earlier passage did."""

DRAFT_TOKENS = 3  # with the token before them they make four rows, which a CPU multiplies nearly as fast as one
FIRST_HIT_RATES = {3: 0.6, 2: 0.4, 1: 0.25}  # by the length of the match, longest first
LEAST_HIT_RATE = 0.3  # below this, a draft costs more time than it is likely to save
SMOOTHING = 0.15  # the weight of the newest hit or miss


class PromptLookup:
    """Drafts the tokens that followed the last time that the newest ones occurred.

    Each match is compared with the token that really came, even if it was not drafted. So an answer that copies much
    soon has even its short matches drafted, and one that copies nothing has none.
    """

    def __init__(self, prompt: list[int]) -> None:
        self.ids: list[int] = []
        self.ends: dict[tuple[int, ...], int] = {}  # where the latest occurrence of each n-gram ends
        self.hit_rates = FIRST_HIT_RATES.copy()
        for token in prompt:
            self._append(token)

    def draft(self, ids: list[int]) -> list[int]:
        """Return the tokens that are likely to follow `ids`, which are the prompt and the answer so far."""
        for token in ids[len(self.ids) :]:
            length, end = self._longest_match()
            if length:
                self.hit_rates[length] += SMOOTHING * ((self.ids[end] == token) - self.hit_rates[length])
            self._append(token)
        length, end = self._longest_match()
        return self.ids[end : end + DRAFT_TOKENS] if length and self.hit_rates[length] >= LEAST_HIT_RATE else []

    def _append(self, token: int) -> None:
        for length in self.hit_rates:
            self.ends[tuple(self.ids[-length:])] = len(self.ids)
        self.ids.append(token)

    def _longest_match(self) -> tuple[int, int]:
        """Return how many of the newest ids have occurred before, and where they ended. It is (0, 0) if none."""
        for length in self.hit_rates:
            if end := self.ends.get(tuple(self.ids[-length:])):
                return length, end
        return 0, 0
