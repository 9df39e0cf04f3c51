"""Architectures, model loading and the `Classifier` adapter."""

from casemate.models.architectures.keyword import Keyword
from casemate.models.architectures.recurrent import Gru
from casemate.models.architectures.resnets import PreActResNet, WideResNet
from casemate.models.architectures.small import Cnn, Mlp
from casemate.models.architectures.tabular import TableMlp

__all__ = ["Cnn", "Gru", "Keyword", "Mlp", "PreActResNet", "TableMlp", "WideResNet"]
