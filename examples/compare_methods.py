"""Train a model with three methods, audit each under two threats, and write a comparison page.

    python examples/compare_methods.py             # the built-in Fashion-MNIST
    python examples/compare_methods.py photos/     # a directory with one subdirectory per class

The page opens offline, and holds none of your data and no path. Running this again resumes.
"""

import sys
from pathlib import Path

import casemate as cm

METHODS = {"Ordinary": "standard", "Fast": "fast", "TRADES": "trades"}
# The methods train against the first threat. The second measures generalisation.
THREATS = [cm.Linf(0.1), cm.L2(1.0)]


def main(data="fashion-mnist-small", epochs=3, limit=300):
    out = Path("runs", f"methods-{Path(data).name}")
    comparison = cm.compare(
        METHODS, data, THREATS, training={"epochs": epochs}, limit=limit, out=out, announce=print
    )
    print(f"\n{comparison.summary()}\n")
    gain = comparison.difference("TRADES", "Ordinary")
    print(f"TRADES gains {gain.value:.0%}, which is{'' if gain.real else ' not'} significant.")
    print(f"Wrote {out / 'comparison.html'}")
    return comparison


if __name__ == "__main__":
    main(*sys.argv[1:2])
