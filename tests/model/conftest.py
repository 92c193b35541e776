import pytest

from kvtransfer.model import weights


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Where this test's hashes are kept."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder / "kvtransfer" / "weights"


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that are hashed, once for each chunk."""
    names, read = [], weights._hash_chunk
    monkeypatch.setattr(
        weights, "_hash_chunk", lambda path, chunk: names.append(path.name) or read(path, chunk)
    )
    return names
