"""Audits on two processes, against the same call in one."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.models import WrappedNet, build_image_task, build_linear_task, compute_linear_distances
from support.speech import build_recogniser, write_sentences
from support.training import generate_blobs

import casemate as cm
from benchmarks.common.cases import load_cases
from casemate.cli import main
from casemate.evaluation import audit as audit_module
from casemate.evaluation import group as group_module
from casemate.evaluation.sharding import plan_shards
from casemate.workflows.audit.utterance import UtteranceAttack

EPS = 0.01


def run_audit(task, threat=f"linf:{EPS}", group_size=1000, failing_index=None, **options):
    """Return the report's record and inputs, and the indices that this process attacked."""
    model, x, y = task if isinstance(task, tuple) else build_linear_task(count=task)
    attacked = []

    def record_indices(model, batch, *arguments, **keywords):
        if failing_index in batch.index.tolist():
            raise ZeroDivisionError
        attacked.extend(batch.index.tolist())
        return group_module.audit_group(model, batch, *arguments, **keywords)

    with (
        mock.patch.object(group_module, "MAX_GROUP_SIZE", group_size),
        mock.patch.object(audit_module, "audit_group", record_indices),
    ):
        report = cm.audit(model, (x, y), threat, **options)
    record = json.dumps(asdict(report._get_full_record()), default=str)
    curve = [(point.factor, round(point.accuracy, 5)) for point in report.outcome.curve]
    findings = [finding.id for finding in report.findings]
    result = {"record": record, "attacked": attacked, "findings": findings, "curve": curve}
    return result | {"robust": report.robust.tolist(), "inputs": report.adversarial.tolist()}


def assert_same_report(results):
    """Return the report, which both processes must share."""
    first, second = ({k: v for k, v in each.items() if k != "attacked"} for each in results)
    assert first == second
    return first


def compute_exact_verdicts(count):
    return (compute_linear_distances(*build_linear_task(count=count), torch.inf) > EPS).tolist()


