"""The prose of a report: its terminal summary, and the sentences that its page shares."""

import math

from casemate.reports.audit import analysis
from casemate.reports.audit.analysis import compute_balanced_accuracy, has_imbalanced_classes
from casemate.reports.audit.record import AuditRecord, BaselineRecord, DetectionRecord
from casemate.reports.rendering import formatting, terminal
from casemate.reports.rendering.formatting import format_count, format_interval, format_percent

COLUMNS = ("Clean", "Under attack", "95% interval")
MAX_LISTED_CLASSES = 20


def format_summary(record: AuditRecord) -> str:
    """Format `record` as plain text for a terminal."""
    return terminal.join_blocks(
        terminal.wrap_paragraph(record.title),
        terminal.wrap_paragraph(f"{format_headline(record)} {describe_scope(record)}"),
        terminal.wrap_paragraph(formatting.describe_duplicates(record.clean)),
        terminal.format_table(_build_table(record)),
        *(_format_class_recalls(record) if has_imbalanced_classes(record) else ()),
        terminal.format_labelled(_list_facts(record).items()),
        terminal.format_findings(record.findings),
    )


def _format_accuracies(row: BaselineRecord | analysis.AccuracyRow) -> list[str]:
    percentages = (format_percent(accuracy.value) for accuracy in (row.clean, row.robust))
    return [*percentages, format_interval(row.robust)]


def _build_table(record: AuditRecord) -> list[list[str]]:
    table = [["", *COLUMNS, ""]]
    for model in list_compared_models(record):
        table.append([model.name, *_format_accuracies(model), format_caveats(model, record)])
    alternatives = analysis.compute_alternative_accuracies(record).values()
    return table + [[f"  {row.name}", *_format_accuracies(row), ""] for row in alternatives]


def _format_class_recalls(record: AuditRecord) -> list[str]:
    recalls = analysis.rank_classes(record)
    rows = [
        [row.name, *_format_accuracies(row), format_count(row.clean.total, "example")]
        for row in recalls[:MAX_LISTED_CLASSES]
    ]
    omitted_count = len(recalls) - len(rows)
    return [
        terminal.wrap_paragraph(describe_imbalance(record)),
        terminal.format_table([["Recall", *COLUMNS, ""], *rows]),
        f"The page has {format_count(omitted_count, 'stronger class')}." * bool(omitted_count),
    ]


def _list_facts(record: AuditRecord) -> dict[str, str]:
    threat, search = record.threat, record.search
    facts = {"Threat": f"{threat.name}, {threat.knowledge}. {threat.description}"}
    facts["Inputs"] = describe_input_size(record)
    if detection := record.detection:
        counts = ", ".join(f"{r.detector} {r.clean:,}" for r in detection.refusals)
        by_detector = f" Refusals by detector: {counts}." if len(detection.refusals) > 1 else ""
        facts["Alarms"] = describe_false_positives(detection) + by_detector
        if text := f"{describe_auc(detection)} {describe_detection_rate(detection)}".strip():
            facts["Detection"] = text
    # The default curve has both factors, and is left to the page's chart.
    if record.curve and not {0, 1} <= {point.factor for point in record.curve}:
        points = (f"{format_percent(point.accuracy)} at {point.threat}" for point in record.curve)
        facts["Curve"] = f"{', '.join(points)}."
    median = analysis.compute_median_distance(record)
    if median is not None and math.isfinite(median):
        size = formatting.format_distance(median, threat.eps)
        facts["Distance"] = f"The smallest change found to fool the model has a median of {size}."
    if training := record.training:
        events = "".join(f" Epoch {event.epoch}: {event.message}" for event in training.events)
        seconds = sum(epoch.seconds for epoch in training.epochs)
        facts["Training"] = (
            f"{' + '.join([training.method, *training.addons])}, "
            f"{format_count(len(training.epochs), 'epoch')} on "
            f"{format_count(training.examples, 'example')}, in "
            f"{formatting.format_duration(seconds)}.{events}"
        )
    facts["Audit"] = (
        f"{formatting.format_duration(search.seconds)} on {search.device}; "
        f"{search.forward_passes:,} forward and {search.backward_passes:,} backward passes; "
        f"seed {search.seed}."
    )
    return facts


_USELESS_MODEL_FINDINGS = {"missed-class", "near-chance", "always-suspicious"}
_KNOWLEDGE_DESCRIPTIONS = {
    "white-box": "The attacker knows the whole model, with its weights and any defences.",
    "scores": "The attacker can query the model and see its scores, but not its weights.",
    "labels": "The attacker can query the model and see only its decisions.",
    "transfer": "The attacker cannot query the model, and prepares inputs on another one.",
}


