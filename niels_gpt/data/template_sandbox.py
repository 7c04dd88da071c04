"""Renders a stranger's chat template: in Jinja's sandbox, and in a process of its own with little time and memory.

That process runs this file as a script, which is why it imports nothing of the package.
"""

import json
import re
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

MAX_CPU_SECONDS, MAX_WALL_SECONDS = 2, 30
MAX_MEMORY_BYTES = 2**29
MAX_RENDERED_BYTES = 2**16
TODAY = datetime(2024, 7, 26)  # the date that Llama 3's templates fall back on


class TemplateError(Exception):
    """A template that cannot be used. The message completes the words "The template"."""


def render(template: str, contexts: list[dict[str, Any]]) -> list[str]:
    """Render the template with each set of variables. The text is empty where it rejects a system turn."""
    command, request = [sys.executable, "-P", __file__], json.dumps([template, contexts]).encode()
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(command, input=request, capture_output=True, timeout=MAX_WALL_SECONDS)
        if done.returncode == 0:
            return json.loads(done.stdout)
        if errors := done.stderr.decode(errors="replace").splitlines():
            raise TemplateError(f"fails ({errors[-1]:.200})")
    raise TemplateError(f"takes more than {MAX_CPU_SECONDS} s to render")


class RejectedChatError(Exception):
    """The template has called `raise_exception`."""


def _reject(message: str) -> NoReturn:
    raise RejectedChatError(message)


@cache
def compiled_template(template: str) -> Any:
    """Compile as Transformers does, but with a fixed date: a template must give the same prompt every day."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # `{% generation %}` marks the assistant's text and adds nothing to it, like an empty `{% with %}`.
    template = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", template)
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, ensure_ascii=False, **how: json.dumps(
        value, ensure_ascii=ensure_ascii, **how
    )
    return jinja.from_string(template, {"raise_exception": _reject, "strftime_now": TODAY.strftime})


def _render_here(template: str, contexts: list[dict[str, Any]]) -> list[str]:
    def text_of(context: dict[str, Any]) -> str:
        with suppress(*[RejectedChatError] * (context["messages"][0]["role"] == "system")):
            return compiled_template(template).render(context)
        return ""

    texts = list(map(text_of, contexts))
    if any(len(text.encode()) > MAX_RENDERED_BYTES for text in texts):
        sys.exit(f"a short chat becomes more than {MAX_RENDERED_BYTES:,} bytes")
    return texts


if __name__ == "__main__":
    with suppress(ImportError, ValueError):  # Windows has neither limit, and macOS may refuse the second
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    json.dump(_render_here(*json.load(sys.stdin)), sys.stdout)
