"""The engine trains on text, padded sequences, ensembles and purifiers."""

import copy
from dataclasses import dataclass

import pytest
import torch
from support.training import CPU, build_linear_net, build_session, generate_blobs, has_same_weights
from torch import Tensor, nn
from torch.nn import functional

import casemate as cm
from casemate.attacks import Goal, Greedy, Pgd
from casemate.engine import Method, Trainer
from casemate.engine.validation import compute_accuracies
from casemate.methods import PgdAt, Standard
from casemate.models.classifier import Classifier
from casemate.runtime.randomness import fork_global_rng
from casemate.threats import DiscreteRegion, Threat

SYNONYMS = {"good": "wicked", "bad": "lame"}
WORDS = ["good", "wicked", "bad", "lame", "film", "plot", "cast"]


@pytest.fixture(autouse=True)
def seed_global_state():
    with fork_global_rng(0, CPU):
        yield


class BagOfWords(nn.Module):
    """Initially misclassifies the two synonyms that do not occur in the data."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(len(WORDS), 2))
        self.scores.data[1, 0] = self.scores.data[3, 1] = 1

    def forward(self, texts):
        counts = [[text.split().count(word) for word in WORDS] for text in texts]
        return torch.tensor(counts, dtype=torch.float32) @ self.scores


@dataclass(frozen=True, eq=False)
class SynonymRegion(DiscreteRegion):
    """A point has a flag for each of a text's two words: replace it with its synonym."""

    @property
    def origin(self):
        return torch.zeros(len(self.batch), 2, dtype=torch.long)

    def render(self, point):
        def swap_words(text, flags):
            pairs = zip(text.split(), flags, strict=True)
            return " ".join(SYNONYMS.get(word, word) if flag else word for word, flag in pairs)

        return self.batch.with_inputs(list(map(swap_words, self.batch.inputs, point.tolist())))

    def contains(self, point):
        return ((point == 0) | (point == 1)).all(1)

    def sample(self, random):
        return random.integers(2, self.origin.shape)

    def moves(self, point):
        example_indices, positions = (point == 0).nonzero(as_tuple=True)
        return example_indices, point[example_indices].scatter(1, positions[:, None], 1)


class SynonymThreat(Threat):
    def around(self, batch):
        return SynonymRegion(batch)

    def describe(self):
        return "Words may be swap_words for synonyms."


def generate_reviews():
    texts = [f"{verdict} {noun}" for noun in WORDS[4:] for verdict in ("bad", "good")] * 10
    return texts, torch.arange(len(texts)) % 2


def test_trainer_hardens_a_string_model_with_the_greedy_attack():
    class GreedyAt(Method):
        def perturb(self, session, batch):
            return session.attack(batch, Greedy())

    def measure_robust_accuracy(method):
        options = {"epochs": 8, "optimiser": "adamw", "learning_rate": 0.2, "batch_size": 16}
        session, _ = build_session(
            BagOfWords(), *generate_reviews(), method, SynonymThreat(), **options
        )
        return Trainer(session).run().epochs[-1].metrics["robust"]

    assert [measure_robust_accuracy(m) for m in (Standard(), GreedyAt(), PgdAt())] == [0, 1, 1]


def test_harden_accepts_strings_and_rejects_an_incompatible_method(tmp_path):
    texts, y = generate_reviews()
    data = [f"{text}{' ' * row}" for row, text in enumerate(texts)], y
    with pytest.raises(cm.CasemateError, match="escalating cannot train against this threat"):
        cm.harden(BagOfWords(), data, SynonymThreat(), out=tmp_path)
    cm.harden(BagOfWords(), data, SynonymThreat(), method="pgd-at", learning_rate=2, out=tmp_path)
    logits = cm.load(tmp_path, BagOfWords())(["lame plot", "wicked cast"])
    assert logits.argmax(1).tolist() == [0, 1]


def compute_ctc_loss(outputs, transcripts, lengths):
    log_probabilities = outputs.log_softmax(-1).transpose(0, 1)
    target_lengths = (transcripts > 0).sum(1)
    return functional.ctc_loss(
        log_probabilities, transcripts, lengths, target_lengths, reduction="none"
    )


@dataclass(frozen=True, eq=False)
class Mistranscribe(Goal):
    transcripts: Tensor
    lengths: Tensor

    def loss(self, outputs):
        return compute_ctc_loss(outputs, self.transcripts, self.lengths)

    def reached(self, outputs):
        rows = zip(outputs.argmax(-1), self.lengths, self.transcripts, strict=True)
        pairs = [(path[:length].unique_consecutive(), expected) for path, length, expected in rows]
        return torch.tensor([not torch.equal(a[a > 0], b[b > 0]) for a, b in pairs])


class FrameClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Conv1d(3, 4, 1)

    def forward(self, x, lengths):
        return self.frames(x).transpose(1, 2)


def test_trainer_supports_a_ctc_goal_and_does_not_perturb_padding():
    changes = []

    class CtcAt(PgdAt):
        def goal(self, session, batch):
            return Mistranscribe(batch.targets, batch.lengths)

        def loss(self, session, batch, adversarial):
            changes.append(((adversarial.x - batch.x).abs(), batch.lengths))
            outputs = session.model.logits(adversarial)
            return {"ctc": compute_ctc_loss(outputs, batch.targets, batch.lengths).mean()}

    transcripts = torch.tensor([[1, 2, 3], [3, 1, 0], [2, 0, 0], [2, 1, 2]]).repeat(8, 1)
    x = functional.one_hot(transcripts, 4)[..., 1:].repeat_interleave(2, 1).transpose(1, 2).float()
    lengths = 2 * (transcripts > 0).sum(1)
    options = {"epochs": 5, "batch_size": 8, "optimiser": "adamw", "learning_rate": 0.3}
    method = CtcAt(steps=2)
    session, _ = build_session(
        FrameClassifier(), x, transcripts, method, lengths=lengths, **options
    )
    assert Trainer(session).run().epochs[-1].metrics["robust"] == 1
    for change, lengths in changes:
        assert change.any() and not change.amax(1)[torch.arange(6) >= lengths[:, None]].any()


class MeanSoftmaxEnsemble(nn.ModuleList):
    def forward(self, x):
        return torch.stack([member(x).softmax(1) for member in self]).mean(0).log()


def test_session_attack_targets_each_ensemble_member():
    class Exchange(Method):
        def step(self, session, batch):
            members = [Classifier(member, batch) for member in session.model.module]
            attack = Pgd(steps=2, keep_best=False)
            adversarial = [session.attack(batch, attack, victim=member) for member in members]
            session.update(
                lambda: {
                    f"member {i}": session.cross_entropy(member.logits(adversarial[i - 1]), batch)
                    for i, member in enumerate(members)
                }
            )

    x, y = generate_blobs(300)
    ensemble = MeanSoftmaxEnsemble(build_linear_net(seed) for seed in range(2))
    run = cm.harden(ensemble, (x, y), "linf:0.03", method=Exchange, epochs=4, learning_rate=0.5)
    assert run.history.epochs[-1].losses.keys() == {"member 0", "member 1"}
    assert run.history.epochs[-1].metrics["robust"] > 0.95
    assert all((member(x).argmax(1) == y).all() for member in run.model)


class PurifierGan(Method):
    """A purifier before a frozen classifier, against a critic with an optimiser of its own."""

    def prepare(self, session):
        networks = session.networks
        networks.freeze("model")
        networks.add("purifier", nn.Linear(36, 36), trained_by="purifier", optimiser="adamw")
        networks.add("critic", nn.Linear(36, 1), trained_by="critic", optimiser="sgd")

    def step(self, session, batch):
        purifier, critic = session.networks["purifier"], session.networks["critic"]
        attacked = session.attack(batch, Pgd(steps=2, keep_best=False)).x

        def compute_critic_losses():
            fake = critic(purifier(attacked))
            return {"critic": functional.softplus(fake - critic(batch.x)).mean()}

        def compute_purifier_losses():
            cleaned = purifier(attacked)
            return {
                "class": session.cross_entropy(
                    session.model.logits(batch.with_inputs(cleaned)), batch
                ),
                "realism": 0.01 * functional.softplus(-critic(cleaned)).mean(),
            }

        session.update(compute_critic_losses, optimiser="critic")
        session.update(compute_purifier_losses, optimiser="purifier")

    def validate(self, session):
        pipeline = nn.Sequential(session.networks["purifier"], session.model.module)
        return compute_accuracies(session, Classifier(pipeline, next(session.validation_batches())))


def test_session_update_steps_two_named_optimisers():
    classifier, data = build_linear_net(), generate_blobs(96, (36,))
    before = copy.deepcopy(classifier)
    session, _ = build_session(classifier, *data, PurifierGan(), epochs=10, batch_size=8)
    critic = copy.deepcopy(session.networks["critic"])
    last = Trainer(session).run().epochs[-1]
    assert last.losses.keys() == {"critic", "class", "realism"}
    assert last.metrics["robust"] > 0.8 > compute_accuracies(session, session.model)["robust"]
    assert has_same_weights(classifier, before)
    assert not has_same_weights(session.networks["critic"], critic)
