"""Puts together the speculator that the settings ask for."""

from playhead.engine.loading import Loaded
from playhead.plan.settings import Settings
from playhead.scheduler.scheduler import Scheduler
from playhead.speculation.draft_model import ModelDrafter
from playhead.speculation.drafter import Drafter
from playhead.speculation.mtp import MtpDrafter
from playhead.speculation.ngram import NgramDrafter
from playhead.speculation.speculator import Speculator


def make_speculator(loaded: Loaded, settings: Settings, scheduler: Scheduler) -> Speculator | None:
    speculation, plan = settings.speculation, loaded.plan
    if not speculation:
        return None
    drafter: Drafter
    if loaded.draft_runner and plan.draft:
        share = not settings.disable_radix_cache
        drafter = ModelDrafter(loaded.draft_runner, plan.draft, scheduler, share)
    elif plan.layout.drafting:
        drafter = MtpDrafter(loaded.runner, scheduler)
    else:
        drafter = NgramDrafter(*speculation.matches)
    return Speculator(drafter, scheduler, plan.layout.capacity.tokens, speculation.drafts)
