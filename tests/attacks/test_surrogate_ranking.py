"""Errors in the trial of a surrogate."""

import pytest
import torch
from torch import nn

from casemate.attacks.surrogate.ranking import rank_surrogates
from casemate.data.batch import Batch
from casemate.errors import CasemateError
from casemate.models.classifier import Classifier
from casemate.threats import Linf


def rank_with_failing_candidate(error):
    batch = Batch.of(torch.rand(4, 6), torch.zeros(4, dtype=torch.long))
    working, failing = (Classifier(nn.Linear(6, 3), batch) for _ in range(2))

    def raise_error(*_):
        raise error

    failing.module.register_forward_hook(raise_error)
    return rank_surrogates([working, failing], Linf(0.1).around(batch), is_brief=True)


def test_rank_surrogates_skips_a_candidate_that_fails():
    assert len(rank_with_failing_candidate(ValueError("unsupported")).surrogates) == 1


def test_rank_surrogates_propagates_an_out_of_memory_error():
    with pytest.raises(CasemateError, match="does not fit in memory"):
        rank_with_failing_candidate(torch.OutOfMemoryError("out of memory"))
