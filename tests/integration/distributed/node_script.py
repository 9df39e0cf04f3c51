"""A training script for torchrun. Given a step as its argument, node 1 is killed at that step."""

import json
import os
import signal
import sys
from pathlib import Path

from support.training import THREAT, build_small_net, generate_blobs

import casemate as cm


class NodeFailureAddon(cm.methods.Addon):
    def feed(self, session, batch):
        steps.append(session.step)
        if [str(session.step)] == sys.argv[1:] and session.ranks.rank == 1:
            os.kill(os.getppid(), signal.SIGKILL)  # The node's torchrun agent.
            os.kill(os.getpid(), signal.SIGKILL)
        return batch


steps = []
try:
    options = {"method": cm.methods.Mma(steps=2, bisections=2), "addons": ["ema", NodeFailureAddon]}
    options |= {"epochs": 3, "batch_size": 15, "checkpoint_every": 0}
    run = cm.harden(build_small_net(), generate_blobs(75), THREAT, out="run", **options)
    result = {"steps": steps, "weights": [w.tolist() for w in run.model.state_dict().values()]}
    Path("result.json").write_text(json.dumps(result))
except cm.CasemateError as error:
    Path("error.txt").write_text(str(error))
    raise
