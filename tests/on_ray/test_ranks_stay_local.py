"""Ranks need no Ray, but only this namespace can count what they try to send."""

from tests.support.engines import open_engine
from tests.support.loopback import assert_isolated, attempts_to_leave


def test_the_ranks_of_one_machine_contact_nothing_off_it_and_leave_no_file(
    tiny, tmp_path, monkeypatch
):
    assert_isolated()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = attempts_to_leave()
    with open_engine(tiny, tp_size=2) as engine:
        assert engine.generate("a").prompt_ids
    assert attempts_to_leave() == before
    assert not [*tmp_path.glob("playhead*")]
