"""Puts together the speculator that the settings ask for."""

from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.block import BlockDrafter
from playhead.core.speculation.draft_model import ModelDrafter
from playhead.core.speculation.drafter import Drafter
from playhead.core.speculation.mtp import MtpDrafter
from playhead.core.speculation.ngram import NgramDrafter
from playhead.core.speculation.policy import Policy
from playhead.core.speculation.speculator import Speculator
from playhead.runtime.loading import RecordedModel
from playhead.settings import Settings


def make_speculator(
    model: RecordedModel, settings: Settings, scheduler: Scheduler
) -> Speculator | None:
    speculation, plan = settings.speculation, model.plan
    if not speculation:
        return None
    block, tokens = plan.layout.block, plan.layout.capacity.tokens
    drafter: Drafter
    if model.draft_runner and plan.draft:
        share = not settings.disable_radix_cache
        drafter = ModelDrafter(model.draft_runner, plan.draft, scheduler, share)
    elif block:
        drafter = BlockDrafter(model.runner, scheduler, block, tokens)
    elif plan.layout.drafting:
        drafter = MtpDrafter(model.runner, scheduler)
    else:
        drafter = NgramDrafter(*speculation.matches)
    most = block.size - 1 if block else speculation.drafts
    # A drafter in the model's own pages would wait in a pipeline behind the steps in flight.
    beside_steps = settings.pp_size > 1 and not plan.layout.drafting
    return Speculator(drafter, scheduler, Policy(tokens, by_block=bool(block)), most, beside_steps)
