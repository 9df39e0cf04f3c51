import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from casemate.engine import Trainer
from casemate.reports.audit.result import Report
from casemate.runs.run import open_run

QUICK_EFFORT = ["--effort", "quick"]


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def list_baselines(directory):
    return [baseline["name"] for baseline in read_report(directory)["baselines"]]


class TestHardenCommand:
    def test_harden_reports_baseline_and_history(self, trained_run):
        assert read_report(trained_run)["clean_accuracy"] == 1
        assert list_baselines(trained_run) == ["Ordinary training"]
        assert len(read_report(trained_run)["training"]["epochs"]) == 3
        assert read_report(trained_run)["title"] == "cnn on photos"
        assert "escalating, 3 epochs" in Report.load(trained_run).summary()

    def test_harden_repeated_trains_nothing(
        self, run_cli, trained_run, image_directory, quick_flags, monkeypatch
    ):
        monkeypatch.delattr(Trainer, "run")
        robust = read_report(trained_run)["robust_accuracy"]
        status, out, err = run_cli(
            "harden", "--data", image_directory, "--out", trained_run, *quick_flags
        )
        assert (status, err) == (0, "")
        assert "No --threat was given, so linf:8/255 is assumed" in out
        assert read_report(trained_run)["robust_accuracy"] == robust

    def test_harden_never_overwrites_another_run(
        self, run_invalid_cli, trained_run, image_directory, quick_flags
    ):
        before = read_files(trained_run)
        line = run_invalid_cli(
            "harden",
            "--data",
            image_directory,
            "--out",
            trained_run,
            *quick_flags,
            "--model.width",
            4,
        )
        assert "another run" in line
        assert read_files(trained_run) == before

    def test_harden_takes_the_data_of_a_starting_run(
        self, get_cli_config, trained_run, image_directory
    ):
        assert get_cli_config("harden", "--model", trained_run)["data"] == str(image_directory)

    def test_harden_passes_options_to_the_run(
        self, run_cli, image_directory, quick_flags, tmp_path
    ):
        flags = "--method trades --method.steps 1 --addons ema --ema.decay 0.5 --model.width 4"
        assert (
            run_cli(
                "harden", "--data", image_directory, *flags.split(), "--no-baseline", *quick_flags
            )[0]
            == 0
        )
        recipe = json.loads((tmp_path / "runs/photos/run.json").read_text())["recipe"]
        assert recipe["method"]["steps"] == 1
        assert recipe["addons"] == [{"id": "ema", "decay": 0.5}]
        assert recipe["model_options"] == {"width": 4}
        assert list_baselines(tmp_path / "runs/photos") == []

    def test_harden_gives_unlabelled_data_to_the_hardened_model_only(
        self, run_cli, image_directory, quick_flags, tmp_path
    ):
        np.savez("pool.npz", x=np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8))
        flags = ["--method", "vat", "--unlabeled", "pool.npz", "--out", "a", "--audit.limit", 3]
        assert run_cli("harden", "--data", image_directory, *flags, *quick_flags).status == 0
        assert len(open_run("a").fingerprints["unlabelled"]) == 20
        assert "unlabelled" not in open_run("a/standard").fingerprints

    def test_harden_warnings_name_their_model(self, run_cli, image_directory, quick_flags):
        flags = ["--optimiser", "sgd", "--learning-rate", 1e30, "--audit.limit", 3]
        _, out, err = run_cli("harden", "--data", image_directory, *flags, *quick_flags)
        first, second = err.splitlines()
        assert "warning: Training diverged" in first
        assert "warning: Ordinary training: Training diverged" in second
        assert "diverged" in out

    def test_harden_uses_a_trained_model_as_the_baseline(
        self, run_cli, run_invalid_cli, custom_model_flags, image_directory, quick_flags, tmp_path
    ):
        assert (
            run_cli(
                "harden", *custom_model_flags, "--data", image_directory, "--out", "a", *quick_flags
            ).status
            == 0
        )
        assert list_baselines(tmp_path / "a") == ["Starting model"]
        assert "give its class again" in run_invalid_cli("audit", "a")
        assert (
            "\tred\t"
            in run_cli("predict", "a", image_directory / "red/0.png", *custom_model_flags[:2]).out
        )


