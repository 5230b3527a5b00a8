import os

import pytest


@pytest.fixture(params=["unnamed", "named"])
def temporary_kind(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(os, "O_TMPFILE", 0, raising=False)  # As on a file system that refuses it.
