"""Shares a step's tokens fairly between prompts, by weighted fair queueing.

A *flow* is one tenant's work on one adapter at one priority. Tenants have equal shares, which their
flows divide. Within a flow the job with the least left to compute goes first, but the oldest has at
least every other turn, so equal prompts end one by one and none starves.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from playhead.core.scheduler.request import Branch
from playhead.core.scheduler.running import Running
from playhead.core.scheduler.seats import ADAPTER, JOB, MOST_OVERTAKES, PRIORITY, TENANT


@dataclass(eq=False, slots=True)
class _Flow:
    """A flow that has prompts to compute."""

    served: float  # The tokens that it has had, over its weight, on the scale of the clock.
    weight: float = 1.0
    prompts: list[Running] = field(default_factory=list)  # Oldest first.
    owes_oldest: bool = False  # Shorter jobs had most of its last turn.


class PromptQueue:
    """Orders the prompts for each step, and keeps account of what they got."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._flows: dict[Branch, _Flow] = {}
        self._clock = 0.0  # What a flow of weight 1 would have had by an exact division.

    def order(self, prompts: Iterable[Running], left: Mapping[Branch, int]) -> list[Running]:
        """Sorts prompts that come oldest first. `left` has the tokens that each job still needs."""
        before, flows = self._flows, dict[Branch, _Flow]()
        for running in prompts:
            name = running.request.branches[ADAPTER]
            if name not in flows:
                flows[name] = before.get(name) or _Flow(self._clock)
                flows[name].prompts = []
            flows[name].prompts.append(running)
        self._flows = flows
        self._weigh()

        def size(running: Running) -> int:
            return left[running.request.branches[JOB]]

        def due(flow: _Flow) -> float:
            return flow.served + min(self._step_tokens, *map(size, flow.prompts)) / flow.weight

        ordered: list[Running] = []
        for flow in sorted(flows.values(), key=due):
            first = int(flow.owes_oldest)
            ordered += flow.prompts[:first] + sorted(flow.prompts[first:], key=size)
        return ordered

    def charge(self, given: Mapping[Running, int]) -> None:
        """Records the tokens that the prompts of the last `order` have got."""
        total_weight = sum(flow.weight for flow in self._flows.values())
        for flow in self._flows.values():
            if tokens := sum(given.get(running, 0) for running in flow.prompts):
                flow.served += tokens / flow.weight
                flow.owes_oldest = 2 * given.get(flow.prompts[0], 0) < tokens
                self._clock += tokens / total_weight
            flow.prompts = []  # Or an idle engine would keep these requests, with their images.

    def _weigh(self) -> None:
        """Divides each tenant's weight of 1 among its flows, and mostly among its most urgent."""
        urgent: dict[Branch, Branch] = {}
        for flow in self._flows.values():
            branches = flow.prompts[0].request.branches
            tenant, priority = branches[TENANT], branches[PRIORITY]
            urgent[tenant] = min(priority, urgent.get(tenant, priority))
        parts: Counter[Branch] = Counter()
        for flow in self._flows.values():
            branches = flow.prompts[0].request.branches
            flow.weight = MOST_OVERTAKES if branches[PRIORITY] == urgent[branches[TENANT]] else 1
            parts[branches[TENANT]] += int(flow.weight)
        for flow in self._flows.values():
            flow.weight /= parts[flow.prompts[0].request.branches[TENANT]]
