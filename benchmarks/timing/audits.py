"""The timing job for `cm.audit`. `benchmarks.audit` compares it with AutoAttack."""

from functools import partial

import casemate as cm
from benchmarks.timing.attacks import calibrate_budget, get_frozen_model
from benchmarks.timing.job import TimingJob
from benchmarks.timing.workloads import Workload
from casemate.registry import RegistryEntry

EXAMPLES = 64
AUDIT_ENTRY = RegistryEntry(
    "audit", "attack", "The audit's search.", "", ("image",), "", None, cm.audit
)
REASON = "Ranking pairs and the self-checks take many steps on a few examples each."


def build_job(_: RegistryEntry, workload: Workload) -> TimingJob:
    count, threat = workload.scale_count(EXAMPLES), f"linf:{calibrate_budget('linf', workload)}"

    def build_command() -> list[str]:
        data = ["--data", workload.get_data_file(count)]
        data += ["--classes", *map(str, range(workload.size.class_count))]
        flags = ["--threat", threat, "--out", workload.create_output_path()]
        return ["audit", *workload.model_flags, *data, *flags]

    audit = partial(cm.audit, get_frozen_model(workload), workload.get_data(count), threat)
    return TimingJob(audit, build_command, reason=REASON)
