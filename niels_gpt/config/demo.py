"""The demo learns its own dialogues by heart. What makes it do so must not pass on to a user's chats."""

from niels_gpt.config.files import Values, flattened, overridden, read_config
from niels_gpt.config.settings import Settings

DEMO = "quickstart"
BY_HEART = ("sft.steps", "sft.max_repeats", "sft.replay", "export.checkpoint")


def learns_the_primer(values: Values) -> bool:
    sources = values["sft"]["sources"].items()
    return all((source["kind"] or name) == "primer" for name, source in sources if source["weight"] != 0)


def suited_to_the_chats(values: Values, config: Values, given: set[str], started: list[str]) -> Values:
    """`values` with what `config` inherits from the demo if they train on the primer, and without it if not.

    The keys that the user has `given` stay as they are, and so does the training of a stage that has `started`.
    """
    demo, inherited, current = flattened(read_config(DEMO)), flattened(config), flattened(values)
    keys = {key for key in BY_HEART if inherited.get(key) == demo[key]} - given
    keys -= {key for key in keys if key.partition(".")[0] in started}
    if learns_the_primer(values):
        if current["sft.steps"] or current["sft.time"] or "sft.epochs" in given:
            keys.discard("sft.steps")
        return overridden(
            values, {key: demo[key] for key in keys} | ({"sft.epochs": None} if "sft.steps" in keys else {})
        )
    defaults = flattened(Settings().model_dump())
    return overridden(values, {key: defaults[key] for key in keys if current[key] == demo[key]})
