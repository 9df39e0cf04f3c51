"""The peer libraries' equivalents of each Casemate attack, with equal step counts."""

from collections.abc import Callable
from math import inf
from typing import Any

import art.attacks.evasion as art
import foolbox.attacks as fb
import torchattacks as ta

from benchmarks.baselines.peer_adapters import (
    AttackRunner,
    PeerAttackTask,
    adv,
    build_art_patch_runner,
    build_matched_autoattack,
    build_min_l2_runner,
    from_adv_lib,
    from_art,
    from_foolbox,
    from_torchattacks,
)
from casemate import attacks as ours
from casemate.registry import get_registered_id

PeerRunners = dict[str, AttackRunner]

PEER_NORM_NAMES = {inf: "Linf", 2: "L2", 1: "L1"}
# The peers' defaults for C&W suit thousands of steps; these suit a short run better.
CW_WEIGHT, CW_LEARNING_RATE = 1.0, 0.1


def build_peer_runners(
    attack: ours.Attack, p: float, eps: float | None, task: PeerAttackTask
) -> PeerRunners:
    """Return the peers' runners for `attack`, if any. `eps` is None for a minimum-norm attack."""
    builder = PEER_BUILDERS.get(get_registered_id(attack))
    return builder(attack, p, eps, task) if builder else {}


