"""Harden an audio classifier, and compare its audit with that of standard training.

    python examples/harden_audio.py            # generated tones
    python examples/harden_audio.py words/     # your own: words/yes/*.wav, words/no/*.flac

It needs the `audio` extra. The report plays some recordings before and after the attack.
"""

import sys
from pathlib import Path

import soundfile
import torch

import casemate as cm

SAMPLE_RATE = 16_000
PITCHES = {"low": 220, "middle": 280, "high": 355}
THREAT = cm.Snr(30)  # Any added sound that is 30 decibels quieter than the recording.


def write_tones(directory, count):
    """Write `count` tones per class, with a faint overtone as a predictive, non-robust feature."""
    random = torch.Generator().manual_seed(0)
    for name, pitch in PITCHES.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            detune, volume, length = (1 + torch.rand(3, generator=random)).tolist()
            time = torch.arange(int(0.1 * length * SAMPLE_RATE)) / SAMPLE_RATE
            waveform = torch.sin(2 * torch.pi * pitch * detune**0.4 * time)
            waveform += 0.01 * torch.sin(2 * torch.pi * 12 * pitch * time)
            waveform += 0.01 * torch.randn(len(time), generator=random)
            soundfile.write(
                directory / name / f"{index}.wav", 0.2 * volume * waveform.numpy(), SAMPLE_RATE
            )
    return directory


def main(recordings=None, epochs=10, generated=60):
    recordings = Path(recordings or write_tones(Path("runs/hums"), generated))
    out = Path("runs", f"audio-{recordings.name}")
    reports = {}
    for name, method in (("ordinary", "standard"), ("hardened", "escalating")):
        run = cm.harden("keyword", recordings, THREAT, method=method, epochs=epochs, out=out / name)
        reports[name] = cm.audit(run.model, run.read_splits().test, THREAT)
    report = reports["hardened"].including(
        baselines={"Ordinary training": reports["ordinary"]},
        history=run.history,
        title=f"keyword on {recordings.name}",
    )
    report.save(out, overwrite=True)
    print(f"{report.summary()}\n\nListen in {out / 'report-examples.html'}")
    return reports


if __name__ == "__main__":
    main(*sys.argv[1:2])
