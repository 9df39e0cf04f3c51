"""An ensemble whose exact gradient points away from its adversarial examples."""

import torch
from torch import nn

# Large enough that no random start or query finds an adversarial example by chance.
WIDTH = 2000
SIGNS = torch.tensor([1.0, -1.0]).repeat(WIDTH // 2)
AGGREGATORS = {
    "one by one": lambda logits: sum(z.softmax(1) for z in logits) / len(logits),
    "members first": lambda logits: torch.stack(logits).softmax(-1).mean(0),
    "as logarithms": lambda logits: torch.stack(logits, 1).log_softmax(2).logsumexp(1),
}


class MisleadingEnsemble(nn.Module):
    """Two members that one perturbation flips, and a low-margin one with the opposite gradient."""

    def __init__(self, combine):
        super().__init__()
        self.combine, self.members = combine, nn.ModuleList(nn.Linear(WIDTH, 2) for _ in range(3))
        slopes, margins = (60.0, 60.0, -8.0), (18.0, 18.0, 0.3)
        with torch.no_grad():
            for member, slope, margin in zip(self.members, slopes, margins, strict=True):
                member.weight.copy_(torch.tensor([[0.0] * WIDTH, [4 * slope / WIDTH] * WIDTH]))
                member.bias.copy_(torch.tensor([margin, -2 * slope]))

    def forward(self, x):
        return self.combine([member(0.5 + SIGNS * (x - 0.5)) for member in self.members])


X, Y = torch.full((5, WIDTH), 0.5), torch.zeros(5, dtype=torch.long)
