"""Indicators of attack failure, with their thresholds and findings."""

from dataclasses import dataclass, field

from casemate.evaluation.result import Finding, Severity

SEARCH_REMEDY = "Leave out `attack`, to use the default search."


@dataclass(frozen=True)
class DiagnosticRule:
    """Triggers if at least `min_count` examples, and `min_fraction` of those tested, match.

    With `is_conclusive`, it also triggers if fewer were tested and all of them match.
    """

    message: str
    remedy: str = "Look for a step that masks the model's gradient, and audit again without it."
    min_count: int = 2
    min_fraction: float = 0.01
    severity: Severity = "critical"
    is_conclusive: bool = False


RULES = {
    "one-step-wins": DiagnosticRule("One gradient step broke {examples} that many steps had not."),
    "black-box-wins": DiagnosticRule(
        "A black-box attack beat the gradient-based search on {examples}."
    ),
    "black-box-refines": DiagnosticRule(
        "Black-box queries broke {examples} that resisted every surrogate.",
        min_count=3,
        min_fraction=0.25,
    ),
    "surrogate-mismatch": DiagnosticRule(
        "Only inner logits gave a useful gradient, and fooling them did not fool the model on "
        "{examples}.",
        min_fraction=0.25,
    ),
    "partial-gradient": DiagnosticRule(
        "Finite differences on {count} examples show that code outside torch has a gradient that "
        "no surrogate captures.",
        "Write that code in torch, or declare its gradient as a Stage.",
        min_count=1,
    ),
    "opaque-decision": DiagnosticRule(
        "The model's decision differed from every set of logits that has a gradient on "
        "{examples}, so code outside torch makes it.",
        "Write that code in torch, or audit it on its own, by its scores.",
        min_count=3,
        min_fraction=0.03,
    ),
    "batch-dependence": DiagnosticRule(
        "The scores of {examples} depend on the other rows of the batch, so the figure varies "
        "with the batch size.",
        "Make each prediction depend on its own input alone: give batch norm running statistics.",
        min_count=3,
    ),
    "random-wins": DiagnosticRule(
        "Random noise beat the attack on {examples}.", is_conclusive=True
    ),
    "unbounded-fails": DiagnosticRule(
        "With no limit on the perturbation, the attack still failed on {examples}."
    ),
    "flat-curve": DiagnosticRule(
        "A 16 times larger epsilon did not raise the margin on {examples}.", min_fraction=0.5
    ),
    "unavailable-gradients": DiagnosticRule(
        "No usable gradient was found for {examples}, so gradient-based attacks are ineffective.",
        min_count=1,
        min_fraction=0.25,
    ),
    "opaque-detector": DiagnosticRule(
        "A detector gave no gradient, so for {count} examples that only rejection protects, "
        "the figure rests on queries alone.",
        "Write its score in differentiable torch operations, or give it a smooth surrogate.",
        min_count=1,
    ),
    "unstable-loss": DiagnosticRule(
        "A perturbation of 1% of epsilon changed the margin by over 10% on {examples}.",
        min_fraction=0.5,
    ),
    "transfer-failure": DiagnosticRule(
        "Inputs that fooled the surrogate did not fool the deployed model on {examples}.",
        "Make the model behave the same with and without gradients, whatever else is in the batch.",
    ),
    "silent-success": DiagnosticRule(
        "The attack queried an adversarial input but did not return it on {examples}.",
        SEARCH_REMEDY,
    ),
    "incomplete-optimization": DiagnosticRule(
        "The attack was still making progress when it stopped on {examples}.",
        "Audit again with more effort, or give the attack more steps.",
        severity="warning",
    ),
    "weak-attack": DiagnosticRule(
        "A short search broke {examples} that the chosen attack had not.",
        SEARCH_REMEDY,
        is_conclusive=True,
    ),
    "nondifferentiable-step": DiagnosticRule(
        "The recogniser rounds, clamps or detaches a value that depends on its input, so the "
        "gradient that the attack followed may be incomplete for {examples}.",
        min_count=1,
    ),
    "label-leaking": DiagnosticRule(
        "One gradient step raised the number of correct predictions by {count} on {total} "
        "examples: the model has learnt to read the label from such steps.",
        "Train with random starts or several steps, and trust no one-step figure for this model.",
        min_count=3,
        severity="warning",
    ),
    "binarization": DiagnosticRule(
        "The attack missed an adversarial input planted for it on {examples}.", min_fraction=0.1
    ),
}


@dataclass
class Diagnostics:
    """For each rule, how many examples matched it and how many were tested.

    Attributes:
        includes_model_checks: Whether to run the model-level checks, needed once per audit.
    """

    counts: dict[str, list[int]] = field(default_factory=dict)
    includes_model_checks: bool = False

    @property
    def has_model_checks(self) -> bool:
        return bool({"unbounded-fails", "label-leaking"} & self.counts.keys())

    def record_count(self, rule_id: str, count: int, total: int) -> None:
        sums = self.counts.setdefault(rule_id, [0, 0])
        sums[0] += count
        sums[1] += total

    def merge(self, other: "Diagnostics") -> None:
        for rule_id, (count, total) in other.counts.items():
            self.record_count(rule_id, count, total)

    def is_triggered(self, rule_id: str) -> bool:
        rule, (count, total) = RULES[rule_id], self.counts.get(rule_id, (0, 0))
        is_unanimous = rule.is_conclusive and count == total > 0
        return is_unanimous or count >= max(rule.min_count, rule.min_fraction * total)

    def list_findings(self) -> list[Finding]:
        findings = []
        for rule_id in filter(self.is_triggered, RULES):
            rule, (count, total) = RULES[rule_id], self.counts[rule_id]
            examples = f"{count} of {total} examples"
            message = rule.message.format(examples=examples, count=count, total=total)
            findings.append(Finding(rule_id, rule.severity, message, rule.remedy))
        return findings
