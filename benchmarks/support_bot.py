"""Whether `finetune`'s defaults learn a small FAQ, and then more of it, without forgetting.

    python benchmarks/support_bot.py --work runs/faq

The product, its facts and all the questions are model-written. An answer is right if it holds its fact's key words.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from common import BASE, Bundle, fit, write_lines

from niels_gpt import api

# An answer, its key words, four wordings to train on, and a fifth to ask.
FACTS = [line.split("|") for line in Path(__file__).with_name("support_bot.txt").read_text("utf-8").splitlines()]
FIRST = 20
GENERAL = {
    "What is the capital of France?": "Paris",
    "Which planet is the largest in the solar system?": "Jupiter",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "What language is spoken in Brazil?": "Portuguese",
    "What is the chemical symbol for gold?": "Au",
    "In which country is the city of Rome?": "Italy",
    "How many days are there in a week?": "seven|7",
    "Who painted the Mona Lisa?": "Vinci",
    "Which gas do plants take in from the air?": "carbon dioxide",
    "On which continent is Egypt?": "Africa",
}


def rows(facts: list[list[str]]) -> list[dict[str, str]]:
    return [{"question": asked, "answer": answer} for answer, _, *wordings, _ in facts for asked in wordings]


def report(model: str | Path, **groups: dict[str, str]) -> None:
    asked = [text for group in groups.values() for text in group]
    with TemporaryDirectory() as scratch:
        results = Bundle(api.export(model=model, out=Path(scratch, "bundle"))).answer(asked, 32)
    said = {text: result["output_text_for_scoring"] for text, result in zip(asked, results, strict=True)}
    for name, group in groups.items():
        wrong = {
            text: said[text] for text, keys in group.items() if not any(key in said[text] for key in keys.split("|"))
        }
        print(f"  {name}: {len(group) - len(wrong)} of {len(group)}. Wrong: {wrong}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    work = parser.parse_args().work
    old, new = ({fact[-1]: fact[1] for fact in facts} for facts in (FACTS[:FIRST], FACTS[FIRST:]))
    print("before")
    report(BASE, general=GENERAL)
    seconds, _ = fit(
        work / "run", "--config", "finetune", "--chat", write_lines(work / "faq.jsonl", rows(FACTS[:FIRST]))
    )
    print(f"after {seconds:.0f} s")
    report(work / "run", facts=old, general=GENERAL)
    seconds, _ = fit(work / "run", "--chat", write_lines(work / "more.jsonl", rows(FACTS[FIRST:])))
    print(f"after 20 further rows and {seconds:.0f} s")
    report(work / "run", old=old, new=new, general=GENERAL)


if __name__ == "__main__":
    main()
