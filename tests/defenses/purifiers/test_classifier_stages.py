"""Nearest neighbours and forests at the end of a pipeline."""

import copy

import pytest
import torch
from support.training import CPU, build_linear_net, build_small_net, generate_blobs
from torch import nn

import casemate as cm
from casemate.data.batch import Batch
from casemate.data.examples import InMemory
from casemate.defenses import Forest, Knn, Pipeline
from casemate.models.classifier import Classifier
from casemate.models.stages import use_stage_gradient
from casemate.runtime.randomness import fork_global_rng

ensemble = pytest.importorskip("sklearn.ensemble")
neighbors = pytest.importorskip("sklearn.neighbors")

parametrize_stages = pytest.mark.parametrize(
    "build_stage", [Knn, lambda **options: Forest(trees=10, **options)], ids=["knn", "forest"]
)


@pytest.fixture(autouse=True)
def seed_global_rng():
    with fork_global_rng(0, CPU):
        yield


def fit_pipeline(stage, x, y, model=None):
    return Pipeline((model or build_linear_net()).eval(), stage).fit(InMemory(x, y))


def test_knn_matches_scikit_learn():
    x, y, queries = torch.rand(200, 5), torch.arange(200) % 2, torch.rand(100, 5)
    expected = neighbors.KNeighborsClassifier(7).fit(x, y).predict(queries)
    assert (
        fit_pipeline(Knn(on="inputs", k=7), x, y)(queries).argmax(1).tolist() == expected.tolist()
    )


def test_knn_breaks_ties_by_the_nearest_example():
    x, y = torch.tensor([[0.0], [0.5], [0.9]]), torch.tensor([1, 0, 0])
    winners = [fit_pipeline(Knn(on="inputs", k=k), x, y)(x[:1] + 0.1).argmax() for k in (2, 3)]
    assert winners == [1, 0]


def test_knn_soft_scores_are_a_logsumexp_over_each_class():
    x, y, queries = torch.rand(30, 4).double(), torch.arange(30) % 3, torch.rand(5, 4).double()
    (stage,) = fit_pipeline(Knn(on="inputs"), x, y).purifiers
    squares = torch.cdist(queries, x).square()
    ranked = squares.sort().values
    closeness = -squares / (ranked[:, 9:10] - ranked[:, :1])
    expected = torch.stack([closeness[:, y == k].logsumexp(1) for k in range(3)], 1)
    torch.testing.assert_close(
        stage.compute_soft_scores(queries, 10), expected, rtol=1e-5, atol=1e-5
    )


def test_forest_matches_scikit_learn_probabilities_even_on_thresholds():
    x, y = torch.rand(150, 3), 2 * (torch.arange(150) % 3)
    reference, stage = ensemble.RandomForestClassifier(8, random_state=0).fit(x, y), Forest()
    stage.import_trees(reference.estimators_, reference.classes_, classes=6)
    edges = torch.tensor(reference.estimators_[0].tree_.threshold).float()[:, None].expand(-1, 3)
    queries = torch.cat([torch.rand(50, 3), edges])
    expected = torch.tensor(reference.predict_proba(queries)).float()
    torch.testing.assert_close(stage.predict_vote_fractions(queries)[:, ::2], expected)


def test_forest_soft_scores_are_sigmoids_that_converge_to_the_hard_vote():
    x, y = torch.tensor([[0.0], [1.0]]).repeat(20, 1), torch.arange(40) % 2
    (stump,) = fit_pipeline(Forest(on="inputs", trees=3), x, y).purifiers
    queries = torch.tensor([[0.2], [0.5], [0.6]])
    soft = stump.compute_soft_scores(queries, width=0.2)
    torch.testing.assert_close(soft[:, 1:] / soft.sum(1, True), ((queries - 0.5) / 0.1).sigmoid())
    x, queries = torch.rand(40, 3), torch.rand(20, 3)
    (deep,) = fit_pipeline(Forest(on="inputs", trees=5), x, y).purifiers
    sharp = deep.compute_soft_scores(queries, width=1e-7)
    torch.testing.assert_close(sharp / sharp.sum(1, True), deep.predict_vote_fractions(queries))


