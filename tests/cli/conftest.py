import pytest


@pytest.fixture(autouse=True)
def _run_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
