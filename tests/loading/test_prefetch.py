from threading import Event

import pytest

from vlmpack.loading.prefetch import prefetch
from vlmpack.loading.stats import Meter


def test_a_failed_job_reaches_the_caller_before_the_producer_is_stopped():
    stop = Event()
    with prefetch(
        lambda job: 6 // job, [2, 0, 3], Meter(), workers=2, depth=2, stop=stop
    ) as results:
        assert next(results) == 3
        with pytest.raises(ZeroDivisionError):
            next(results)
        assert not stop.is_set()
    assert stop.is_set()
