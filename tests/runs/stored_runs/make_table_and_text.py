"""How the stored table and text runs were made, by release 0.1. Never regenerate them.

Each has `NAME-inputs.csv` and the predictions of that release in `NAME-predictions.json`.
"""

import csv
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import casemate as cm
from casemate.workflows.predict import predict

TABLE_COLUMNS = ["income", "age", "region", "member"]
ADJECTIVES = {"negative": ["bad", "awful", "dull"], "positive": ["good", "superb", "charming"]}
NOUNS = ["film", "plot", "café", "cast", "ending"]


def generate_table_row(index):
    income, region = index * 37 % 101 * 10.5, ["north", "south", "west"][index % 3]
    age = "" if index % 17 == 0 else 20 + index * 7 % 43
    label = "approved" if income + 300 * (region == "west") > 620 else "declined"
    return [income, age, region, ["yes", "no"][index % 5 < 2], label]


def generate_text_row(index):
    label = list(ADJECTIVES)[index % 2]
    return [f"The {NOUNS[index % 5]} of part {index} was {ADJECTIVES[label][index % 3]}!", label]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def create_run(directory, columns, generate_row, model, threat, **options):
    write_csv(Path("data.csv"), [[*columns, "label"], *map(generate_row, range(240))])
    cm.harden(model, "data.csv", threat, label="label", out=directory, bf16=False, **options)
    record_path = directory / "run.json"  # It must not name this machine's temporary directory.
    record_path.write_text(record_path.read_text().replace(f"{Path.cwd()}/", ""))
    (directory / ".lock").unlink()
    inputs_path = directory.with_name(f"{directory.name}-inputs.csv")
    write_csv(inputs_path, [columns, *(generate_row(index)[:-1] for index in range(250, 262))])
    predictions = [[row.label, row.confidence] for row in predict(directory, inputs_path)]
    directory.with_name(f"{directory.name}-predictions.json").write_text(json.dumps(predictions))


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        options = {"model_options": {"width": 8, "depth": 1}, "epochs": 10}
        threat = cm.ByColumn("2%")
        create_run(
            output_directory / "table",
            TABLE_COLUMNS,
            generate_table_row,
            "table-mlp",
            threat,
            **options,
        )
        options = {"model_options": {"width": 4, "buckets": 128, "dropout": 0.0}, "epochs": 10}
        threat = cm.WordSwap(1, {word: words for words in ADJECTIVES.values() for word in words})
        create_run(output_directory / "text", ["text"], generate_text_row, "gru", threat, **options)
