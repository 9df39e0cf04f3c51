import socket

import pytest
import torch
from docs.option_limits import apply_option_limits

from casemate.data import builtin_datasets
from docs import fake_downloads, synthetic_data


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Use an empty working directory, with network access blocked and job sizes capped."""

    def fail_network_access(*arguments, **_):
        pytest.fail(f"A documentation block accessed the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", fail_network_access)
    apply_option_limits(monkeypatch)
    fake_downloads.patch_timm(monkeypatch)
    fake_downloads.patch_datasets(monkeypatch)
    fake_downloads.write_wordnet(tmp_path / "wordnet")
    monkeypatch.setenv("WNSEARCHDIR", str(tmp_path / "wordnet"))
    synthetic_data.write_split_arrays(tmp_path / "built-in.npz")
    monkeypatch.setattr(builtin_datasets, "BUILT_IN_FILE", tmp_path / "built-in.npz")
    (tmp_path / "workspace").mkdir()
    monkeypatch.chdir(tmp_path / "workspace")
    with torch.compiler.set_stance("force_eager"):
        yield