def format_headline(record: AuditRecord) -> str:
    """State the clean and robust accuracy of `record`, and how far they can be trusted."""
    clean, robust = format_percent(record.clean.value), format_percent(record.robust.value)
    opening = f"model is right on {clean} of {format_count(record.clean.total, 'clean example')}"
    opening += ", with false alarms counted as errors," if record.detection else ""
    attack = "attack" if record.search.attack == "search" else f"the {record.search.attack} attack"
    critical = {finding.id for finding in record.findings if finding.severity == "critical"}
    claim = f"{opening} and on {robust} under {attack}"
    if is_timed_out(record):
        caveat = (
            "the time budget ran out. Examples that were not attacked count as broken, so the "
            "true figure may be higher or lower"
        )
    elif critical and critical <= _USELESS_MODEL_FINDINGS:
        caveat = "it does not tell every class from the others even on clean inputs"
    elif critical:
        caveat = "that is only an upper bound, and the true figure may be far lower"
    elif record.robust.count == 0:
        return f"The {opening} and on none of them under {attack}."
    else:
        return f"The {claim}, which is an upper bound: a stronger attack could lower it."
    return f"This result is unreliable: the {claim}, but {caveat}."


def is_timed_out(record: AuditRecord) -> bool:
    """Return whether the audit in `record` ran out of its time budget."""
    return any(finding.id == "cut-short" for finding in record.findings)


def describe_imbalance(record: AuditRecord) -> str:
    """State the balanced accuracy of `record`; empty unless its classes are imbalanced."""
    if not has_imbalanced_classes(record):
        return ""
    clean, robust = map(format_percent, compute_balanced_accuracy(record))
    return (
        "The classes are imbalanced. Balanced accuracy, the mean of each class's recall, is "
        f"{clean} clean and {robust} under attack."
    )


def describe_scope(record: AuditRecord) -> str:
    """Describe the examples that `record` excludes; empty if the threat applies to all."""
    if untested_count := sum(record.examples.untested or ()):
        examples = format_count(untested_count, "correct example")
        return f"The accuracy under attack leaves out {examples} that the attacker cannot change."
    if not record.left_out:
        return ""
    clean, excluded_accuracy = record.clean, record.left_out_correct / record.left_out
    overall = (record.left_out_correct + clean.count) / (record.left_out + clean.total)
    return (
        "Those are the examples that this threat applies to. The data has "
        f"{format_count(record.left_out, 'other example')}, left out as no attacker would change "
        f"them. The model is right on {format_percent(excluded_accuracy)} of the others, and "
        f"on {format_percent(overall)} of both kinds together."
    )


def describe_false_positives(detection: DetectionRecord) -> str:
    """State the measured and the calibrated false-positive rate of `detection`."""
    measured = detection.false_alarms
    return (
        f"{format_percent(measured.value)} of the clean inputs are refused "
        f"({format_interval(measured)}), and count as errors. The thresholds were set for "
        f"{format_percent(detection.chosen)}, on "
        f"{format_count(detection.calibrated_on, 'other example')}."
    )


def describe_auc(detection: DetectionRecord) -> str:
    """State the areas under the ROC curves of `detection`; empty if it has no curves."""
    attackers = {
        "an attacker who knows the detectors": detection.adaptive,
        "one who does not (non-adaptive)": detection.unaware,
    }
    if not detection.adaptive:
        attackers = {"an attacker unaware of the detectors (non-adaptive)": detection.unaware}
    areas = [
        f"{roc.area:.2f} against {attacker}, on {format_count(roc.examples, 'example')}"
        for attacker, roc in attackers.items()
        if roc
    ]
    return f"The area under the ROC curve is {'; and '.join(areas)}." if areas else ""


def describe_detection_rate(detection: DetectionRecord) -> str:
    """State the accuracy that papers on detectors report; empty if `detection` has none."""
    if detection.unbeaten is None:
        return ""
    return (
        f"Papers on detectors would report {format_percent(detection.unbeaten.value)}: the "
        "examples for which no input was misclassified and accepted. That figure rewards refusing "
        "clean inputs."
    )


def describe_knowledge(record: AuditRecord) -> str:
    """Describe what the attacker in `record` knows about the model."""
    return _KNOWLEDGE_DESCRIPTIONS.get(record.threat.knowledge, record.threat.knowledge)


def describe_input_size(record: AuditRecord) -> str:
    """Describe the inputs of `record`, as the same ε means something else at another size."""
    shape = record.inputs.shape
    if record.inputs.kind == "text":
        return "The attacker edits the text that the model is given."
    if record.inputs.kind == "image":
        colour = "greyscale" if shape[0] == 1 else "colour"
        inputs = f"{colour} images of {shape[2]} × {shape[1]} pixels"
    elif rate := record.inputs.rate:
        inputs = f"mono recordings at {rate / 1000:g} kHz"
    else:
        inputs = f"inputs of {' × '.join(map(str, shape or [1]))} values"
    return f"The budget applies to {inputs}, as the model is given them."


def list_compared_models(record: AuditRecord) -> list[BaselineRecord]:
    """List the baselines of `record`, followed by the audited model."""
    return [*record.baselines, record.as_baseline("This model")]


def format_caveats(other: BaselineRecord, record: AuditRecord) -> str:
    """List the reasons why the baseline `other` is not directly comparable with `record`."""
    search = record.search
    reasons = {
        "unreliable": not other.reliable,
        f"under {other.threat.name}": other.threat.name != record.threat.name,
        f"{other.threat.knowledge} attacker": other.threat.knowledge != record.threat.knowledge,
        f"attack: {other.attack}": other.attack != search.attack,
        f"{other.effort} effort": other.effort != search.effort,
        f"on {format_count(other.clean.total, 'example')}": other.clean.total != record.clean.total,
    }
    return ", ".join(reason for reason, applies in reasons.items() if applies)
