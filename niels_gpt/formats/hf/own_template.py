"""Keeping a model's own chat template, where it words tools in a way that a ChatFormat cannot."""

import re
from typing import Any

from niels_gpt.formats.hf.template_sandbox import TODAY
from niels_gpt.formats.string_templates import jinja_string
from niels_gpt.runtime.chat_format import ChatFormat, OwnTemplate

_CLOCK = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
# llama-server sets these variables by itself. Under other names, they stay as they were in training.
_RENAMED = {"date_string": "fixed_date", "enable_thinking": "fixed_thinking"}


def own_template(template: str, variables: dict[str, Any], chat: ChatFormat, end_ids: list[int]) -> OwnTemplate | None:
    """None unless `template` takes tools and `chat`, which was read from it with `variables`, does not.

    The variables and the date are written into it, so that plain chats get the prompts of `chat` wherever it runs.
    """
    if chat.tools or not re.search(r"\btools\b", template):
        return None
    jinja = _CLOCK.sub(lambda call: jinja_string(TODAY.strftime(call[2])), template)
    jinja = jinja.replace("strftime_now is defined", "true")
    for name, value in variables.items():
        literal = jinja_string(value) if isinstance(value, str) else str(value).lower()
        assignment = f"{{% set {name} = {literal} %}}\n"
        if name.isidentifier() and name in jinja and assignment not in jinja:
            jinja = assignment + jinja
    for name, other in _RENAMED.items():
        jinja = re.sub(rf"\b{name}\b", other, jinja)
    return OwnTemplate(jinja=jinja, default_system=chat.default_system, end_ids=sorted({chat.stop_id, *end_ids}))
