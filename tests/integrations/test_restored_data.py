"""A trainer keeps the position itself, so data that comes with one is refused."""

import pytest
from support.data import dataset, processor, records

import vlmpack
from vlmpack.integrations.hf_trainer.loaders import check_unrestored


@pytest.mark.parametrize(
    "make",
    [
        lambda: vlmpack.Loader(dataset(12), 512),
        lambda: vlmpack.stream(records(12), processor(), 512),
    ],
    ids=["loader", "stream"],
)
def test_a_position_at_the_start_of_a_later_epoch_is_refused_too(make):
    first, second = make(), make()
    first.set_epoch(2)
    check_unrestored(second)
    second.load_state_dict(first.state_dict())
    with pytest.raises(vlmpack.SettingsError, match="position of its own"):
        check_unrestored(second)
