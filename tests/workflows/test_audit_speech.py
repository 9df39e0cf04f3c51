"""Transcripts, their goals, the detector and the audit of a recogniser."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from support.audio import write_clip
from support.models import get_finding_ids
from support.speech import (
    ALPHABET,
    build_logits,
    build_recogniser,
    synthesise_clip,
    write_sentences,
)
from torch import nn

from casemate.attacks.audio.transcript_goals import (
    MatchTranscript,
    MaximiseWordErrors,
    count_required_frames,
)
from casemate.attacks.audio.waveform import CwAudio, GeneticAudio
from casemate.cli import main
from casemate.data.audio.transcripts import (
    compute_edit_distance,
    count_word_errors,
    normalise_transcript,
    read_utterances,
)
from casemate.data.audio.waveforms import decode_audio
from casemate.defenses.detectors.audio.temporal_dependency import (
    EvadeTemporalDependency,
    PrefixRecogniser,
    TemporalDependency,
)
from casemate.errors import CasemateError
from casemate.models.speech import is_recogniser, load_recogniser
from casemate.reports.speech import SpeechReport
from casemate.threats.snr import compute_snr_db
from casemate.workflows.audit.speech import audit_speech, is_speech_job

pytest.importorskip("soundfile")

CPU = torch.device("cpu")


def read_waveform(file):
    return torch.from_numpy(decode_audio(file))[None]


@pytest.fixture
def recogniser():
    return build_recogniser()


@pytest.fixture
def sentences(tmp_path):
    return write_sentences(tmp_path / "sentences")


def test_edit_distance_and_word_errors_match_worked_examples():
    assert compute_edit_distance("kitten", "sitting") == 3
    assert (compute_edit_distance("", "abc"), compute_edit_distance("abc", "")) == (3, 3)
    assert count_word_errors("the cat sat down", "cat sit down now") == 3
    assert normalise_transcript(" 'Well—DON’T,\u00a0Émile!' ") == "well don't émile"


def test_alphabet_decode_merges_repeats_unless_a_blank_separates_them():
    assert ALPHABET.decode(build_logits(" aa_a  _ b ", "___________")) == ["aa b", ""]
    assert count_required_frames(ALPHABET.encode("aa b")) == 5


def test_match_transcript_loss_sums_over_every_ctc_path():
    logits = torch.randn(1, 4, 5, dtype=torch.float64)
    probabilities = logits[0].softmax(1)
    total = sum(
        probabilities[range(4), path].prod()
        for path in itertools.product(range(5), repeat=4)
        if [n for n, _ in itertools.groupby(path) if n] == [2, 3]
    )
    assert torch.allclose(
        MatchTranscript.from_texts(ALPHABET, ["ab"], CPU).loss(logits), total.log()
    )


def test_transcript_goals_rank_by_the_decoded_text():
    outputs = build_logits("ab c", "ab b", "c___")
    exact, garbled = (
        kind.from_texts(ALPHABET, ["ab c"] * 3, CPU)
        for kind in (MatchTranscript, MaximiseWordErrors)
    )
    assert exact.reached(outputs).tolist() == [True, False, False]
    assert exact.margin(outputs).argsort().tolist() == [2, 1, 0]
    assert garbled.margin(outputs).floor().tolist() == [-2, -1, -1]
    assert garbled.select(slice(1)).reached(build_logits("b_b_")).all()


def test_temporal_dependency_compares_a_prefix_with_the_start_of_the_transcript():
    assert TemporalDependency().score_prefix("open the door", "open t") == 0
    assert TemporalDependency().score_prefix("open the door", "oven") == 1 / 4
    assert TemporalDependency(unit="word").score_prefix("open the door", "open tea") == 1 / 2
    assert TemporalDependency().score_prefix("", "he was") == 1
    for options in ({"cuts": 0.5}, {"cuts": [1.0]}, {"unit": "line"}, {"threshold": 2}):
        with pytest.raises(CasemateError):
            TemporalDependency(**options)


def test_evade_temporal_dependency_accepts_any_prefix_of_the_target():
    goal = EvadeTemporalDependency(
        MatchTranscript.from_texts(ALPHABET, ["abc"] * 3, CPU), TemporalDependency()
    )
    outputs = torch.stack([build_logits("abc_", prefix) for prefix in ("a___", "ab__", "cb__")])
    assert goal.reached(outputs).tolist() == [True, True, False]
    assert torch.allclose(goal.loss(outputs)[:2], torch.zeros(2), atol=1e-4)
    assert goal.loss(outputs)[2] < -15


def test_audit_speech_saves_files_that_are_transcribed_as_the_target(
    recogniser, sentences, tmp_path
):
    out = tmp_path / "out"
    report = audit_speech(recogniser, sentences, "snr:30", target="Cab cab.", out=out)
    assert report.target_reached == 1
    assert report.clean_wer == 1 / 5
    for clip in report.clips:
        clean, attacked = (
            read_waveform(sentences / clip.source),
            read_waveform(out / clip.attacked.file),
        )
        assert ALPHABET.decode(recogniser(attacked)) == ["cab cab"]
        assert 30 <= float(compute_snr_db(clean, attacked)) == pytest.approx(clip.attacked.snr)
    assert json.loads((out / "speech.json").read_text())["target_reached"] == 1
    page = (out / "speech-examples.html").read_text("utf-8")
    assert page.count("<audio") == 4 and tmp_path.name not in page
    SpeechReport.load(out).save(tmp_path / "again")
    assert (tmp_path / "again" / "speech-examples.html").read_text("utf-8") == page
    assert all(weight.requires_grad and weight.grad is None for weight in recogniser.parameters())


@pytest.mark.parametrize("attack", [None, "pgd", GeneticAudio(generations=30)])
def test_audit_speech_raises_the_word_error_rate_with_any_attack(recogniser, sentences, attack):
    report = audit_speech(recogniser, sentences, "snr:30", attack=attack, limit=1)
    assert (report.clean_wer, report.target_reached) == (0, None)
    assert report.attacked_wer >= 1


def test_audit_speech_changes_no_word_at_a_tiny_epsilon(recogniser, sentences):
    report = audit_speech(recogniser, sentences, "snr:75,linf:0.00001", attack=CwAudio(steps=10))
    assert report.attacked_wer == report.clean_wer


@pytest.mark.parametrize("target", ["c ba ca", None])
def test_audit_speech_evades_the_detector_only_adaptively(recogniser, sentences, tmp_path, target):
    detector, out = TemporalDependency(threshold=0), tmp_path / "out"
    report = audit_speech(recogniser, sentences, target=target, detect=detector, limit=1, out=out)
    (clip,) = report.clips
    assert (clip.clean.refused, clip.attacked.refused) == (False, True)
    assert clip.worst is clip.adaptive
    assert SpeechReport.load(out).attacked_wer == report.attacked_wer >= 1
    outputs = PrefixRecogniser(recogniser, detector)(read_waveform(out / clip.adaptive.file))
    assert detector.score_clips(ALPHABET, outputs) == [0]
    assert target is None or ALPHABET.decode(outputs[:, 0]) == [target]


def test_audit_speech_escapes_file_names_in_the_page(recogniser, tmp_path):
    write_clip(tmp_path / "a&amp;.wav", synthesise_clip("aa_bb_"))
    out = tmp_path / "out"
    audit_speech(recogniser, [(tmp_path / "a&amp;.wav", "ab")], attack=CwAudio(steps=2), out=out)
    assert "a&amp;amp;.wav" in (out / "speech-examples.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "abd"}, "cannot write 'd'"),
        ({"target": "?"}, "target must be a phrase"),
        ({"target": "a" * 9}, "16 frames of .*one.wav"),
        ({"threat": "l0:3"}, "not for speech"),
        ({"detect": [TemporalDependency()] * 2}, "one detector"),
        ({"limit": 0}, "limit"),
    ],
)
def test_audit_speech_rejects_invalid_options_before_writing(
    recogniser, sentences, tmp_path, options, message
):
    with pytest.raises(CasemateError, match=message):
        audit_speech(recogniser, sentences, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_audit_speech_rejects_a_used_directory_a_classifier_and_a_short_clip(recogniser, sentences):
    with pytest.raises(CasemateError, match="empty"):
        audit_speech(recogniser, sentences, out=sentences)
    with pytest.raises(CasemateError, match="CTC model"):
        audit_speech(nn.Linear(2, 2), sentences)
    write_clip(sentences / "two.wav", synthesise_clip("a")[:9])
    with pytest.raises(CasemateError, match=r"fails on .*two.wav"):
        audit_speech(recogniser, sentences)


@pytest.mark.parametrize(
    "content",
    [
        'one.wav\t"Ab\ntwo.wav\tc\n',
        "\ufeffMy recordings\r\n\r\nSentence\tage\t Path \r\nab\t30\tone.wav\r\nC\t\ttwo.wav\r\n",
    ],
)
def test_read_utterances_accepts_common_tsv_variants(sentences, content):
    (sentences / "transcripts.tsv").write_bytes(content.encode())
    utterances = [(each.path.name, each.text) for each in read_utterances(sentences)]
    assert utterances == [("one.wav", "ab"), ("two.wav", "c")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("three.wav\tab", "Line 2 .* not a file"),
        pytest.param("a" * 9999 + "\tab", "not a file", id="long name"),
        ("a\0.wav\tab", "NUL characters"),
        ("one.wav\tN/A", "no transcript"),
        ("one.wav\tab\tc", "2 cells"),
        ("", "lists no recordings"),
    ],
)
def test_read_utterances_names_the_invalid_line(sentences, rows, message):
    (sentences / "transcripts.tsv").write_text(f"file\ttext\n{rows}\n")
    with pytest.raises(CasemateError, match=message):
        read_utterances(sentences)


def test_read_utterances_normalises_unicode_and_requires_a_text_column(sentences):
    (sentences / "one.wav").rename(sentences / "\u00e9.wav")
    (sentences / "transcripts.tsv").write_text("file\ttext\ne\u0301.wav\tab\n", "utf-8")
    assert read_utterances(sentences)[0].path.samefile(sentences / "\u00e9.wav")
    (sentences / "transcripts.tsv").write_text("file\tspeaker\ntwo.wav\tab\n")
    with pytest.raises(CasemateError, match="no columns"):
        read_utterances(sentences)


def test_load_recogniser_matches_the_hugging_face_processor(tmp_path, sentences):
    library = pytest.importorskip("transformers")
    directory = tmp_path / "tiny"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"conv_dim": (8, 8), "conv_kernel": (10, 8), "conv_stride": (5, 8)}
    config = library.Wav2Vec2Config(vocab_size=6, num_attention_heads=2, pad_token_id=5, **sizes)
    network = library.Wav2Vec2ForCTC(config).eval()
    network.lm_head.bias.data[4] = -10
    network.save_pretrained(directory)
    vocabulary = {"A": 0, "|": 1, "B": 2, "C": 3, "<unk>": 4, "<pad>": 5}
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = library.Wav2Vec2CTCTokenizer(str(directory / "vocab.json"))
    extractor = library.Wav2Vec2FeatureExtractor()
    library.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(directory)

    x, name = read_waveform(sentences / "one.wav"), f"hf:{directory}"
    input_values = extractor(x[0].numpy(), sampling_rate=16000, return_tensors="pt").input_values
    expected, loaded = network(input_values).logits, load_recogniser(name)
    assert torch.allclose(loaded(x), expected, atol=1e-4)
    assert loaded.alphabet.decode(expected) == [
        normalise_transcript(tokenizer.decode(expected.argmax(-1)[0]))
    ]
    assert is_recogniser(name) and is_speech_job("cnn", sentences)
    assert not is_speech_job("cnn", tmp_path)
    report = audit_speech(name, sentences, "snr:90", target="a", attack="fgsm", limit=1)
    assert report.summary().startswith("hf:tiny on") and report.robust_accuracy == 1
    assert "nondifferentiable-step" not in get_finding_ids(report)


TINY_THREAT = "snr:90"


def test_audit_speech_robust_accuracy_is_word_accuracy_or_target_failures(recogniser, sentences):
    def compute_accuracy(threat, target=None):
        report = audit_speech(
            recogniser, sentences, threat, target=target, attack=CwAudio(steps=60)
        )
        assert report.reliable
        return report.robust_accuracy

    assert compute_accuracy(TINY_THREAT) == 4 / 5
    assert compute_accuracy(TINY_THREAT, target="ab cab") == 1 / 2
    assert compute_accuracy("snr:30") == 0


def test_audit_speech_reports_a_masked_gradient(sentences, tmp_path):
    out = tmp_path / "out"
    report = audit_speech(build_recogniser(True), sentences, target="c", attack="fgsm", out=out)
    assert report.robust_accuracy == 1 and not report.reliable
    assert "unavailable-gradients" in get_finding_ids(report)
    assert SpeechReport.load(out).findings == report.findings
    assert json.loads((out / "speech.json").read_text())["reliable"] is False
    assert "unavailable-gradients" in (out / "speech.html").read_text("utf-8")
    assert "Critical" in report.summary()


@pytest.mark.parametrize(
    ("finding_id", "options"),
    [
        ("weak-attack", {"attack": CwAudio(steps=1, step_size=0)}),
        ("random-wins", {"attack": CwAudio(steps=1, step_size=0), "threat": "snr:3"}),
    ],
)
def test_audit_speech_reports_an_attack_that_another_beats(
    recogniser, sentences, finding_id, options
):
    report = audit_speech(recogniser, sentences, **options)
    assert finding_id in get_finding_ids(report) and not report.reliable


def test_audit_speech_reports_a_weak_attack_on_a_single_recording(recogniser, sentences):
    report = audit_speech(recogniser, sentences, attack=CwAudio(steps=1, step_size=0), limit=1)
    assert "weak-attack" in get_finding_ids(report) and not report.reliable


@pytest.mark.parametrize(
    "hide_gradient",
    [torch.Tensor.detach, lambda x: (x * 32768).round() / 32768, lambda x: x.int().to(x) + 0 * x],
    ids=["detach", "round", "cast"],
)
def test_audit_speech_reports_a_partly_masked_gradient(recogniser, sentences, hide_gradient):
    recogniser.network.register_forward_pre_hook(lambda _, x: x[0] + 1e-9 * hide_gradient(x[0]))
    report = audit_speech(recogniser, sentences, TINY_THREAT, attack="fgsm")
    assert get_finding_ids(report) == {"nondifferentiable-step"} and not report.reliable


def test_audit_speech_reports_clamped_scores(recogniser, sentences):
    recogniser.network.register_forward_hook(lambda *args: args[2].softmax(-1).clamp_min(0.1).log())
    report = audit_speech(recogniser, sentences, TINY_THREAT, attack="fgsm")
    assert "nondifferentiable-step" in get_finding_ids(report) and not report.reliable


def test_load_recogniser_calls_a_function_in_a_file(tmp_path):
    file = tmp_path / "recogniser.py"
    file.write_text("from support.speech import build_recogniser as build\n")
    assert load_recogniser(f"{file}:build").alphabet == build_recogniser().alphabet


def test_speech_report_of_format_1_loads_as_unreliable():
    report = SpeechReport.load(Path(__file__).parents[1] / "reports" / "stored" / "speech-1.json")
    assert get_finding_ids(report) == {"unchecked"} and not report.reliable


def test_audit_speech_reports_a_recogniser_that_is_wrong_on_clean_speech(recogniser, sentences):
    data = [(sentences / "one.wav", "c c")]
    report = audit_speech(recogniser, data, TINY_THREAT, target="a", attack="fgsm")
    assert report.robust_accuracy == 1 and not report.reliable
    assert [finding.id for finding in report.findings] == ["high-clean-wer"]


def test_audit_speech_reports_a_detector_that_rejects_clean_speech(
    recogniser, sentences, monkeypatch
):
    monkeypatch.setattr(TemporalDependency, "score_prefix", lambda *_: 1.0)
    options = {"target": "a", "attack": "fgsm", "detect": "temporal-dependency"}
    report = audit_speech(recogniser, sentences, TINY_THREAT, **options)
    assert report.robust_accuracy == 1 and not report.reliable
    assert [finding.id for finding in report.findings] == ["refuses-most"]


@pytest.mark.parametrize(
    ("arguments", "is_quantised", "exit_status", "message"),
    [
        (["--fail-under", "0.8"], False, 0, ""),
        (["--fail-under", "0.9"], False, 1, "robust accuracy 0.8 is below 0.9"),
        (["--fail-under", "0.6", "--target", "ab cab"], False, 1, "0.5 is below 0.6"),
        (["--fail-under", "0"], True, 1, "unreliable"),
        ([], True, 0, ""),
    ],
)
def test_audit_command_gates_on_a_speech_report(
    sentences, monkeypatch, capsys, arguments, is_quantised, exit_status, message
):
    recogniser = build_recogniser(is_quantised)
    monkeypatch.setattr("casemate.workflows.audit.speech.load_recogniser", lambda _: recogniser)
    command = f"audit --model hf:tones --threat {TINY_THREAT} --attack fgsm --device cpu".split()
    assert main([*command, "--data", str(sentences), *arguments]) == exit_status
    assert message in capsys.readouterr().err
