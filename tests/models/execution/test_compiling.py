from contextlib import contextmanager, nullcontext

import pytest
import torch
from support.training import build_linear_net, build_session, generate_blobs
from torch import nn
from torch._dynamo import lookup_backend

import casemate as cm
from casemate.engine import Trainer
from casemate.models.execution.compilation import open_compiled_steps

X, Y = generate_blobs(32)


def build_net():
    return nn.Sequential(build_linear_net(classes=8), nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@contextmanager
def compile_classifier(classifier, backend):
    with open_compiled_steps(classifier.module, backend) as compiled:
        yield classifier.replace(compiled=compiled)


def train_network(build_network, method, backend=None, **options):
    """Train for three epochs of five regular batches and two others, with a ramp."""
    torch.manual_seed(0)
    x, y = generate_blobs(53)
    options = {"epochs": 3, "batch_size": 8, "ramp": 0.2, "learning_rate": 0.01} | options
    session, _ = build_session(build_network(), x, y, method, **options)
    with (
        compile_classifier(session.model, backend)
        if backend
        else nullcontext(session.model) as session.model
    ):
        Trainer(session).run()
    return session.model


def build_batch_norm_net():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 3))


@pytest.mark.parametrize(
    ("method", "graph_count"),
    [(cm.methods.Escalating(), 2), (cm.methods.PgdAt(steps=3), 2), (cm.methods.Trades(steps=3), 3)],
    ids=["escalating", "pgd-at", "trades"],
)
def test_steps_compile_whole_and_once_and_match_eager_training(method, graph_count):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return lookup_backend("aot_eager")(graph, inputs)

    eager, compiled = (train_network(build_batch_norm_net, method, b) for b in (None, record_graph))
    assert compiled.compiled.allows_whole_steps and not compiled.compiled.failures
    assert len(graphs) == graph_count
    torch.testing.assert_close(
        compiled.module.state_dict(), eager.module.state_dict(), atol=1e-4, rtol=1e-3
    )


def test_model_with_a_graph_break_is_compiled_in_parts():
    class BranchingNet(nn.Sequential):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    def build_network():
        return BranchingNet(build_net())

    method = cm.methods.PgdAt(steps=2)
    eager, compiled = (train_network(build_network, method, b) for b in (None, "aot_eager"))
    assert len(compiled.compiled.failures) == 2
    torch.testing.assert_close(compiled.module.state_dict(), eager.module.state_dict())


@pytest.mark.parametrize("options", [{"accumulate": 2}, {"addons": (cm.methods.Awp(),)}])
def test_steps_with_several_backward_passes_are_not_compiled_whole(options):
    method = cm.methods.PgdAt(steps=2)
    eager, compiled = (train_network(build_net, method, b, **options) for b in (None, "eager"))
    assert not compiled.compiled.allows_whole_steps
    torch.testing.assert_close(compiled.module.state_dict(), eager.module.state_dict())


def test_compile_classifier_runs_hooks_added_after_compiling():
    session, batch = build_session(build_net(), X, Y, cm.methods.Standard())
    with compile_classifier(session.model, "eager") as session.model:
        session.model.logits(batch)
        with session.model.tapped("1", torch.zeros_like):
            assert torch.equal(session.model.logits(batch)[0], session.model.module[2].bias)


def test_compile_classifier_rejects_a_second_derivative_unless_exact():
    session, batch = build_session(build_net(), X, Y, cm.methods.Standard())

    def differentiate_twice(exact):
        x = batch.x.requires_grad_()
        logits = session.model.logits(batch.with_inputs(x), exact=exact)
        torch.autograd.grad(logits.square().sum(), x, create_graph=True)[0].sum().backward()

    with compile_classifier(session.model, "aot_eager") as session.model:
        differentiate_twice(exact=True)
    with pytest.raises(cm.CasemateError, match="leave out compile"):  # noqa: SIM117
        with compile_classifier(session.model, "aot_eager") as session.model:
            differentiate_twice(exact=False)