class TestAuditCommand:
    def test_audit_repeats_a_runs_result_and_keeps_its_report(self, run_cli, trained_run):
        before = read_files(trained_run)
        status, out, _ = run_cli("audit", trained_run, *QUICK_EFFORT, "--fail-under", 0.5)
        again = Report.load(out.split("Report: ")[1].strip().removesuffix("report.html"))
        assert status == 0
        assert again.robust.tolist() == Report.load(trained_run).robust.tolist()
        assert read_files(trained_run) == before

    @pytest.mark.parametrize(
        ("flags", "has_curve"), [("", True), ("--no-curve", False), ("--attack fgsm", False)]
    )
    def test_audit_measures_a_curve_for_a_run_by_default(
        self, run_cli, trained_run, tmp_path, flags, has_curve
    ):
        run_cli("audit", trained_run, *QUICK_EFFORT, "--limit", 3, "--out", "o", *flags.split())
        assert bool(read_report(tmp_path / "o")["curve"]) == has_curve
        assert read_report(tmp_path / "o")["title"] == "cnn on photos"

    def test_audit_fails_under_the_threshold(self, run_cli, trained_run):
        attack = ["--threat", "linf:0.5", "--attack", "pgd", "--attack.steps", 10]
        assert run_cli("audit", trained_run, *attack).status == 0
        status, _, err = run_cli("audit", trained_run, *attack, "--fail-under", 0.5)
        assert status == 1
        assert "failed" in err

    @pytest.mark.parametrize("template", ["{}", "--model cnn --weights {}/model.safetensors"])
    def test_audit_on_training_examples_is_unreliable(
        self, run_cli, trained_run, image_directory, tmp_path, template
    ):
        flags = [
            "--data",
            image_directory,
            "--out",
            "o",
            "--fail-under",
            0,
            "--limit",
            20,
            *QUICK_EFFORT,
        ]
        model = [word.format(trained_run) for word in template.split()]
        assert run_cli("audit", *model, "--threat", "linf:8/255", *flags).status == 1
        assert "trained-on" in [finding.id for finding in Report.load(tmp_path / "o").findings]

    def test_audit_never_overwrites_the_runs_report(self, run_invalid_cli, trained_run):
        before = read_files(trained_run)
        assert "already holds report.json" in run_invalid_cli(
            "audit", trained_run, "--out", trained_run
        )
        assert read_files(trained_run) == before

    # The channels' means are 140/255 apart, and the attacker moves both.
    @pytest.mark.parametrize(("eps", "robust"), [("55/255", 1), ("85/255", 0)])
    def test_audit_measures_a_custom_model(
        self, run_cli, custom_model_flags, image_directory, tmp_path, eps, robust
    ):
        flags = ["--data", image_directory, "--threat", f"linf:{eps}", "--out", "o", "--limit", 9]
        assert (
            run_cli("audit", *custom_model_flags, "--model.gain", 0.5, *flags, *QUICK_EFFORT).status
            == 0
        )
        assert read_report(tmp_path / "o")["clean_accuracy"] == 1
        assert read_report(tmp_path / "o")["robust_accuracy"] == robust

    def test_audit_needs_class_names_if_a_class_is_missing(
        self, run_cli, run_invalid_cli, custom_model_flags, image_directory, tmp_path
    ):
        shutil.copytree(image_directory, "two", ignore=shutil.ignore_patterns("blue"))
        flags = [
            *custom_model_flags,
            "--data",
            "two",
            "--threat",
            "linf:0",
            "--out",
            "o",
            *QUICK_EFFORT,
        ]
        assert "--classes" in run_invalid_cli("audit", *flags)
        assert run_cli("audit", *flags, "--classes", "blue", "green", "red").status == 0
        assert read_report(tmp_path / "o")["clean_accuracy"] == 1
        (tmp_path / "names.txt").write_text("blue\ngreen\nred\n")
        assert run_cli("audit", *flags, "--classes", "names.txt").status == 0

    def test_audit_rejects_an_untrained_model(
        self, run_invalid_cli, custom_model_flags, image_directory
    ):
        for model in ("cnn", custom_model_flags[1]):
            line = run_invalid_cli(
                "audit", "--model", model, "--data", image_directory, "--threat", "linf:0.1"
            )
            assert "no trained weights" in line

    def test_audit_needs_a_size_for_mixed_images(
        self, run_cli, run_invalid_cli, custom_model_flags, image_directory
    ):
        shutil.copytree(image_directory, "mixed")
        Image.new("RGB", (20, 30), "red").save("mixed/red/large.png")
        flags = [
            *custom_model_flags,
            "--data",
            "mixed",
            "--threat",
            "linf:0",
            "--limit",
            3,
            *QUICK_EFFORT,
        ]
        assert "--size" in run_invalid_cli("audit", *flags)
        assert "6 × 6 pixels" in " ".join(run_cli("audit", *flags, "--size", 6).out.split())

    @pytest.mark.parametrize("command", ["audit", "attack", "export"])
    @pytest.mark.parametrize("bad", ["--out file", "--out file/below", "--out o --limit 0"])
    def test_commands_validate_options_before_reading(
        self, run_invalid_cli, tmp_path, command, bad
    ):
        (tmp_path / "file").write_text("mine")
        assert "absent" not in run_invalid_cli(command, "absent", "--detect", "kde", *bad.split())
        assert (tmp_path / "file").read_text() == "mine"

    def test_audit_writes_the_report_once(self, run_cli, trained_run, monkeypatch):
        saved = []
        monkeypatch.setattr(Report, "write_files", lambda _, directory: saved.append(directory))
        run_cli("audit", trained_run, *QUICK_EFFORT, "--limit", 3, "--no-curve", "--out", "o")
        assert len(saved) == 1