@pytest.mark.parametrize("processes", [1, 2, 3, 8])
@pytest.mark.parametrize("count", [1, 63, 64, 1000, 2001, 10000])
def test_plan_shards_assigns_each_example_once(count, processes):
    groups = [torch.arange(count)[first :: -(-count // 1000)] for first in range(-(-count // 1000))]
    plan = plan_shards(groups, processes)
    shards = [shard for each in plan for shard in each]
    assert torch.equal(torch.cat([p.indices for p in shards]).sort().values, torch.arange(count))
    assert (
        len({p.name for p in shards}) == len(shards) and max(len(p.indices) for p in shards) <= 1000
    )
    assert all(len(each) == processes for each in plan) or count < 1000


@pytest.mark.parametrize(
    ("count", "group_size", "shard_sizes"),
    [(70, 1000, [35, 35]), (20, 1000, [20, 0]), (60, 20, [40, 20])],
)
def test_sharded_audit_matches_the_closed_form(process_pair, count, group_size, shard_sizes):
    results = process_pair.run(run_audit, count, group_size=group_size, curve=True)
    assert [len(each["attacked"]) for each in results] == shard_sizes
    report = assert_same_report(results)
    assert report["robust"] == compute_exact_verdicts(count) and report["findings"] == []
    assert report["curve"] == run_audit(count, group_size=group_size, curve=True)["curve"] != []


def test_sharded_audit_of_whole_groups_finds_the_same_inputs(process_pair):
    options = {
        "task": build_image_task(),
        "threat": "linf:0.03",
        "group_size": 30,
        "effort": "quick",
    }
    sharded, single = (
        assert_same_report(process_pair.run(run_audit, **options)),
        run_audit(**options),
    )
    assert sharded["inputs"] == single["inputs"] and 0 < sum(sharded["robust"]) < 60


def test_sharded_audit_is_as_strong_on_a_robust_model(process_pair, external_data_directory):
    (case,) = load_cases(external_data_directory, ["mnist_fgsm"])
    options = {"task": (case.model, case.x[:128].clone(), case.y[:128]), "threat": case.threat}
    sharded, single = (
        assert_same_report(process_pair.run(run_audit, **options)),
        run_audit(**options),
    )
    verdicts = json.loads((external_data_directory / "autoattack.json").read_text())
    autoattack_count = sum(map(int, verdicts["mnist_fgsm"]["mask"][:128]))
    # One example is broken on about half of the seeds, whether sharded or not.
    assert 0 < sum(sharded["robust"]) <= min(sum(single["robust"]) + 1, autoattack_count)
    assert sharded["findings"] == single["findings"]


def audit_with_rounding():
    model, x, y = build_linear_task(count=64)
    rounded = WrappedNet(model, before=lambda x: (x * 255).round() / 255)
    return run_audit((rounded, x, y), effort="quick")


def audit_with_detector():
    model, x, y = build_linear_task(count=264)
    pipeline = cm.Pipeline(model, detect=["feature-squeeze"]).fit(
        (x[64:], y[64:]), calibration=(x[64:], y[64:])
    )
    return run_audit((pipeline, x[:64], y[:64]), effort="quick")


def test_sharded_audit_has_the_findings_of_one_process(process_pair):
    assert (
        assert_same_report(process_pair.run(audit_with_rounding))["findings"]
        == audit_with_rounding()["findings"]
        != []
    )


@pytest.mark.slow
def test_sharded_audit_gives_both_processes_the_detection_results(process_pair):
    detection = json.loads(assert_same_report(process_pair.run(audit_with_detector))["record"])[
        "detection"
    ]
    assert (
        detection["false_alarms"]
        == json.loads(audit_with_detector()["record"])["detection"]["false_alarms"]
    )


def audit_with_one_timeout():
    return run_audit(64, curve=True, budget=[None, 0][dist.get_rank()])


def test_sharded_audit_is_cut_short_if_one_process_times_out(process_pair):
    report = assert_same_report(process_pair.run(audit_with_one_timeout))
    assert "cut-short" in report["findings"] and not any(report["robust"][1::2])


def test_sharded_audit_resumes_from_the_main_process_directory(process_pair):
    options = {"group_size": 64, "out": "resumed"}
    errors = process_pair.collect_errors(run_audit, 192, failing_index=5, **options)
    assert [type(error) for error in errors] == [cm.CasemateError, ZeroDivisionError]
    results = process_pair.run(run_audit, 192, **options)
    assert [len(each["attacked"]) for each in results] == [32, 32]
    assert assert_same_report(results)["robust"] == compute_exact_verdicts(192)
    assert [each["attacked"] for each in process_pair.run(run_audit, 192, **options)] == [[], []]
    assert cm.Report.load(
        process_pair.working_directories[0] / "resumed"
    ).robust.tolist() == compute_exact_verdicts(192)
    assert not (process_pair.working_directories[1] / "resumed").exists()


def audit_different_models():
    cm.audit(build_linear_task(seed=dist.get_rank())[0], build_linear_task()[1:], "linf:0.01")


def test_sharded_audit_rejects_different_models(process_pair):
    assert all(
        "differ in their model" in str(e)
        for e in process_pair.collect_errors(audit_different_models)
    )


def audit_without_sharding():
    return run_audit(64, shard=False)["attacked"] if dist.get_rank() else None


def test_audit_without_sharding_runs_in_one_process(process_pair):
    assert process_pair.run(audit_without_sharding) == [None, list(range(64))]


def run_command(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        return main([str(argument) for argument in arguments]), out.getvalue(), err.getvalue()


def test_commands_print_write_and_gate_once(process_pair, tmp_path):
    x, y = generate_blobs(90)
    np.savez(data := tmp_path / "blobs.npz", x=x, y=y)
    harden = "harden", "--model", "mlp", "--data", data, "--threat", "linf:0.1", "--epochs", 2
    harden += "--method", "fast", "--audit.effort", "quick", "--out", "run"
    (status, printed, _), silent = process_pair.run(run_command, *harden)
    assert status == 0 and printed.count("Report: ") == 1 and silent == (0, "", "")
    assert [(directory / "run").exists() for directory in process_pair.working_directories] == [
        True,
        False,
    ]

    audit = "--effort", "quick", "--threat", "linf:0.5", "--fail-under", 0.5
    first, second = process_pair.run(
        run_command, "audit", process_pair.working_directories[0] / "run", *audit
    )
    assert first[0] == 1 and "is below 0.5" in first[2] and second == (1, "", "")

    first, second = process_pair.run(run_command, "audit", "run", *audit)
    assert (first[0], second[0]) == (2, 2) and "In process 1:" in first[2]


def run_speech_audit(data, out=None):
    run_attack, model = UtteranceAttack.run, build_recogniser(is_quantised=True)
    with mock.patch.object(UtteranceAttack, "run", autospec=True, side_effect=run_attack) as spy:
        report = cm.audit_speech(model, data, attack="pgd", out=out)
    attacked = [int(call.args[1]) for call in spy.call_args_list]
    return {"attacked": attacked, "clips": report.clips, "findings": report.findings}


def test_audit_speech_is_sharded_and_resumes(process_pair, tmp_path):
    data = write_sentences(tmp_path / "sentences")
    single = run_speech_audit(data, tmp_path / "single")
    for expected in ([[0], [1]], [[], []]):
        results = process_pair.run(run_speech_audit, data, "speech")
        assert [result["attacked"] for result in results] == expected
        report = assert_same_report(results)
        assert report["clips"] == single["clips"] and report["findings"] == single["findings"] != []
    main_output, other_output = (path / "speech" for path in process_pair.working_directories)
    assert len(list(main_output.glob("*.wav"))) == 4 and not other_output.exists()
