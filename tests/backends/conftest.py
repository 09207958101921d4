import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test compiles its own kernels, and leaves the user's cache alone."""
    monkeypatch.setenv("CORTEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
