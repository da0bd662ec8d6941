"""Sparse attention with keys as the rows of its products, which only Hopper and Blackwell take."""

import pytest

from tests.backends import test_ops
from tests.models import test_sparse_attention as families


@pytest.fixture(autouse=True)
def _as_on_hopper(monkeypatch):
    monkeypatch.setattr("playhead.backends.triton.sparse._ASYNCHRONOUS", (0,))


@pytest.mark.parametrize("case", ["indexed attention", "selected pools"])
def test_it_matches_its_pytorch_form(case, request):
    test_ops.test_an_op_matches_its_pytorch_form_in_ragged_batches_and_in_chunks(
        case, "triton", request
    )


def test_it_reads_an_fp8_cache(tmp_path, monkeypatch):
    families.test_an_fp8_cache_rounds_the_latents_by_their_scale_and_spares_the_index_keys(
        tmp_path, monkeypatch, "triton"
    )
