import io
from contextlib import redirect_stdout
from importlib import import_module

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casemate import CasemateError
from casemate.cli import COMMANDS
from casemate.cli.commands import audit_command, harden_command
from casemate.cli.parser.arguments import EarlyExit, parse_arguments
from casemate.cli.parser.options import Duration
from casemate.runtime.constraints import get_union_members

NUMERIC_OPTIONS = [
    (command, option)
    for command in COMMANDS
    for option in import_module(f"casemate.cli.commands.{command}_command").OPTIONS
    if {int, float, Duration, list[float]} & {*get_union_members(option.hint)}
    and str not in get_union_members(option.hint)
    and not option.is_switch
]
FINITE = st.floats(allow_nan=False, allow_infinity=False)
NAMES = st.one_of(
    st.sampled_from(["no", "007", "1e3", "2024-01-02", "a: b", "#1", "~", "*x", "[a]", "{", "é"]),
    st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1),
).filter(lambda name: name != "null" and not name.startswith("-"))


def parse_flags(command, *arguments):
    return parse_arguments("audit", list(map(str, arguments)), command.OPTIONS, command.CHOICES)


def test_numeric_options_reject_non_finite_values():
    assert len(NUMERIC_OPTIONS) > 50
    for command, option in NUMERIC_OPTIONS:
        for text in ("nan", "inf", "-inf", ".inf", "1e999", "9" * 5000, "", "1/0", "true", "[nan]"):
            with pytest.raises(CasemateError, match=f"^{option.flag} must be [^\n]{{1,200}}$"):
                parse_arguments(command, [option.flag, text], [option], {})


@given(NAMES, st.lists(NAMES, min_size=2, max_size=3), st.lists(FINITE, min_size=2), st.booleans())
def test_option_values_round_trip_through_a_config(
    tmp_path_factory, name, names, numbers, use_bf16
):
    arguments = ["--data", name, "--classes", *names, "--mean", *numbers, f"--title={name}"]
    arguments += ["--bf16" if use_bf16 else "--no-bf16", "--purify", "jpeg", "--jpeg.quality", 9]
    values = parse_flags(audit_command, *arguments)
    expected = {"data": name, "title": name, "classes": names, "mean": numbers, "bf16": use_bf16}
    assert values.items() >= (expected | {"jpeg_options": {"quality": 9}}).items()

    with redirect_stdout(io.StringIO()) as printed, pytest.raises(EarlyExit):
        parse_flags(audit_command, *arguments, "--print-config")
    file = tmp_path_factory.getbasetemp() / "printed.yaml"
    file.write_text(printed.getvalue())
    assert parse_flags(audit_command, "--config", file) == values


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999))
def test_duration_sums_its_units(hours, minutes, seconds):
    values = parse_flags(harden_command, "--audit.budget", f"{hours}h{minutes}m {seconds}s")
    assert values["audit.budget"] == 3600 * hours + 60 * minutes + seconds


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from([option.flag for option in audit_command.OPTIONS])
        | st.sampled_from(["--", "-", "--=", "--no-", "--config", "--pgd.", "pgd", "null", "1"])
        | st.text("[]{},-=.:1a \0", max_size=4),
        max_size=5,
    )
)
def test_parse_arguments_returns_every_setting_or_a_one_line_error(arguments):
    try:
        values = parse_flags(audit_command, *arguments)
    except CasemateError as error:
        assert "\n" not in str(error)
    else:
        assert values.keys() >= {option.name for option in audit_command.OPTIONS}


@pytest.mark.parametrize(
    ("tokens", "name", "expected"),
    [
        (["--mean", "0.5", "-1e-1", "1/4"], "mean", [0.5, -0.1, 0.25]),
        (["--mean", "0.5,0.4"], "mean", [0.5, 0.4]),
        (["--mean", "[0.5,", "0.4]"], "mean", [0.5, 0.4]),
        (["--mean", "(0.5, 0.4)"], "mean", [0.5, 0.4]),
        (["--mean=0.5"], "mean", 0.5),
        (["--class-weights", "balanced"], "class_weights", "balanced"),
        (["--addons", "awp,ema"], "addons", ["awp", "ema"]),
        (["--no-audit.curve"], "audit.curve", False),
        (["--audit.no-curve"], "audit.curve", False),
        (["--audit.curve", "false"], "audit.curve", False),
        (["--audit.curve"], "audit.curve", True),
        (["--audit.curve", "0.05", "1/5"], "audit.curve", [0.05, 0.2]),
        (["--audit.curve", "[0.05, 0.2]"], "audit.curve", [0.05, 0.2]),
        (["--audit.curve=0.05"], "audit.curve", [0.05]),
        (["--audit.distances"], "audit.distances", True),
        (["--no-fine-tune"], "fine_tune", False),
        (["--no-method.batch-statistics"], "method.batch_statistics", False),
        (["--epochs", "3", "--epochs", "null"], "epochs", None),
        (["--checkpoint-every", "2m"], "checkpoint_every", 120),
    ],
)
def test_options_accept_common_spellings(get_cli_config, tokens, name, expected):
    assert get_cli_config("harden", *tokens)[name] == expected


def test_unannotated_option_infers_its_type(run_cli, get_cli_config, custom_model_flags):
    expected = {
        "2": 2,
        "1e-3": 0.001,
        "false": False,
        "[1, 2]": [1, 2],
        "{a: 1}": {"a": 1},
        "x": "x",
    }
    for tokens, value in expected.items():
        printed = run_cli(
            "audit", *custom_model_flags, "--model.gain", tokens, "--print-config"
        ).out
        custom_model_flags[-1].with_name("c.yaml").write_text(printed)
        assert get_cli_config("audit", "--config", "c.yaml")["model.gain"] == value


def test_path_option_rejects_an_empty_value(run_invalid_cli):
    assert "--out must be a name, got an empty" in run_invalid_cli("audit", "--out", "")


def test_error_messages_escape_control_characters(run_invalid_cli):
    for arguments in (["--\x1b[2J\n"], ["--data", "\x1b[2J\n"], ["--config", "\x1b[2J\n"]):
        assert "\x1b" not in run_invalid_cli("harden", *arguments)
