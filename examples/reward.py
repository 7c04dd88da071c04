"""Teach a model to confirm orders briefly, with no confirmation to show it: python examples/reward.py [STEPS] [MODEL]

The command line takes the same functions, as --reward examples/reward.py:names_the_order.
"""

import json
import sys
from pathlib import Path
from typing import Any

MOST_WORDS = 12


def names_the_order(completions: list[str], fields: list[str], **_: Any) -> list[float]:
    """Half a point each for the customer and the item. `fields` is a column of the table."""
    orders = [json.loads(cell) for cell in fields]
    return [
        sum(order[key].lower() in text.lower() for key in ("name", "item")) / 2
        for text, order in zip(completions, orders, strict=True)
    ]


def is_short(completions: list[str], **_: Any) -> list[float]:
    """It falls off gradually, so that a group of answers that are all too long still has a better one."""
    return [min(1, MOST_WORDS / max(len(text.split()), 1)) for text in completions]


if __name__ == "__main__":
    from niels_gpt import api

    summary = api.fit(
        "finetune",
        stage="grpo",
        run_dir="runs/confirm",
        prompts=Path(__file__).with_name("orders.csv"),
        prompt_column="message",
        system="Confirm the order.",
        reward=[names_the_order, is_short],
        steps=int(sys.argv[1]) if len(sys.argv) > 1 else 40,
        init=sys.argv[2] if len(sys.argv) > 2 else None,
        overrides={"grpo.max_new_tokens": 40},
    )["grpo"]
    print(f"The held-out reward went from {summary['initial_val_reward']:.2f} to {summary['val_reward']:.2f}")
