from pathlib import Path

import casemate as cm
from casemate.methods import Gaussian


def test_certify_command_uses_the_sigma_and_directory_of_a_run(run_cli, image_directory):
    cm.harden("cnn", image_directory, "l2:0.1", method=Gaussian(sigma=0.4), epochs=3, out="run")
    arguments = ["certify", "run", "--radius", "0.3", "--draws", "500", "--fail-under", "0.9"]
    status, out, _ = run_cli(*arguments)
    assert status == 0 and "smoothed classifier" in out
    page = Path(out.splitlines()[-1].removeprefix("Certificate: "))
    assert page.is_relative_to("run") and cm.Certificate.load(page.parent).sigma == 0.4
    assert run_cli(*arguments).status == 0

    status, out, err = run_cli(*arguments, "--data", image_directory)
    assert status == 1 and "used to train" in out and "unreliable" in err


def test_certify_command_applies_fail_under_to_a_custom_model(
    run_cli, custom_model_flags, image_directory
):
    arguments = [
        "certify",
        *custom_model_flags,
        "--data",
        image_directory,
        "--limit",
        "6",
        "--draws",
        "300",
    ]
    arguments += ["--fail-under", "0.9"]
    assert run_cli(*arguments, "--radius", "0.25", "--out", "out").status == 0
    assert cm.Certificate.load("out").certified_accuracy() == 1
    status, _, err = run_cli(*arguments, "--sigma", "5", "--radius", "5")
    assert status == 1 and "below 0.9" in err


def test_certify_command_reports_bad_arguments_in_one_line(
    run_invalid_cli, custom_model_flags, image_directory
):
    assert "--model, --data." in run_invalid_cli("certify")
    assert "--radius" in run_invalid_cli("certify", "run", "--fail-under", "0.5")
    assert "more draws" in run_invalid_cli(
        "certify", *custom_model_flags, "--data", image_directory, "--radius", "2"
    )
