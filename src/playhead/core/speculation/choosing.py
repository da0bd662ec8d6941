"""Puts together the speculator that the settings ask for."""

from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.draft_model import ModelDrafter
from playhead.core.speculation.drafter import Drafter
from playhead.core.speculation.mtp import MtpDrafter
from playhead.core.speculation.ngram import NgramDrafter
from playhead.core.speculation.speculator import Speculator
from playhead.runtime.loading import RecordedModel
from playhead.settings import Settings


def make_speculator(
    model: RecordedModel, settings: Settings, scheduler: Scheduler
) -> Speculator | None:
    speculation, plan = settings.speculation, model.plan
    if not speculation:
        return None
    drafter: Drafter
    if model.draft_runner and plan.draft:
        share = not settings.disable_radix_cache
        drafter = ModelDrafter(model.draft_runner, plan.draft, scheduler, share)
    elif plan.layout.drafting:
        drafter = MtpDrafter(model.runner, scheduler)
    else:
        drafter = NgramDrafter(*speculation.matches)
    return Speculator(drafter, scheduler, plan.layout.capacity.tokens, speculation.drafts)