@parametrize_stages
def test_classifier_stage_uses_the_input_of_the_last_linear_layer(build_stage):
    x, y = generate_blobs(30)
    model = nn.Sequential(
        build_small_net(classes=7), nn.ReLU(), nn.Linear(7, 3), nn.Softmax(1)
    ).eval()
    features = model[:2](x).detach()
    direct = fit_pipeline(build_stage(on="inputs"), features, y)
    torch.testing.assert_close(fit_pipeline(build_stage(), x, y, model)(x), direct(features))


@pytest.mark.parametrize("stage", [Knn(on="inputs", k=2), Forest(on="inputs", trees=2)])
def test_classifier_stage_top_score_is_never_tied(stage):
    x, y = torch.tensor([[0.0], [0.0], [1.0], [1.0]]), torch.tensor([0, 1, 0, 1])
    best, second = fit_pipeline(stage, x, y)(torch.linspace(0, 1, 5)[:, None]).topk(2).values.T
    assert (best > second).all()


@parametrize_stages
@pytest.mark.parametrize("on", ["inputs", "features"])
def test_classifier_stage_outputs_logits_with_useful_surrogate_gradients(build_stage, on):
    x, y = generate_blobs(60)
    y = 2 * y  # Classes 1 and 3 have no examples.
    pipeline = fit_pipeline(
        build_stage(on=on), x, y, nn.Sequential(build_linear_net(), nn.Softmax(1))
    )
    assert Classifier(pipeline, Batch.of(x, y)).adapter.kind == "logits"
    assert torch.equal(pipeline(x).argmax(1), y)
    assert not pipeline(x.clone().requires_grad_()).requires_grad
    point = x[y == 0]
    for gradient_index in (1, 0) * 10:
        with use_stage_gradient(pipeline, gradient_index):
            scores = pipeline(point.requires_grad_())
        assert torch.equal(scores, pipeline(point))
        (gradient,) = torch.autograd.grad((scores[:, 2] - scores[:, 0]).sum(), point)
        point = point.detach() + 0.01 * gradient.sign()
    assert (pipeline(point).argmax(1) == 2).all()


@parametrize_stages
def test_classifier_stage_is_reproducible_across_state_dict_batch_and_dtype(build_stage):
    x, y = generate_blobs(30)
    pipeline, queries = fit_pipeline(build_stage(), x, y), torch.rand_like(x)
    scores, rebuilt = pipeline(queries), Pipeline.from_config(build_linear_net(), pipeline.config)
    rebuilt.load_state_dict(pipeline.state_dict())
    assert torch.equal(rebuilt(queries), scores)
    assert torch.equal(fit_pipeline(build_stage(), x, y)(queries), scores)
    torch.testing.assert_close(pipeline(queries[:1]), scores[:1])
    torch.testing.assert_close(copy.deepcopy(pipeline).double()(queries.double()).float(), scores)


@parametrize_stages
def test_classifier_stage_rejects_unsuitable_data_and_models(build_stage):
    x, y = generate_blobs(30)
    with pytest.raises(cm.CasemateError, match=r"fitted to values of shape \(36,\)"):
        fit_pipeline(build_stage(on="inputs"), x, y)(torch.rand(2, 1, 5, 5))
    with pytest.raises(cm.CasemateError, match="no linear layer"):
        fit_pipeline(build_stage(), x, y, nn.Flatten())
    with pytest.raises(cm.CasemateError, match="two classes"):
        fit_pipeline(build_stage(), x, 0 * y)


def test_knn_requires_k_examples():
    with pytest.raises(cm.CasemateError, match="k must be at most the 3 examples, got 5"):
        fit_pipeline(Knn(), *generate_blobs(3))
