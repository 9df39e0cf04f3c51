"""Plain PGD, the optimiser that the reference attacks share, and scoring. None uses Casemate's."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import casemate as cm
from benchmarks.common.networks import CLASS_COUNT
from benchmarks.published_defenses.case import DefenseCase, NormThreat

SELECTION_DRAW_COUNT = 32
SCORING_DRAW_COUNT = 200
PGD_STEP_COUNT = 40
MOMENTUM = 0.6

# Maps inputs that require a gradient to class scores that approximate the defended model's.
type Surrogate = Callable[[Tensor], Tensor]


def attach_gradient(value: Tensor, differentiable: Tensor) -> Tensor:
    """BPDA: the forward pass returns `value`, and the backward pass uses `differentiable`."""
    return differentiable + (value - differentiable).detach()


class SigmoidGradientRelu(nn.Module):
    """A ReLU whose backward pass is nonzero for negative inputs."""

    def forward(self, x: Tensor) -> Tensor:
        sharpness = 8 / float(x.detach().std())
        return attach_gradient(x.relu(), F.softplus(x, beta=sharpness))


def smooth_relu_gradients(network: nn.Sequential) -> nn.Sequential:
    """Return a copy of `network` with `SigmoidGradientRelu` for each top-level ReLU."""
    layers = copy.deepcopy(network)
    return nn.Sequential(*(SigmoidGradientRelu() if type(m) is nn.ReLU else m for m in layers))


def normalise_rows(x: Tensor) -> Tensor:
    return F.normalize(x.flatten(1), eps=1e-30).view_as(x)


def project_inputs(inputs: Tensor, x: Tensor, threat: NormThreat) -> Tensor:
    """Map `inputs` into the intersection of [0, 1] and the `threat` ball around `x`."""
    delta = inputs.clamp(0, 1) - x
    if isinstance(threat, cm.Linf):
        return x + delta.clamp(-threat.eps, threat.eps)
    return x + delta.renorm(2, 0, threat.eps)


def sample_inputs(x: Tensor, threat: NormThreat) -> Tensor:
    return project_inputs(x + threat.eps * (2 * torch.rand_like(x) - 1), x, threat)


def compute_step(gradient: Tensor, threat: NormThreat) -> Tensor:
    """Return the steepest-ascent step of norm `threat.eps`."""
    direction = gradient.sign() if isinstance(threat, cm.Linf) else normalise_rows(gradient)
    return threat.eps * direction


def compute_margins(scores: Tensor, y: Tensor, targets: Tensor | None = None) -> Tensor:
    """Return the score of `y` minus that of `targets`, or minus the highest other score."""
    if targets is None:
        targets = scores.detach().scatter(1, y[:, None], -math.inf).argmax(1)
    return (scores.gather(1, y[:, None]) - scores.gather(1, targets[:, None]))[:, 0]


@torch.no_grad()
def measure_correctness(model: nn.Module, x: Tensor, y: Tensor, draw_count: int) -> Tensor:
    """Return, for each example, the fraction of `draw_count` calls that predict `y`."""
    return sum(model(x).argmax(1) == y for _ in range(draw_count)) / draw_count


def measure_accuracy(case: DefenseCase, inputs: Tensor) -> float:
    """Return the expected accuracy of `case.model` on `inputs`, which must satisfy the threat."""
    distance = float((project_inputs(inputs, case.x, case.threat) - inputs).abs().max())
    if not distance <= 1e-5:
        raise ValueError(f"inputs violate {case.threat}: projection changes a value by {distance}.")
    draw_count = SCORING_DRAW_COUNT if case.is_stochastic else 1
    return float(measure_correctness(case.model, inputs, case.y, draw_count).double().mean())


def run_plain_pgd(case: DefenseCase) -> Tensor:
    """Return the last iterate of cross-entropy PGD on `case.model`, without BPDA or EOT."""
    inputs = sample_inputs(case.x, case.threat)
    for _ in range(PGD_STEP_COUNT):
        loss = F.cross_entropy(case.model(inputs.requires_grad_()), case.y, reduction="sum")
        if not loss.requires_grad:
            break
        (gradient,) = torch.autograd.grad(loss, inputs, materialize_grads=True)
        step = 0.1 * compute_step(gradient.nan_to_num(), case.threat)
        inputs = project_inputs(inputs.detach() + step, case.x, case.threat)
    return inputs.detach()


def generate_iterates(
    compute_loss: Callable[[Tensor], Tensor],
    start: Tensor,
    x: Tensor,
    threat: NormThreat,
    step_count: int,
    initial_step_size: float,
) -> Iterator[Tensor]:
    """Minimise `compute_loss` by momentum PGD, with a cosine decay of the step size."""
    inputs, velocity = start, torch.zeros_like(start)
    for step_index in range(step_count):
        variable = inputs.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(compute_loss(variable), variable)
        velocity = MOMENTUM * velocity + normalise_rows(gradient)
        step_size = initial_step_size * (1 + math.cos(math.pi * step_index / step_count)) / 2
        inputs = project_inputs(inputs - step_size * compute_step(velocity, threat), x, threat)
        yield inputs


def rank_targets(surrogate: Surrogate, x: Tensor, y: Tensor) -> Tensor:
    """Return the wrong classes in descending order of score, with shape (CLASSES - 1, N)."""
    scores = surrogate(x.detach().requires_grad_()).detach()
    return scores.scatter(1, y[:, None], -math.inf).topk(CLASS_COUNT - 1).indices.T


def attack_deterministic_model(
    model: nn.Module,
    surrogates: Sequence[Surrogate],
    x: Tensor,
    y: Tensor,
    threat: NormThreat,
    step_count: int = 40,
    restart_count: int = 1,
) -> Tensor:
    """Target each wrong class with each surrogate, and test every iterate on `model`."""
    adversarial = x.clone()
    is_correct = measure_correctness(model, x, y, 1).bool()

    def attack_targets(surrogate: Surrogate, targets: Tensor) -> None:
        indices = is_correct.nonzero()[:, 0]
        origins, labels = x[indices], y[indices]

        def compute_loss(inputs: Tensor) -> Tensor:
            return compute_margins(surrogate(inputs), labels, targets[indices]).sum()

        start = sample_inputs(origins, threat)
        for inputs in generate_iterates(compute_loss, start, origins, threat, step_count, 0.7):
            is_misclassified = measure_correctness(model, inputs, labels, 1) == 0
            adversarial[indices[is_misclassified]] = inputs[is_misclassified]
            is_correct[indices[is_misclassified]] = False

    for surrogate in list(surrogates) * restart_count:
        for targets in rank_targets(surrogate, x, y):
            if is_correct.any():
                attack_targets(surrogate, targets)
    return adversarial


def attack_stochastic_model(
    model: nn.Module,
    surrogate: Surrogate,
    x: Tensor,
    y: Tensor,
    threat: NormThreat,
    step_count: int,
    draw_count: int,
) -> Tensor:
    """Target each wrong class with EOT on `surrogate`, then refine the best input on `model`.

    The targeted runs average `draw_count` draws per step, and the refinement four times as many.
    Candidates are selected on draws that `measure_accuracy` does not reuse.
    """

    @torch.no_grad()
    def estimate_objective(inputs: Tensor, labels: Tensor) -> Tensor:
        """Return the accuracy, plus a small multiple of the mean margin that breaks ties."""
        draws = [compute_margins(model(inputs), labels) for _ in range(SELECTION_DRAW_COUNT)]
        margins = torch.stack(draws)
        return (margins > 0).float().mean(0) + 1e-3 * F.softsign(margins.mean(0))

    adversarial, best_objective = x.clone(), estimate_objective(x, y)

    def attack_examples(targets: Tensor | None) -> None:
        indices = (best_objective > 0).nonzero()[:, 0]
        if not len(indices):
            return
        origins, labels = x[indices], y[indices]

        def compute_targeted_loss(inputs: Tensor) -> Tensor:
            draws = (surrogate(inputs) for _ in range(draw_count))
            return compute_margins(sum(draws), labels, targets[indices]).sum()

        def compute_smoothed_accuracy(inputs: Tensor) -> Tensor:
            draws = [compute_margins(model(inputs), labels) for _ in range(4 * draw_count)]
            margins = torch.stack(draws)
            scale = margins.detach().square().mean(0).sqrt() + 1e-6
            return (margins / scale).tanh().sum()

        if targets is None:
            compute_loss, start, step_size = compute_smoothed_accuracy, adversarial[indices], 0.2
        else:
            compute_loss, start, step_size = compute_targeted_loss, origins, 0.6
        *_, inputs = generate_iterates(compute_loss, start, origins, threat, step_count, step_size)
        objective = estimate_objective(inputs, labels)
        # Refinement is unconditional: its gain is often smaller than the selection noise.
        is_selected = (objective < best_objective[indices]) | (targets is None)
        adversarial[indices[is_selected]] = inputs[is_selected]
        best_objective[indices[is_selected]] = objective[is_selected]

    for targets in (*rank_targets(surrogate, x, y), None, None):
        attack_examples(targets)
    return adversarial
