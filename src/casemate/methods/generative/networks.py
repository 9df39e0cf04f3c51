"""Generative networks that match the shape, range and dtype of a run's images."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm

from casemate.data.batch import Batch
from casemate.defenses.purifiers.learned.generative.encoder_decoder import ConvDecoder
from casemate.engine import Session
from casemate.engine.optimisers import OptimiserFactory
from casemate.errors import CasemateError
from casemate.methods.shared.session_utils import take_sample_batch
from casemate.runtime.rows import flatten_examples

DECODER = "decoder"


class ImageNetwork(nn.Module):
    """Base of networks that read or generate the session's images, scaled to [0, 1]."""

    low: Tensor
    span: Tensor

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.shape, self.fast_path = tuple(session.train.input_shape or ()), session.model.fast_path
        if len(self.shape) != 3:
            raise CasemateError(
                f"The method {session.method.name} takes images as (channels, height, width), got "
                f"shape {self.shape}; reshape the inputs, or use pgd-at."
            )
        low, high = (torch.as_tensor(b).double() for b in session.full_threat.input_bounds)
        if not (high - low).isfinite().all():
            raise CasemateError(
                f"The method {session.method.name} generates images within the threat's bounds; "
                "set finite bounds."
            )
        self.register_buffer("low", low)
        self.register_buffer("span", high - low)

    def to_unit_range(self, x: Tensor) -> Tensor:
        """Rescale `x` from the input bounds to [0, 1]."""
        return (x - self.low) / self.span.clamp_min(1e-12)

    def run_with_autocast(self, layers: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Compute `layers(x)` in the model's training precision."""
        with self.fast_path.use_autocast(x.device):
            return layers(x).to(x.dtype)


class ImageGenerator(ImageNetwork):
    """Decodes vectors of length `code_size` to images."""

    def __init__(self, session: Session, code_size: int, width: int) -> None:
        super().__init__(session)
        self.decoder = ConvDecoder(code_size, self.shape, width)

    def forward(self, codes: Tensor) -> Tensor:
        return self.low + self.span * self.run_with_autocast(self.decoder, codes).sigmoid()

    def compute_pixel_loss(self, codes: Tensor, x: Tensor) -> Tensor:
        """Compute each image's summed pixel cross-entropy between decoded `codes` and `x`."""
        logits = self.run_with_autocast(self.decoder, codes)
        errors = binary_cross_entropy_with_logits(logits, self.to_unit_range(x), reduction="none")
        return flatten_examples(errors).sum(1)


def add_auxiliary_network(
    session: Session, name: str, network: nn.Module, optimiser: str | OptimiserFactory = "muon"
) -> None:
    """Register `network` as `name` with its own `optimiser`: the model's may be for fine-tuning."""
    network.to(take_sample_batch(session).x.dtype)
    session.networks.add(name, network, trained_by=name, optimiser=optimiser)


def append_one_hot(codes: Tensor, targets: Tensor, class_count: int) -> Tensor:
    """Append one-hot `targets` to `codes`, scaled to a random code's norm for equal influence."""
    one_hot = codes.new_zeros(len(codes), class_count)
    return torch.cat([codes, one_hot.scatter_(1, targets[:, None], codes.shape[1] ** 0.5)], 1)


def compute_logits_and_codes(session: Session, batch: Batch) -> tuple[Tensor, Tensor]:
    """Compute the logits and features of `batch`, layer-normalised because their scale drifts."""
    logits, features = session.model.features(batch)
    features = flatten_examples(features)
    return logits, layer_norm(features, features.shape[1:])


def get_decoder(session: Session) -> ImageGenerator:
    """Return the decoder of `session`."""
    return cast(ImageGenerator, session.networks[DECODER])


def compute_reconstruction_loss(session: Session, codes: Tensor, batch: Batch) -> Tensor:
    """Compute the mean squared error between decoded `codes` and `batch`, on the [0, 1] scale."""
    decoder = get_decoder(session)
    return (decoder.to_unit_range(decoder(codes)) - decoder.to_unit_range(batch.x)).square().mean()
