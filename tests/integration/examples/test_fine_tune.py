import json
import runpy
from pathlib import Path

import pytest
import torch

import casemate as cm
from casemate.workflows.harden import training

timm = pytest.importorskip("timm")

EXAMPLE = Path(__file__).parents[3] / "examples" / "fine_tune.py"
NETWORK = "test_resnet"


class FineTuneInterrupt(BaseException):
    pass


@pytest.mark.slow
def test_fine_tune_resumes_and_predicts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save(timm.create_model(NETWORK).state_dict(), "published.pt")
    options = f"--model timm:{NETWORK} --weights published.pt --size 24 --epochs 5 --no-baseline"
    audit_flags = "--audit.limit 3 --audit.effort quick --audit.curve false"
    arguments = f"{options} {audit_flags} --learning-rate 0.01 --method fast".split()
    main, write = runpy.run_path(str(EXAMPLE))["main"], training.write_checkpoint

    def write_and_interrupt(*checkpoint):
        write(*checkpoint)
        raise FineTuneInterrupt

    with monkeypatch.context() as patch, pytest.raises(FineTuneInterrupt):
        patch.setattr(training, "write_checkpoint", write_and_interrupt)
        main(arguments)
    run_directory = Path("runs/fine-tune/run")
    (first,) = json.loads((run_directory / "run.json").read_text())["history"]["epochs"]

    assert main(arguments) == 0
    output = capsys.readouterr()
    assert "stopped in epoch 2" in output.out + output.err
    assert cm.open_run(run_directory).history.epochs[0].seconds == first["seconds"]
    rows = [line.split("\t") for line in output.out.splitlines()[-3:]]
    assert sum(Path(file).parent.name == label for file, label, _ in rows) >= 2
