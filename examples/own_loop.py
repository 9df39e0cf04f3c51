"""Use a training method as a loss function in a custom training loop."""

import torch
from torch import nn

import casemate as cm
from casemate.data.reading import read_splits

EPOCHS = 2

if __name__ == "__main__":
    torch.manual_seed(0)
    splits = read_splits("fashion-mnist-small")
    train = splits.train.take(torch.arange(4000))
    model = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 64), nn.ReLU(), nn.Linear(64, 10))
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)

    criterion = cm.AdversarialLoss(cm.methods.Trades(steps=3), "linf:0.1")
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(train)).split(50):
            # The budget grows over the first steps, which helps a new model to start learning.
            strength = min(1, (criterion.step + 1) / 30)
            loss = criterion(model, train.x[indices], train.targets[indices], strength=strength)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        print({name: round(float(term), 3) for name, term in criterion.terms.items()})

    report = cm.audit(model.eval(), splits.test, "linf:0.1", effort="quick", limit=200, curve=False)
    print(report.summary())
