"""A user's Python file, such as the one whose function `modify(model)` changes the model."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import UserError, read_bytes

BUNDLED_FILE = "src/own_model.py"  # where a bundle keeps its copy


@dataclass(frozen=True)
class ModelCode:
    """The file as it was when the command began, so that an edit during training reaches no rank and no export."""

    path: Path
    source: bytes

    @classmethod
    def read(cls, path: Path) -> "ModelCode":
        return cls(path, read_bytes(path))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    def run(self) -> ModuleType:
        """Return the file as a module. It runs once in a process."""
        name = f"model_code_{self.sha256[:16]}"
        if getattr(sys.modules.get(name), "_run_from", None) != self.path:
            module = sys.modules[name] = ModuleType(name)  # dataclasses and torch.compile look it up there
            module.__file__ = str(self.path)
            try:
                compiled = compile(self.source, self.path, "exec", dont_inherit=True)
            except (SyntaxError, ValueError) as error:
                raise UserError(f"{self.path} is not valid Python: {error}") from None
            exec(compiled, vars(module))
            vars(module)["_run_from"] = self.path
        return sys.modules[name]

    def modify(self, model: Any) -> None:
        """Let the file's `modify` change `model` in place."""
        module = self.run()
        if not hasattr(module, "modify"):
            raise UserError(f"{self.path} must define a function modify(model).")
        if module.modify(model) not in (None, model):
            raise UserError(f"modify in {self.path} must change the model that it gets, and not return another.")
