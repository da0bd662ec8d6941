"""Drafting that does not depend on the clock."""

from playhead.core.speculation.policy import Policy

_WITH_MODEL = ("STANDALONE", "EAGLE3", "DFLASH")


def always_draft(monkeypatch):
    monkeypatch.setattr(Policy, "choose", lambda self, tokens, chances, most: list(most))


def speculating(method, draft=None, **settings):
    path = {"speculative_draft_model_path": str(draft)} if method in _WITH_MODEL else {}
    return {"speculative_algorithm": method, **path, **settings}
