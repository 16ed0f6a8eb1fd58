import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import pytest
from support import tiny

from vlmpack.models import Family, family_for


class Kit(NamedTuple):
    processor: Any
    model: Any
    family: Family

    @property
    def hears(self) -> bool:
        return "'audio'" in self.family.encoder.template.source

    def __repr__(self) -> str:
        return f"Kit({self.family.name})"


@pytest.fixture(scope="session")
def kits() -> Callable[[str], Kit]:
    """Each family's tiny processor and model, built once. Copy what you would change."""

    @cache
    def kit(name: str) -> Kit:
        processor, model = tiny.build(name)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "no family covers PixtralProcessor")
            family = family_for(processor)
        family.check_model(model.config)
        return Kit(processor, model, family)

    return kit


@pytest.fixture(params=tiny.FAMILIES)
def kit(request: pytest.FixtureRequest, kits: Callable[[str], Kit]) -> Kit:
    return kits(request.param)


@pytest.fixture(params=tiny.AUDIO_FAMILIES)
def audio_kit(request: pytest.FixtureRequest, kits: Callable[[str], Kit]) -> Kit:
    return kits(request.param)


@pytest.fixture(params=tiny.VISION_FAMILIES)
def vision_kit(request: pytest.FixtureRequest, kits: Callable[[str], Kit]) -> Kit:
    return kits(request.param)
