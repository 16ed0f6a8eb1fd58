"""Read a source under the reading that its records settle, with no processor."""

import pytest

from vlmpack.errors import BadRecordError
from vlmpack.notices import merged
from vlmpack.questions import UnclearSourceError, settle
from vlmpack.sources import ReadOptions, open_source


def settled(source, **given):
    """Each record's sample or fault. Reading a record again must give the same sample."""
    options = ReadOptions(**given)

    def read(reading):
        found = []
        for shard in open_source(source, options.following(reading)):
            for locator, sample in shard.scan():
                assert isinstance(sample, BadRecordError) or shard.read_again(locator) == sample
                found.append(sample)
        return found, merged(n for s in found for n in (*s.notices, *getattr(s, "clues", ())))

    samples, questions = settle(read, options.given())
    if questions:
        raise UnclearSourceError("The source", questions)
    return samples


def asked(source, **given):
    with pytest.raises(UnclearSourceError) as caught:
        settled(source, **given)
    return caught.value


def answered(source, **given):
    """The samples after one round of questions, each given its first answer."""
    return settled(source, **given | asked(source, **given).options)


def texts(samples, turn=-1):
    return [s.cause if isinstance(s, BadRecordError) else s.turns[turn].text for s in samples]
