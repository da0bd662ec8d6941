import random

import numpy as np

from playhead.adapters.patch import Adapter, Patch
from playhead.adapters.spool import Spool


def test_what_is_stored_reads_back_whatever_else_comes_and_goes_and_space_is_reused():
    rng, spool, live = random.Random(0), Spool(), {}
    for i in range(2000):
        bias = np.arange(rng.randint(1, 500), dtype=np.float32) + i
        live[rng.randrange(10)] = bias, spool.store(Adapter(i, {"m": Patch(bias=bias)}))
        for expected, spooled in live.values():
            assert np.array_equal(spooled.read().patches["m"].bias, expected)
    assert spool.size < 2 * 11 * 2048
