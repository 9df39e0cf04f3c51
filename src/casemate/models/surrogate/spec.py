"""`Surrogate`: how the logits that attacks optimise are differentiated."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from casemate.data.batch import Batch
from casemate.models.stages import use_stage_gradient
from casemate.models.surrogate.bpda import BpdaMode
from casemate.models.surrogate.heads import SurrogateHead
from casemate.models.surrogate.secant import SecantMode, UnrollingMode
from casemate.models.surrogate.smoothing import ReluSmoothing, SiteWidths, SmoothingSites
from casemate.models.surrogate.trace import ForwardTrace

BackwardMode = Literal["own", "none", "straight-through", "secant", "unrolled"]
# A secant needs a nonzero width, even where an attack asks for the exact gradient.
MIN_SECANT_SMOOTHING = 0.02


@dataclass(frozen=True)
class Surrogate:
    """One hypothesis about which gradient leads to adversarial inputs.

    Every surrogate makes the deployed model's decisions, so any attack can run on any of them.

    Attributes:
        backward: `own` is the model's autograd graph, and `none` is for a model that fails to
            build one. The others are BPDA: see `BpdaMode`, `SecantMode` and `UnrollingMode`.
        gradient_index: Which declared gradient each `Stage` uses; None ignores the declarations.
        skips_preprocessing: Whether each tensor of the input's shape has the identity gradient.
        input_filter: A convolution kernel whose gradient replaces that identity.
        head: Computes logits from inner tensors, in place of the model's output.
        is_undefended: Whether the module is only the classifier inside the deployed model.
        is_aligned: Whether logits that are not the output are shifted to the deployed decision.
        smoothing: The width of each smoothed nonlinearity, as a multiple of its entry in `widths`.
        row_smoothing: A factor of `smoothing` for each row of the batch, if the rows differ.
        widths: How far an attack moves the input of each nonlinearity.
    """

    backward: BackwardMode = "own"
    gradient_index: int | None = 0
    skips_preprocessing: bool = False
    input_filter: Tensor | None = field(default=None, compare=False, repr=False)
    head: SurrogateHead | None = None
    is_undefended: bool = False
    is_aligned: bool = field(default=True, compare=False)
    smoothing: float = field(default=0.0, compare=False)
    row_smoothing: Tensor | None = field(default=None, compare=False, repr=False)
    widths: SiteWidths | None = field(default=None, compare=False, repr=False)

    @property
    def uses_bpda(self) -> bool:
        return self.backward not in ("own", "none")

    @property
    def uses_secants(self) -> bool:
        return self.backward in ("secant", "unrolled")

    @property
    def is_proxy(self) -> bool:
        """Whether the logits are not the model's output, and so may disagree with it."""
        return self.head is not None or self.is_undefended

    def enter_modes(
        self,
        stack: ExitStack,
        module: nn.Module,
        batch: Batch,
        class_count: int,
        sites: SmoothingSites | None,
    ) -> BpdaMode | None:
        """Enter on `stack` the contexts for one pass of `module`; return the BPDA mode, if any."""
        if self.gradient_index != 0:
            stack.enter_context(use_stage_gradient(module, self.gradient_index))
        if self.backward == "none":
            stack.enter_context(torch.no_grad())
        if sites is None and torch.is_grad_enabled() and (self.smoothing or self.uses_secants):
            smoothing = max(self.smoothing, MIN_SECANT_SMOOTHING * self.uses_secants)
            sites = SmoothingSites(self.widths, smoothing, self.row_smoothing)
        if sites and not self.uses_secants:
            stack.enter_context(ReluSmoothing(sites))
        if not self.uses_bpda or not (sites or self.head or torch.is_grad_enabled()):
            return None
        trace = ForwardTrace(batch.x, class_count)
        settings = batch.x, trace, self.skips_preprocessing, self.input_filter
        if not (self.uses_secants and sites):
            return stack.enter_context(BpdaMode(*settings))
        mode_class = UnrollingMode if self.backward == "unrolled" else SecantMode
        return stack.enter_context(mode_class(sites, *settings))

    def __str__(self) -> str:
        gradient = "identity" if self.input_filter is None else "fitted filter"
        parts = [
            "undefended classifier" if self.is_undefended else "",
            str(self.head or ""),
            f"{gradient} across preprocessing" if self.skips_preprocessing else "",
            f"{self.backward} gradient" if self.uses_bpda else "",
            f"stand-in {self.gradient_index + 1}" if self.gradient_index else "",
            "without stand-ins" if self.gradient_index is None else "",
        ]
        return ", ".join(filter(None, parts)) or "own gradient"
