import torch
from torch import nn

from casemate.data.batch import Batch
from casemate.models.classifier import Classifier


def test_features_has_one_row_for_one_example_when_the_model_needs_two():
    batch = Batch.of(torch.rand(2, 4), torch.tensor([0, 1]))
    classifier = Classifier(nn.Linear(4, 3), batch).replace(needs_two_rows=True)
    logits, features = classifier.features(batch.select(slice(0, 1)))
    assert logits.shape == (1, 3)
    assert torch.equal(features, batch.x[:1])
