"""A JSON file of results, to which each is added as soon as it is known."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Results:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.values = json.loads(path.read_text()) if path.exists() else {}

    def section(self, name: str) -> dict[str, Any]:
        return self.values.setdefault(name, {})

    def once(self, section: str, key: str, measure: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Return the stored result, or else store and return `measure(*arguments, **options)`."""
        if key not in self.section(section):
            print(f"{section}: {key}", flush=True)
            self.put(section, key, measure(*arguments, **options))
        return self.section(section)[key]

    def put(self, section: str, key: str, value: Any) -> None:
        self.section(section)[key] = value
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(self.values, indent=2))
        partial.replace(self.path)
