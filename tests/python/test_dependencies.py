"""A release of something that Ferrule depends on must not break an install."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def declared():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    lists = [settings["build-system"]["requires"], project["dependencies"]]
    lists += [*project["optional-dependencies"].values(), *settings["dependency-groups"].values()]
    requirements = [Requirement(each) for listed in lists for each in listed if isinstance(each, str)]
    # One extra may include another.
    return [each for each in requirements if each.name != project["name"]]


def test_every_dependency_has_a_range_with_both_ends():
    for requirement in declared():
        assert {bound.operator for bound in requirement.specifier} >= {">=", "<"}, requirement


def test_the_lock_file_pins_each_within_its_range():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    assert not any(pin.url for pin in pins)
    for requirement in declared():
        name = canonicalize_name(requirement.name)
        versions = [bound.version for pin in pins if pin.name == name for bound in pin.specifier]
        assert versions, f"{name} is not pinned. Run `make lock`"
        assert all(version in requirement.specifier for version in versions), f"{name} is stale. Run `make lock`"
