"""Training runs with several phases, such as a source model followed by the hardened model."""

from dataclasses import dataclass

from casemate.data.batch import Batch
from casemate.engine import Losses, Session
from casemate.engine.networks import MODEL_NAME
from casemate.errors import CasemateError

TEACHER = "teacher"


@dataclass(frozen=True)
class Phase:
    """An interval of `session.progress` over which a named learning-rate schedule runs once.

    Args:
        start: Progress at which the phase begins, inclusive.
        end: Progress at which it ends, exclusive unless it is 1.
    """

    start: float = 0.0
    end: float = 1.0

    def is_active(self, session: Session) -> bool:
        """Return whether `session.progress` lies in this phase."""
        return self.start <= session.progress and (session.progress < self.end or self.end == 1)

    def set_learning_rate(self, session: Session, optimiser: str = MODEL_NAME) -> None:
        """Advance the schedule of `optimiser` within this phase. Call it before each update."""
        progress = (session.progress - self.start) / (self.end - self.start)
        session.networks.schedules[optimiser].set_progress(progress)


def teach(session: Session, name: str, batch: Batch, *, temperature: float = 1.0) -> None:
    """Run one standard training step on an auxiliary classifier.

    Args:
        session: The training session.
        name: Name of the network in `session.networks`, and of its optimiser.
        batch: The labelled examples to train on.
        temperature: Divisor of the logits.
    """

    def compute_losses() -> Losses:
        logits = session.view_of(session.networks[name]).logits(batch)
        return {name: session.cross_entropy(logits / temperature, batch)}

    session.update(compute_losses, optimiser=name)


def forbid_early_stop(session: Session) -> None:
    """Raise if `session` uses early stopping, which would trigger before the final phase."""
    if any(getattr(addon, "stops_early", False) for addon in session.addons):
        raise CasemateError(
            f"early-stop would end {session.method.name} before its final phase; remove it."
        )
