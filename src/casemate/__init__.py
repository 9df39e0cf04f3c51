"""Harden a PyTorch classifier against adversarial inputs, and audit the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from casemate.errors import CasemateError
from casemate.version import __version__

if TYPE_CHECKING:
    from casemate import attacks, defenses, methods
    from casemate.defenses import Pipeline
    from casemate.reports.audit.result import Report
    from casemate.reports.certificate import Certificate
    from casemate.reports.comparison import Comparison, Row
    from casemate.reports.speech import SpeechReport
    from casemate.runs.run import Run, load, open_run
    from casemate.threats import (
        L0,
        L1,
        L2,
        AddOnly,
        ByColumn,
        Flow,
        Linf,
        Patch,
        Perceptual,
        Snr,
        WordSwap,
    )
    from casemate.workflows.adversarial_loss import AdversarialLoss
    from casemate.workflows.attack import attack, save_examples
    from casemate.workflows.audit.api import audit
    from casemate.workflows.audit.speech import audit_speech
    from casemate.workflows.certify import certify
    from casemate.workflows.compare.api import compare
    from casemate.workflows.export import Export, export
    from casemate.workflows.harden.api import harden
    from casemate.workflows.harden_and_audit import harden_and_audit
    from casemate.workflows.inputs.attack_context import open_attack_context

__all__ = [
    "L0",
    "L1",
    "L2",
    "AddOnly",
    "AdversarialLoss",
    "ByColumn",
    "CasemateError",
    "Certificate",
    "Comparison",
    "Export",
    "Flow",
    "Linf",
    "Patch",
    "Perceptual",
    "Pipeline",
    "Report",
    "Row",
    "Run",
    "Snr",
    "SpeechReport",
    "WordSwap",
    "__version__",
    "attack",
    "attacks",
    "audit",
    "audit_speech",
    "certify",
    "compare",
    "defenses",
    "export",
    "harden",
    "harden_and_audit",
    "load",
    "methods",
    "open_attack_context",
    "open_run",
    "save_examples",
]

# Imported on first use, so that `casemate --help` does not wait for torch.
_MODULES = {
    **dict.fromkeys(("L0", "L1", "L2", "Flow", "Linf", "Patch"), "threats"),
    **dict.fromkeys(("AddOnly", "ByColumn", "Perceptual", "Snr", "WordSwap"), "threats"),
    **dict.fromkeys(("attack", "save_examples"), "workflows.attack"),
    **dict.fromkeys(("Run", "load", "open_run"), "runs.run"),
    "audit_speech": "workflows.audit.speech",
    "SpeechReport": "reports.speech",
    "compare": "workflows.compare.api",
    **dict.fromkeys(("Comparison", "Row"), "reports.comparison"),
    "audit": "workflows.audit.api",
    "certify": "workflows.certify",
    "Certificate": "reports.certificate",
    **dict.fromkeys(("Export", "export"), "workflows.export"),
    "AdversarialLoss": "workflows.adversarial_loss",
    "harden": "workflows.harden.api",
    "harden_and_audit": "workflows.harden_and_audit",
    "open_attack_context": "workflows.inputs.attack_context",
    "Pipeline": "defenses",
    "Report": "reports.audit.result",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"casemate.{_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"casemate.{name}")
    raise AttributeError(f"module 'casemate' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
