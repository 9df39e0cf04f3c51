"""An audit with static shapes: few model calls, batch sizes and waits, and the same figure."""

import pytest
import torch
from support.fake_gpu import use_fake_gpu
from support.models import build_linear_task, build_problem, compute_linear_distances
from torch import nn

import casemate as cm
from casemate.attacks.gradient.annealed_pgd import AnnealedPgd
from casemate.models.execution.chunking import Chunker
from casemate.runtime.device import CPU, copy_to_host

BATCH_SIZES = []


class RecordingNet(nn.Sequential):
    def forward(self, x):
        BATCH_SIZES.append(len(x))
        return super().forward(x)


def build_relu_task(count):
    torch.manual_seed(0)
    model, x = (
        RecordingNet(nn.Linear(400, 32), nn.ReLU(), nn.Linear(32, 10)),
        torch.rand(count, 400),
    )
    return model.eval(), x, model(x).argmax(1)


def record_audit(count, **options):
    model, x, y = build_relu_task(count)
    BATCH_SIZES.clear()
    return cm.audit(model, (x, y), cm.Linf(0.005), **options), list(BATCH_SIZES)


def test_large_batch_size_gives_few_calls_in_few_sizes_and_the_same_figure():
    (report, sizes), (chunked, _) = (record_audit(1000, batch_size=size) for size in (4096, 100))
    assert len(sizes) <= 250 and len(set(sizes)) <= 8
    assert 0.1 < report.robust_accuracy < 0.9
    assert (report.robust != chunked.robust).sum() <= 2


def test_groups_share_model_calls():
    (_, few), (report, many) = (record_audit(count, batch_size=4096) for count in (1000, 10_000))
    assert len(many) <= 4 * len(few) and max(many) == 4096
    assert len(report.robust) == 10_000


def test_audit_rarely_waits_for_the_device():
    with use_fake_gpu() as mode:
        record_audit(1000, device="cuda", batch_size=4096)
    assert 0 < mode.sync_count <= 60


@pytest.mark.parametrize(("threat", "p"), [(cm.Linf, torch.inf), (cm.L2, 2), (cm.L1, 1)])
def test_merged_groups_match_the_closed_form_and_resume(threat, p, tmp_path):
    model, x, y = build_linear_task((40,), classes=5, count=2501)
    distances = compute_linear_distances(model, x, y, p)
    ordered = distances.sort().values[1000:1500]
    widest = ordered.diff().argmax()
    eps = float(ordered[widest : widest + 2].mean())
    merged = cm.audit(model, (x, y), threat(eps), batch_size=4096, out=tmp_path)
    assert torch.equal(merged.robust, distances > eps)
    resumed = cm.audit(model, (x, y), threat(eps), out=tmp_path)
    assert torch.equal(resumed.adversarial, merged.adversarial)
    assert resumed.outcome.stages == merged.outcome.stages


@pytest.mark.parametrize("row_count", [1, 3, 9, 65, 300, 1100, 2048, 5000])
def test_map_padded_returns_each_row_once(row_count):
    values, sizes = torch.arange(row_count), []

    def select_rows(rows):
        sizes.append(len(values[rows]))
        return [values[rows]]

    (result,) = Chunker(4096, has_static_shapes=True).map_padded(row_count, select_rows, CPU)
    assert torch.equal(result, values)
    assert set(sizes) <= {1, 2, 8, 64, 256, 512, 1024, 4096}


@pytest.mark.parametrize("threat", [cm.Linf(0.05), cm.L2(0.2)], ids=str)
def test_stacked_runs_equal_separate_runs(threat):
    problem = build_problem(*build_relu_task(6), threat)
    start = problem.region.sample(problem.random)
    model = problem.model.calibrate_smoothing(problem.region.batch, problem.region.render(start))
    problem = problem.replace_model(model.replace_chunk_size(4))
    runs = [AnnealedPgd(8, 0.5, 2.0), AnnealedPgd(8, 4.0, 0.5, initial_radius_factor=2.0)]
    best, losses = AnnealedPgd.stack(runs, [6, 6]).run(problem.repeat(2), start.repeat(2, 1))
    separate = [run.run(problem, start) for run in runs]
    torch.testing.assert_close(best.point, torch.cat([each.point for each, _ in separate]))
    torch.testing.assert_close(losses, torch.cat([each for _, each in separate]))
    assert problem.repeat(2).region.contains(best.point).all()


def test_copy_to_host_keeps_values_and_types_with_one_wait():
    tensors = (
        torch.tensor([True, False, True]),
        torch.rand(3, 2).T,
        torch.tensor(7),
        torch.empty(0, 4),
    )
    with use_fake_gpu() as mode:
        copies = copy_to_host(*(tensor.cuda() for tensor in tensors))
    assert mode.sync_count == 1
    torch.testing.assert_close(copies, list(tensors))