def _build_fgsm(attack: ours.Fgsm, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    peers = {
        "ART": from_art(art.FastGradientMethod, eps=eps, targeted=task.target is not None),
        "torchattacks": from_torchattacks(ta.FGSM, eps=eps),
    }
    return peers | ({"Foolbox": from_foolbox(fb.FGSM(), eps)} if task.target is None else {})


def _build_r_fgsm(attack: ours.RFgsm, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    return {"torchattacks": from_torchattacks(ta.RFGSM, eps=eps, alpha=eps / 2, steps=1)}


def _build_fixed_step(attack: Any, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    steps, fraction = attack.steps, attack.step_size
    art_options = {"eps": eps, "eps_step": fraction * eps, "max_iter": steps}
    if isinstance(attack, ours.Pgd):
        art_options |= {"norm": p, "num_random_init": 1}
    art_attack, ta_attack, fb_attack = {
        (ours.Bim, inf): (art.BasicIterativeMethod, ta.BIM, fb.LinfBasicIterativeAttack),
        (ours.IterLl, inf): (art.BasicIterativeMethod, ta.BIM, fb.LinfBasicIterativeAttack),
        (ours.MiFgsm, inf): (
            art.MomentumIterativeMethod,
            ta.MIFGSM,
            fb.LinfMomentumIterativeFastGradientMethod,
        ),
        (ours.Pgd, inf): (art.ProjectedGradientDescent, ta.PGD, fb.LinfPGD),
        (ours.Pgd, 2): (art.ProjectedGradientDescent, ta.PGDL2, fb.L2PGD),
        (ours.Pgd, 1): (art.ProjectedGradientDescent, None, fb.SparseL1DescentAttack),
    }[type(attack), p]
    peers = {"ART": from_art(art_attack, targeted=task.target is not None, **art_options)}
    if ta_attack:
        peers["torchattacks"] = from_torchattacks(
            ta_attack, eps=eps, alpha=fraction * eps, steps=steps
        )
    peers["Foolbox"] = from_foolbox(fb_attack(rel_stepsize=fraction, steps=steps), eps)
    if p == inf and type(attack) in (ours.Bim, ours.Pgd):
        start = {"random_init": isinstance(attack, ours.Pgd), "relative_step_size": fraction}
        peers["adv-lib"] = from_adv_lib(adv.pgd_linf, ε=eps, steps=steps, **start)
    return peers


def _build_apgd(attack: ours.ApgdCe, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    steps, loss = attack.steps, attack.loss
    art_loss = "cross_entropy" if loss == "ce" else "difference_logits_ratio"
    art_options = {
        "eps_step": 2 * eps,
        "nb_random_init": 1,
        "loss_type": art_loss,
        "max_iter": steps,
    }
    return {
        "ART": from_art(art.AutoProjectedGradientDescent, norm=p, eps=eps, **art_options),
        "torchattacks": from_torchattacks(
            ta.APGD, norm=PEER_NORM_NAMES[p], eps=eps, steps=steps, loss=loss
        ),
        "adv-lib": from_adv_lib(adv.apgd, eps=eps, norm=p, n_iter=steps, loss_function=loss),
    }


def _build_apgd_t(attack: ours.ApgdT, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    steps, targets = attack.steps, attack.targets
    adv_options = {"norm": p, "n_iter": steps, "num_targets": targets}
    return {
        "torchattacks": from_torchattacks(ta.APGDT, eps=eps, steps=steps, n_classes=targets + 1),
        "adv-lib": from_adv_lib(adv.apgd_targeted, eps=eps, **adv_options),
    }


def _build_apgd_l1(attack: ours.ApgdL1, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    adv_options = {"n_iter": attack.steps, "loss_function": "ce", "use_large_reps": True}
    return {"adv-lib": from_adv_lib(adv.apgd, eps=eps, norm=p, **adv_options)}


def _build_autoattack(
    attack: ours.AutoAttack, p: float, eps: float, task: PeerAttackTask
) -> PeerRunners:
    # ART's AutoAttack runs another sequence of attacks.
    options = {"reference": attack, "eps": eps, "n_classes": min(task.class_count, 10), "seed": 0}
    return {"torchattacks": from_torchattacks(build_matched_autoattack, **options)}


def _build_fmn(attack: ours.Fmn, p: float, eps: None, task: PeerAttackTask) -> PeerRunners:
    # Casemate's initialisation costs one gradient for each candidate class.
    steps = attack.steps + min(attack.candidates, task.class_count - 1)
    # The paper's advice for L∞ is a far longer step than these libraries' default.
    step = 10 if p == inf else 1
    attack_class = {inf: fb.LInfFMNAttack, 2: fb.L2FMNAttack, 1: fb.L1FMNAttack, 0: fb.L0FMNAttack}[
        p
    ]
    return {
        "Foolbox": from_foolbox(attack_class(steps=steps, max_stepsize=step)),
        "adv-lib": from_adv_lib(adv.fmn, norm=p, steps=steps, α_init=step),
    }


def _build_fab(attack: ours.Fab, p: float, eps: None, task: PeerAttackTask) -> PeerRunners:
    ta_options = {
        "norm": PEER_NORM_NAMES[p],
        "eps": 1e6,
        "steps": attack.steps,
        "n_classes": task.class_count,
    }
    # torchattacks 3.5.1 raises UnboundLocalError in L1.
    peers = {} if p == 1 else {"torchattacks": from_torchattacks(ta.FAB, **ta_options)}
    return peers | {"adv-lib": from_adv_lib(adv.fab, norm=p, n_iter=attack.steps)}


def _build_deepfool(
    attack: ours.DeepFool, p: float, eps: None, task: PeerAttackTask
) -> PeerRunners:
    steps = attack.steps
    l2_peers = {
        "ART": from_art(art.DeepFool, max_iter=steps, epsilon=attack.overshoot),
        "torchattacks": from_torchattacks(ta.DeepFool, steps=steps),
    }
    attack_class = fb.L2DeepFoolAttack if p == 2 else fb.LinfDeepFoolAttack
    return (l2_peers if p == 2 else {}) | {
        "Foolbox": from_foolbox(attack_class(steps=steps)),
        "adv-lib": from_adv_lib(adv.df, steps=steps, norm=p),
    }


def _build_cw_l2(attack: ours.CwL2, p: float, eps: None, task: PeerAttackTask) -> PeerRunners:
    steps, search = attack.steps, {"binary_search_steps": attack.rounds, "initial_const": CW_WEIGHT}
    no_early_stop = {"abort_early": False, **search}
    # torchattacks has no search for the weight, so its rounds go to fixed ones.
    weights = [CW_WEIGHT * 10**power for power in range(-1, attack.rounds - 1)]
    fixed = [
        from_torchattacks(ta.CW, c=weight, steps=steps, lr=CW_LEARNING_RATE) for weight in weights
    ]
    return {
        "ART": from_art(
            art.CarliniL2Method, max_iter=steps, learning_rate=CW_LEARNING_RATE, **search
        ),
        "torchattacks": build_min_l2_runner(fixed),
        "Foolbox": from_foolbox(
            fb.L2CarliniWagnerAttack(steps=steps, stepsize=CW_LEARNING_RATE, **no_early_stop)
        ),
        "adv-lib": from_adv_lib(
            adv.carlini_wagner_l2,
            max_iterations=steps,
            learning_rate=CW_LEARNING_RATE,
            **no_early_stop,
        ),
    }


def _build_cw_linf(attack: ours.CwLinf, p: float, eps: None, task: PeerAttackTask) -> PeerRunners:
    search = {"initial_const": 0.01, "learning_rate": CW_LEARNING_RATE}
    return {
        "ART": from_art(art.CarliniLInfMethod, max_iter=attack.steps, **search),
        "adv-lib": from_adv_lib(adv.carlini_wagner_linf, max_iterations=attack.steps, **search),
    }


def _build_cw_l0(attack: ours.CwL0, p: float, eps: None, task: PeerAttackTask) -> PeerRunners:
    search = {
        "binary_search_steps": 3,
        "initial_const": CW_WEIGHT,
        "learning_rate": CW_LEARNING_RATE,
    }
    return {"ART": from_art(art.CarliniL0Method, max_iter=attack.steps, **search)}


def _build_jsma(attack: ours.Jsma, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    # Half a value less, so that neither library takes a last step past the budget.
    fraction = (eps - 0.5) / task.x[0].numel()
    return {
        "ART": from_art(art.SaliencyMapMethod, theta=1.0, gamma=fraction),
        "torchattacks": from_torchattacks(ta.JSMA, theta=1.0, gamma=fraction),
    }


def _build_square(attack: ours.Square, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    queries = attack.queries
    return {
        "ART": from_art(art.SquareAttack, norm=p, eps=eps, max_iter=queries),
        "torchattacks": from_torchattacks(
            ta.Square, norm=PEER_NORM_NAMES[p], eps=eps, n_queries=queries
        ),
    }


def _build_noise(
    attack: ours.RandomNoise, p: float, eps: float, task: PeerAttackTask
) -> PeerRunners:
    uniform = fb.LinfRepeatedAdditiveUniformNoiseAttack
    attack_class = uniform if p == inf else fb.L2RepeatedAdditiveGaussianNoiseAttack
    return {"Foolbox": from_foolbox(attack_class(repeats=attack.samples), eps)}


def _build_spsa(attack: ours.Spsa, p: float, eps: float, task: PeerAttackTask) -> PeerRunners:
    sizes = {"nb_iter": attack.steps, "nb_sample": attack.samples, "max_batch_size": 1024}
    return {"torchattacks": from_torchattacks(ta.SPSA, eps=eps, lr=eps / 4, **sizes)}


def _build_hop_skip_jump(
    attack: ours.HopSkipJump, p: float, eps: None, task: PeerAttackTask
) -> PeerRunners:
    steps, probes = attack.steps, attack.probes
    fb_options = {"initial_gradient_eval_steps": probes, "constraint": PEER_NORM_NAMES[p].lower()}
    return {
        "ART": from_art(art.HopSkipJump, norm=p, max_iter=steps, init_eval=probes, batch_size=1024),
        "Foolbox": from_foolbox(fb.HopSkipJumpAttack(steps=steps, **fb_options)),
    }


def _build_one_pixel(
    attack: ours.OnePixel, p: float, eps: int, task: PeerAttackTask
) -> PeerRunners:
    # ART's population is fixed at 400, and both peers score one generation before their first step.
    steps, size = attack.generations - 1, attack.population
    art_attack = {"ART": from_art(art.PixelAttack, batched=False, th=eps, max_iter=steps)}
    ta_attack = from_torchattacks(ta.OnePixel, pixels=eps, steps=steps, popsize=size)
    return (art_attack if size == 400 else {}) | {"torchattacks": ta_attack}


def _count_epochs(attack: ours.Universal | ours.UniversalPatch, task: PeerAttackTask) -> int:
    """Return the number of passes over `task.x` that `attack.steps` steps amount to."""
    return max(1, round(attack.steps * min(attack.batch_size / len(task.x), 1)))


def _build_universal(
    attack: ours.Universal, p: float, eps: float, task: PeerAttackTask
) -> PeerRunners:
    art_options = {"attacker": "fgsm", "attacker_params": {"eps": eps / 2}, "delta": 0.0}
    epoch_count = _count_epochs(attack, task)
    return {
        "ART": from_art(art.UniversalPerturbation, eps=eps, max_iter=epoch_count, **art_options)
    }


def _build_patch(
    attack: ours.UniversalPatch, p: float, eps: int, task: PeerAttackTask
) -> PeerRunners:
    sizes = {"max_iter": _count_epochs(attack, task), "batch_size": attack.batch_size}
    return {"ART": build_art_patch_runner(eps, learning_rate=0.1, **sizes)}


PEER_BUILDERS: dict[str, Callable[..., PeerRunners]] = {
    **dict.fromkeys(("fgsm", "step-ll"), _build_fgsm),
    **dict.fromkeys(("r-fgsm", "r-step-ll"), _build_r_fgsm),
    **dict.fromkeys(("bim", "iter-ll", "mi-fgsm", "pgd"), _build_fixed_step),
    **dict.fromkeys(("apgd-ce", "apgd-dlr"), _build_apgd),
    "apgd-t": _build_apgd_t,
    "apgd-l1": _build_apgd_l1,
    "autoattack": _build_autoattack,
    "fmn": _build_fmn,
    "fab": _build_fab,
    "deepfool": _build_deepfool,
    "cw-l2": _build_cw_l2,
    "cw-linf": _build_cw_linf,
    "cw-l0": _build_cw_l0,
    "jsma": _build_jsma,
    "square": _build_square,
    "random-noise": _build_noise,
    "spsa": _build_spsa,
    "hop-skip-jump": _build_hop_skip_jump,
    "one-pixel": _build_one_pixel,
    "universal": _build_universal,
    "patch": _build_patch,
}