def test_attack_saves_examples_that_fool_predict(run_cli, run_invalid_cli, trained_run, tmp_path):
    flags = ["attack", trained_run, "--threat", "linf:0.4", "--attack", "pgd", "--out", "o"]
    assert run_cli(*flags, "--attack.steps", 10, "--limit", 6).status == 0
    saved = json.loads((tmp_path / "o/examples.json").read_text())["examples"]
    predictions = json.loads(run_cli("predict", trained_run, "--json", "o").out)
    assert len(saved) == 6
    assert [prediction["label"] for prediction in predictions] == [
        entry["prediction"] for entry in saved
    ]
    assert "holds attacked examples with different data" in run_invalid_cli(*flags)


def test_attack_target_is_a_class_name_or_index(run_cli, run_invalid_cli, trained_run, tmp_path):
    flags = ["attack", trained_run, "--threat", "linf:0.6", "--limit", 6, "--target"]
    for target in ("green", "1"):
        assert run_cli(*flags, target, "--out", target).status == 0
        saved = json.loads((tmp_path / target / "examples.json").read_text())["examples"]
        assert {entry["prediction"] for entry in saved} == {"green"}
    for target in ("mauve", "3"):
        assert "'blue', 'green', 'red'" in run_invalid_cli(*flags, target, "--out", "o")


class TestPredictCommand:
    def test_predict_labels_images_of_any_size(self, run_cli, trained_run):
        Image.new("RGBA", (50, 30), (200, 60, 60, 255)).save("large.png")
        Image.new("RGB", (5, 5), (60, 60, 200)).save("-small.jpg")
        predictions = json.loads(
            run_cli("predict", "--json", trained_run, "large.png", "--", "-small.jpg").out
        )
        assert [(prediction["file"], prediction["label"]) for prediction in predictions] == [
            ("large.png", "red"),
            ("-small.jpg", "blue"),
        ]
        assert all(1 / 3 < prediction["confidence"] <= 1 for prediction in predictions)

    @pytest.mark.parametrize("terminal", [False, True])
    def test_predict_escapes_file_names(
        self, run_cli, trained_run, image_directory, monkeypatch, terminal
    ):
        names = ["=1+1.png", "[red]a[bold].png", "\x1b]0;title\x07\t\n.png"]
        for name in names:
            shutil.copy(image_directory / "red/0.png", name)
        monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
        out = run_cli("predict", trained_run, *names).out
        assert "[red]a[bold].png" in out
        assert "\x1b]" not in out
        assert len(out.splitlines()) == 4
        assert terminal or "\n'=1+1.png\tred\t" in out

    def test_predict_applies_defenses(self, run_cli, trained_run, image_directory):
        noise = np.random.default_rng(0).integers(0, 2, (8, 8, 3), np.uint8) * 255
        Image.fromarray(noise).save("noise.png")
        flags = [trained_run, image_directory / "red", "noise.png", "--json"]
        plain = json.loads(run_cli("predict", *flags).out)
        coarse = ["--purify", "bit-depth", "--bit-depth.bits", 1]
        purified = json.loads(run_cli("predict", *flags, *coarse).out)
        assert purified[0]["label"] == "red"
        assert purified[0]["confidence"] != plain[0]["confidence"]
        guarded = run_cli("predict", *flags, "--detect", "kde", "--false-alarms", 0.2)
        *typical, outlier = [prediction["refused_by"] for prediction in json.loads(guarded.out)]
        assert outlier == ["kde"]
        assert typical.count([]) > len(typical) / 2

    def test_predict_names_unreadable_files(self, run_invalid_cli, trained_run, tmp_path):
        (tmp_path / "broken.png").write_text("not an image")
        np.savez("rows.npz", x=np.zeros((2, 5), np.float32))
        for name in ("broken.png", "absent.png", "rows.npz"):
            assert name in run_invalid_cli("predict", trained_run, name)
        np.save("one.npy", np.zeros((3, 8, 8), np.float32))
        assert "or .npz files" in run_invalid_cli("predict", trained_run, "one.npy")
