import pytest

from playhead.core.admission import AdmissionQueue
from playhead.errors import OverloadedError
from playhead.settings import Settings


def fill(queue, tenant):
    """Starts a tenant's requests until one is refused, and returns how many were not."""
    for started in range(1000):
        try:
            with queue.reserve(1, tenant):
                queue.enter(1, tenant, lambda: None)
        except OverloadedError:
            return started
    pytest.fail("the queue has no limit")


def test_tenants_that_take_all_they_can_leave_room_and_come_to_equal_shares():
    queue = AdmissionQueue(Settings(max_queued_requests=56), seats=8)
    held = {tenant: fill(queue, tenant) for tenant in "abc"}
    assert held == {"a": 64, "b": 32, "c": 16}
    for _ in range(64):
        for tenant in held:
            queue.leave(tenant)
            held[tenant] += fill(queue, tenant) - 1
    assert all(31 <= places <= 33 for places in held.values())
    assert fill(queue, "d") == 16
