"""Folders that ship with the package: inside it in a wheel, beside it in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_ROOT = PACKAGE if (PACKAGE / "bundle_template").is_dir() else PACKAGE.parent

CONFIGS = _ROOT / "configs"
BUNDLE_TEMPLATE = _ROOT / "bundle_template"
RUNTIME = PACKAGE / "runtime"
