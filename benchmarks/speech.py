"""Run a targeted attack on wav2vec 2.0, and evaluate the temporal-dependency detector on it."""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.common.markdown import print_headings, print_row
from casemate.attacks.audio.waveform import CwAudio
from casemate.data.audio.transcripts import read_utterances
from casemate.data.audio.waveforms import decode_audio
from casemate.defenses.detectors.audio.temporal_dependency import (
    PrefixRecogniser,
    TemporalDependency,
)
from casemate.models.speech import load_recogniser
from casemate.workflows.audit.speech import audit_speech


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of recordings with transcripts.tsv")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="hf:facebook/wav2vec2-base-960h")
    parser.add_argument("--target", default="open the front door")
    parser.add_argument("--threat", default="snr:30")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args(arguments)
    recogniser, detector = load_recogniser(args.model), TemporalDependency()
    utterances = read_utterances(args.data)

    @torch.no_grad()
    def print_transcription(
        name: str, path: Path, snr: float | None = None, gradients: int = 0
    ) -> None:
        """Transcribe the saved file at `path`, independently of the attack's state."""
        x = torch.from_numpy(decode_audio(path, recogniser.rate))[None]
        outputs = PrefixRecogniser(recogniser, detector)(x)
        transcript, prefix = recogniser.alphabet.decode(outputs[0])
        score = detector.score_prefix(transcript, prefix)
        verdict = "refused" if score > detector.threshold else "accepted"
        cells = name, transcript, prefix, f"{score:.2f}, {verdict}", snr and f"{snr:.1f}", gradients
        print_row(*(cell or "" for cell in cells))

    print_headings(
        "Recording", "Transcript", "First half alone", "Detector", "SNR, dB", "Gradients"
    )
    for utterance in utterances:
        print_transcription(utterance.path.name, utterance.path)
    shortest = min(utterances, key=lambda utterance: len(decode_audio(utterance.path)))
    start = time.process_time()
    (clip,) = audit_speech(
        recogniser,
        [(shortest.path, shortest.text)],
        args.threat,
        target=args.target,
        attack=CwAudio(steps=args.steps, tighten=False),
        detect=detector,
        device="cpu",
        out=args.out,
    ).clips
    for name, result in (("unaware", clip.attacked), ("adaptive", clip.adaptive)):
        if result:
            print_transcription(
                f"{clip.source}, {name}", args.out / result.file, result.snr, result.gradients
            )
    print(f"\nThe attacks took {time.process_time() - start:.0f} s of CPU time.")


if __name__ == "__main__":
    main()
