import pytest


@pytest.fixture(scope="session")
def xyz(tiny, tmp_path_factory):
    """The folders of three adapters for the tiny Llama, of ranks 4, 8 and 24."""
    from tests.support.adapters import save_adapter  # PEFT imports Triton: see tests/conftest.py.

    root = tmp_path_factory.mktemp("xyz")
    ranks = {"x": 4, "y": 8, "z": 24}
    return {name: save_adapter(root / name, tiny, seed=r, r=r) for name, r in ranks.items()}
