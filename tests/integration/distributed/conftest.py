import multiprocessing

import pytest
from support.cluster import ProcessPair


@pytest.fixture(scope="session")
def require_forkserver():
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")


@pytest.fixture(scope="session")
def process_pair(require_forkserver, tmp_path_factory):
    processes = ProcessPair(tmp_path_factory.mktemp("pair"))
    yield processes
    processes.close()
