"""A user's changes to the model: a Python file with a function `modify(model)`."""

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

    def modify(self, model: Any) -> None:
        """Run the file, and let its `modify` change `model` in place."""
        name = f"model_code_{self.sha256[:16]}"
        if not hasattr(sys.modules.get(name), "modify"):
            module = sys.modules[name] = ModuleType(name)  # dataclasses and torch.compile look it up there
            module.__file__ = str(self.path)
            try:
                compiled = compile(self.source, self.path, "exec", dont_inherit=True)
            except (SyntaxError, ValueError) as error:
                raise UserError(f"{self.path} is not valid Python: {error}") from None
            exec(compiled, vars(module))
            if not hasattr(module, "modify"):
                raise UserError(f"{self.path} must define a function modify(model).")
        if sys.modules[name].modify(model) not in (None, model):
            raise UserError(f"modify in {self.path} must change the model that it gets, and not return another.")
