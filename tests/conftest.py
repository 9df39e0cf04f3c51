import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support.minimal_effort import minimise_effort

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    # The collector would otherwise keep scanning the millions of objects that imports create.
    gc.freeze()


@pytest.fixture
def minimal_effort(monkeypatch):
    minimise_effort(monkeypatch)


@pytest.fixture(autouse=True)
def seed_torch():
    """Seed the global generator, so that no test depends on the test order."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def external_data_directory():
    """Return the directory of real data sets and third-party models."""
    directory = os.environ.get("CASEMATE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("CASEMATE_DATA is not set to a directory of external data")
    return Path(directory)
