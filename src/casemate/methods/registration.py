"""Catalogue decorators of the built-in methods: one for each heading of the catalogue page."""

from functools import partial

from casemate.registry import register

_register_method = partial(register, "method")

register_budget_method = partial(_register_method, family="A budget for each example")
register_curriculum_method = partial(_register_method, family="Growing strength")
register_efficient_method = partial(_register_method, family="Shorter runs")
register_ensemble_method = partial(_register_method, family="Ensembles")
register_foundation_method = partial(_register_method, family="Foundations")
register_generative_method = partial(_register_method, family="Learned adversaries")
register_gradient_reuse_method = partial(_register_method, family="Reused gradients")
register_hidden_layer_method = partial(_register_method, family="Hidden layers")
register_noise_method = partial(_register_method, family="Noise and masking")
register_objective_method = partial(_register_method, family="Objectives")
register_other_adversary_method = partial(_register_method, family="Other adversaries")
register_other_threat_method = partial(_register_method, family="Other threats")
register_rejection_method = partial(_register_method, family="With a detector")
register_semi_supervised_method = partial(_register_method, family="Unlabelled data")
register_single_step_method = partial(_register_method, family="One step")
register_soft_label_method = partial(_register_method, family="Soft labels")
register_text_table_method = partial(_register_method, family="Text and tables")
register_union_method = partial(_register_method, family="Several threats")
