import pytest
import torch
from support.models import build_image_task
from support.training import build_linear_net, build_session, build_small_net, generate_blobs
from torch.nn.functional import cross_entropy

import casemate as cm
from casemate.data.reading import DEFAULT_DATA, read_splits
from casemate.methods import EAt, Msd, PgdAt
from casemate.methods.threat_specific.unions import find_extreme_members

UNION = cm.Linf(0.03) | cm.L2(0.2) | cm.L1(0.6)


def perturb_batch(model, method, threat=UNION, classes=3):
    session, batch = build_session(model, *generate_blobs(30, classes=classes), method, threat)
    return batch, session.method.perturb(session, batch)


def test_msd_stays_in_one_of_the_balls_and_uses_several():
    model, x, y = build_image_task()
    union = cm.Linf(0.03) | cm.L2(0.33) | cm.L1(1.5)
    session, batch = build_session(model, x, y, Msd(), union)
    point = session.method.perturb(session, batch).x
    is_inside = torch.stack([member.around(batch).contains(point) for member in union.members])
    assert is_inside.any(0).all()
    assert not is_inside.all(1).any()


@pytest.mark.parametrize("threat", UNION.members[:2], ids=str)
def test_msd_in_one_norm_is_pgd(threat):
    model = build_linear_net(classes=2)
    plain = PgdAt(steps=3, step_size=0.2, random_start=False)
    msd, pgd = (
        perturb_batch(model, m, threat, 2)[1].x for m in (Msd(steps=3, step_size=0.2), plain)
    )
    torch.testing.assert_close(msd, pgd)


def test_msd_takes_one_gradient_a_step_and_the_baselines_one_for_each_threat():
    for combine, gradients in {"steepest": 4, "max": 12, "average": 12}.items():
        session, batch = build_session(
            build_small_net(), *generate_blobs(10), Msd(combine=combine, steps=4), UNION
        )
        session.method.step(session, batch)
        assert (session.model.passes.backward, session.updates) == (10 * gradients, 1)


def test_msd_max_selects_the_worst_of_the_attacks_that_average_uses():
    model = build_linear_net()
    batch, worst = perturb_batch(model, Msd(combine="max"))
    _, versions = perturb_batch(model, Msd(combine="average"))
    for member, part in zip(UNION.members, versions.x.chunk(3), strict=True):
        assert member.around(batch).contains(part).all()
    losses = cross_entropy(model(versions.x), versions.targets, reduction="none").view(3, -1)
    highest = cross_entropy(model(worst.x), batch.targets, reduction="none")
    torch.testing.assert_close(highest, losses.amax(0))


def test_msd_rejects_a_threat_that_is_not_a_ball():
    with pytest.raises(cm.CasemateError, match="msd cannot train against this threat"):
        cm.harden("mlp", generate_blobs(60), "linf:0.03,patch:2", method="msd", epochs=1)


def test_e_at_attacks_once_per_batch_and_favours_the_less_robust_norm():
    model, x, y = build_image_task()
    session, batch = build_session(model, x, y, EAt(steps=2), cm.Linf(0.3) | cm.L1(0.01))
    method = session.method
    for session.step in range(10):
        method.perturb(session, batch)
    assert session.model.passes.backward == 10 * 2 * len(batch)
    draws = [method.sample_threat_index(session) for session.step in range(16, 316)]
    assert 0 < draws.count(1) < draws.count(0) / 2


def test_e_at_leaves_out_only_an_l2_ball_that_the_others_cover():
    assert find_extreme_members(cm.Linf(8 / 255) | cm.L2(0.5) | cm.L1(12)) == [0, 2]
    assert find_extreme_members(cm.Linf(8 / 255) | cm.L2(1) | cm.L1(12)) == [0, 1, 2]
    assert find_extreme_members(cm.Linf(8 / 255) | cm.L2(0.1)) == [0, 1]


@pytest.mark.parametrize("threat", [cm.Flow(0.15), cm.Patch(4)], ids=str)
@pytest.mark.slow
def test_pgd_at_improves_robustness_to_flow_and_patch_threats(threat):
    examples = read_splits(DEFAULT_DATA).train
    batch = examples.take(torch.arange(1500))
    x, y = torch.nn.functional.avg_pool2d(batch.x, 2), batch.targets
    robust = []
    for method in ("standard", PgdAt(steps=4)):
        model = cm.harden("cnn", (x[:1200], y[:1200]), threat, method=method, epochs=3).model
        attacked = cm.attack(model, x[1200:], y[1200:], threat, steps=10)
        robust.append((model(attacked).argmax(1) == y[1200:]).float().mean())
    assert robust[1] > robust[0] + 0.1
