"""An exported model is searched as well as its Python original."""

import pytest
import torch
from support.ensembles import AGGREGATORS, MisleadingEnsemble, X, Y
from torch import nn

import casemate as cm
from casemate.data.batch import Batch
from casemate.models.classifier import Classifier
from casemate.models.surrogate.fast_copy import open_fast_copy

pytestmark = pytest.mark.filterwarnings("ignore")


def export_module(model, x):
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (x,), dynamic_shapes=any_batch).module()


def export_in_module(model, x):
    return nn.Sequential(export_module(model, x))


def export_in_function(model, x):
    module = export_module(model, x)
    return lambda inputs: module(inputs)


parametrize_forms = pytest.mark.parametrize(
    "form", [export_module, export_in_module, export_in_function]
)


@parametrize_forms
def test_audit_breaks_an_exported_ensemble(form):
    model = form(MisleadingEnsemble(AGGREGATORS["one by one"]).eval(), X)
    assert cm.audit(model, (X, Y), "linf:0.1", effort="quick").robust_accuracy == 0


@parametrize_forms
def test_fast_copy_smooths_exported_relus_like_the_originals(form):
    x = torch.rand(8, 6)
    original = nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 3)).eval()

    def compute_gradient(model, strength):
        batch = Batch.of(x.clone().requires_grad_(), torch.zeros(8, dtype=torch.long))
        classifier = Classifier(model, batch)
        with open_fast_copy(classifier, batch, bf16=False) as classifier:
            classifier = classifier.calibrate_smoothing(
                batch, batch.with_inputs(x.flip(0))
            ).replace_smoothing(strength)
            return torch.autograd.grad(classifier.logits(batch)[:, 0].sum(), batch.x)[0]

    assert not torch.allclose(compute_gradient(original, 1), compute_gradient(original, 0))
    torch.testing.assert_close(
        compute_gradient(form(original, x), 1), compute_gradient(original, 1)
    )


def test_audit_rejects_torchscript():
    with pytest.raises(cm.CasemateError, match="TorchScript"):
        cm.audit(nn.Sequential(torch.jit.ScriptModule()), (X, Y), "linf:0.1")
