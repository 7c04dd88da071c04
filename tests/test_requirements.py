import tomllib

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version


def pinned(file):
    pins = [line.split("==") for line in (ROOT / file).read_text("utf-8").splitlines() if line[:1].isalnum()]
    return {canonicalize_name(name): Version(version) for name, version in pins}


REQUIRED = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
TESTED = pinned("constraints.txt")
OLDEST = TESTED | pinned(".ci/colab.txt")


@pytest.mark.parametrize("requirement", [Requirement(line) for line in REQUIRED], ids=str)
def test_the_lower_bound_is_the_oldest_version_that_ci_runs(requirement):
    """A higher bound would replace a library that Colab has, and a lower one would promise what nobody runs."""
    name = canonicalize_name(requirement.name)
    assert name in TESTED, "constraints.txt does not pin it"
    assert [Version(bound.version) for bound in requirement.specifier if bound.operator == ">="] == [OLDEST[name]]
    assert OLDEST[name] in requirement.specifier
    assert TESTED[name] in requirement.specifier
