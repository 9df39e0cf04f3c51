import torch
from torch import nn

from casemate.models.execution.copying import copy_module


def test_copy_module_rebinds_a_keyword_only_default_to_the_copy():
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda _, __, output, *, layer=model: layer.bias.clone())
    duplicate = copy_module(model)
    nn.init.constant_(duplicate.bias, 7)
    assert duplicate(torch.zeros(2)).tolist() == [7, 7]
    assert torch.equal(model(torch.zeros(2)), model.bias)
