"""The goals, predictions and error rates of each task."""

import pytest
import torch
from support.speech import ALPHABET, build_logits

from casemate.data.batch import Batch
from casemate.tasks.classification import Classification
from casemate.tasks.speech import SpeechRecognition


def test_classification_counts_a_tie_as_an_error():
    batch = Batch.of(torch.zeros(3, 1), torch.tensor([0, 0, 0]))
    logits = torch.tensor([[2.0, 1.0], [1.0, 1.0], [0.0, 1.0]])
    assert Classification().decode_outputs(logits).tolist() == [0, 0, 1]
    assert Classification().compute_error_rates(logits, batch).tolist() == [0, 1, 1]


@pytest.mark.parametrize(("target", "expected"), [(None, [0.5, 0, 1]), ("a b", [1, 0, 0])])
def test_speech_recognition_scores_each_clip_against_its_own_transcript(target, expected):
    task = SpeechRecognition(ALPHABET, ("c", "a c"), target)
    batch = Batch.of(torch.zeros(3, 1), torch.tensor([1, 0, 0]))
    logits = build_logits("a b__", "c____", "a b a")
    assert task.decode_outputs(logits) == ["a b", "c", "a b a"]
    assert task.compute_error_rates(logits, batch).tolist() == expected
