"""Table files in any dialect give the same examples as clean ones, or an error."""

import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

from casemate.data import text_files
from casemate.data.reading import detect_schema, read_examples, read_splits
from casemate.data.tabular import TableSchema, TextSchema, raw_table
from casemate.data.tabular.formats import is_tabular, read_raw_table
from casemate.data.tabular.reading import read_tabular, read_unlabelled_rows
from casemate.errors import CasemateError

CLEAN = """age,income,region,member,label
30,1200.5,EU,true,good
41,-3.25,NA,false,bad
52,98000,EU,true,good
"""
INPUTS = [[30, 1200.5, 1, 0, 1], [41, -3.25, 0, 1, 0], [52, 98000, 1, 0, 1]]
RECORDS = [
    {"age": 30, "income": 1200.5, "region": "EU", "member": True, "label": "good"},
    {"age": 41, "income": -3.25, "region": "NA", "member": False, "label": "bad"},
    {"age": 52, "income": 98000, "region": "EU", "member": True, "label": "good"},
]
TEXTS = ['"Great" is the word', '" open quote here', 'and it ends here "', "NA"]


@pytest.fixture
def write_file(tmp_path):
    def write(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def read_train(path, **options):
    return read_tabular(path, **options)["train"]


def list_inputs(examples):
    return examples.load_inputs(torch.arange(len(examples))).tolist()


def assert_clean(examples):
    assert list_inputs(examples) == INPUTS
    assert (examples.targets.tolist(), examples.classes) == ([1, 0, 1], ("bad", "good"))


def prepend_column(*cells):
    return "".join(f"{c},{line}\n" for c, line in zip(cells, CLEAN.splitlines(), strict=True))


DIALECTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "german": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "padded": CLEAN.replace(",", " , "),
    "case": CLEAN.replace("label", "LABEL").replace("EU,true", "EU,TRUE", 1),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "old mac": CLEAN.replace("\n", "\r"),
    "yes and no": CLEAN.replace("true", "yes").replace("false", "no"),
    "index": prepend_column("", 0, 1, 2),
    "title": "Customers,,,,\nExported,2024,,,\n" + CLEAN,
    "thousands": CLEAN.replace("1200.5", '"1,200.5"').replace("98000", '"98,000"'),
    "spaced thousands": CLEAN.replace("98000", "98\u00a0000"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN + CLEAN.splitlines()[0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_tabular_accepts_every_dialect(write_file, dialect):
    assert_clean(read_train(write_file(DIALECTS[dialect])))


def test_read_tabular_accepts_compressed_and_json_files(write_file, tmp_path):
    files = [
        write_file(pack(CLEAN.encode()), f"t.CSV.{suffix}")
        for suffix, pack in {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}.items()
    ]
    files += [write_file("\n".join(map(json.dumps, RECORDS)), "t.jsonl")]
    files += [write_file(json.dumps(RECORDS), "t.json"), tmp_path / "t.csv.zip"]
    with zipfile.ZipFile(files[-1], "w") as archive:
        archive.writestr("t.csv", CLEAN)
    for file in files:
        assert is_tabular(file)
        assert_clean(read_train(file))


def test_read_tabular_reads_parquet_and_rejects_an_invalid_file(write_file, tmp_path):
    frame = pd.DataFrame(RECORDS, index=[7, 3, 9])
    frame.to_parquet(tmp_path / "t.parquet")
    assert_clean(read_train(tmp_path / "t.parquet"))
    with pytest.raises(CasemateError, match="as Parquet"):
        read_train(write_file(CLEAN, "bad.parquet"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,label\n"1,234",a\n"5,678",b', "Line 2 .*fraction or thousands"),
        ("x;label\n1.234;a\n5.678;b", "fraction or thousands"),
        ("x,label\n1.500,a\n750,b", "fraction or thousands"),
        ("x;label\n1.5;a\n2,5;b", "one decimal mark"),
        ("x,label\n$5,a\n$7,b", r"'\$5' in the column 'x'"),
        ("x,label\n" + "".join(f"{n} kg,a\n" for n in range(6)), "no unit"),
        (CLEAN.replace("41", "forty"), "Line 3 .*'forty'"),
        (CLEAN.replace("41", "1e39"), "too large"),
        (CLEAN.replace("1200.5", "1200,5"), "Line 2 .*6 cells"),
        (CLEAN.replace("41,", ""), "Line 3 .*4 cells"),
        (CLEAN.replace("NA", '"NA'), "Line 3 .*quotes"),
        (CLEAN.replace("bad", "Good"), "'good' and 'Good'"),
        (CLEAN.replace("bad", ""), "Line 3 .*no label"),
        (CLEAN + "Total,9,EU,true,good", "Line 5 .*totals"),
        (CLEAN.replace("income", "age"), "two columns named 'age'"),
        (CLEAN.partition("\n")[2], "--label"),
        ("x,label\n" + "".join(f"1,{n}.5\n" for n in range(30)), "not look like classes"),
        (CLEAN.encode("utf-16-le"), "not text in UTF-8, UTF-16 or Windows-1252"),
        ('x,c,label,z\n1,"p,q",a,1\n2,r,b\n', "Line 3 .*3 cells"),
        ("d,label\n01/02/2024,a\n03/04/2024,b", "Line 2 .*day or the month"),
        ("split,x,label\ntrain,1,a\ntset,2,b", "Line 3 .*'tset'"),
        ("", "no rows"),
    ],
)
def test_read_tabular_names_ambiguous_or_invalid_content(write_file, content, message):
    with pytest.raises(CasemateError, match=message):
        read_train(write_file(content))


def test_read_tabular_infers_a_decimal_mark_from_other_columns(write_file):
    grouped = read_train(write_file("x;z;label\n1.234;0,5;a\n5.678;2;b"))
    assert list_inputs(grouped) == [[1234, 0.5], [5678, 2]]
    assert list_inputs(read_train(write_file("x,label\n1.125,a\n5.375,b"))) == [[1.125], [5.375]]
    assert list_inputs(read_train(write_file("x;z;label\n1.125;0.5;a\n2.250;2;b")))[1] == [2.25, 2]


def test_read_tabular_imputes_and_counts_missing_cells(write_file):
    file = write_file("n,flag,c,label\n1,0,x,a\n?,1,y,b\n9,NA,,a\n2,1,y,b\n")
    with pytest.warns(UserWarning, match="3 in 'n', 'flag', 'c'. Line 3"):
        examples = read_train(file)
    assert list_inputs(examples)[1:3] == [[2, 1, 0, 1], [9, 1, 0, 1]]
    assert examples.schema.kinds == ("integer", "binary", "category")


@pytest.mark.parametrize("name", ["NO", "NR", "Index", "row", "user_id", "set"])
def test_read_tabular_keeps_a_feature_with_an_index_like_name(write_file, name):
    examples = read_train(write_file(prepend_column(name, 0, 1, 2)))
    assert list_inputs(examples) == [[index, *row] for index, row in enumerate(INPUTS)]


def test_read_tabular_allows_the_category_train_in_a_feature_called_set(write_file):
    parts = read_tabular(write_file(prepend_column("set", "train", "bus", "car")))
    assert list(parts) == ["train"]
    assert parts["train"].schema.categories[0] == ("bus", "car", "train")


def test_read_tabular_distinguishes_categories_by_case_and_punctuation(write_file):
    schema = read_train(write_file("gene,label\nAA,0\nAa,1\naa,0\naa.,1\n?,0\n")).schema
    assert schema.categories == (("?", "AA", "Aa", "aa", "aa."),)
    with pytest.warns(UserWarning, match="'aA'"):
        rows = read_unlabelled_rows([write_file("gene\nAa\naA\n", "new.csv")], schema)
    assert list_inputs(rows) == [[0, 0, 1, 0, 0], [0] * 5]


def test_read_frame_keeps_padded_and_numeric_looking_categories():
    frame = pd.DataFrame({"job": ["a", " a", "a"], "zip": ["01", "1", "1.0"]})
    frame["grade"] = pd.Categorical([10, 2, 10])
    schema = read_examples((frame, [0, 1, 0])).schema
    assert schema.categories == ((" a", "a"), ("01", "1", "1.0"), ("2", "10"))


def test_read_tabular_keeps_a_column_with_many_categories(write_file):
    body = "".join(f"town {n % 300},{n % 2}\n" for n in range(900))
    assert read_train(write_file(f"town,label\n{body}")).input_shape == (300,)


@pytest.mark.parametrize(
    "dates",
    [
        ("1970-01-02", "1970-01-31", "1970-02-01T12:00"),
        ("02/01/1970 00:00", "31/01/1970 00:00", "01/02/1970 12:00"),
        ("1/2/1970 0:00", "1/31/1970 0:00", "2/1/1970 12:00"),
    ],
)
def test_read_tabular_encodes_dates_as_days_since_1970(write_file, dates):
    examples = read_train(write_file(prepend_column("joined", *dates)))
    assert [row[0] for row in list_inputs(examples)] == [1, 30, 31.5]
    assert examples.schema.decode_row(list_inputs(examples)[1])["joined"] == "1970-01-31"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_text_detects_the_encoding_from_a_later_block(write_file, monkeypatch, encoding):
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 64)
    content = "job,label\r\n" + "clerk,0\r\n" * 40 + "café €,1\r\n"
    file = write_file(content.encode(encoding))
    assert text_files.read_text(file) == content.replace("\r", "")
    assert read_train(file).schema.categories == (("café €", "clerk"),)


def test_read_tabular_checks_cells_below_the_sampled_rows(write_file):
    start = "x,label\n" + "".join(f"{n},{n % 2}\n" for n in range(1500))
    assert list_inputs(read_train(write_file(start + '"1,234.5",0\n')))[-2:] == [[1499], [1234.5]]
    with pytest.raises(CasemateError, match=r"Line 1502 .*'lots'"):
        read_train(write_file(start + "lots,0\n"))


def test_describe_example_counts_blank_rows_and_line_breaks(write_file):
    file = write_file('text,label\n\n"one\n\ntwo",a\n,\nthree,b\n')
    examples = read_train(file)
    assert examples.stored == ["one\n\ntwo", "three"]
    assert [examples.describe_example(0), examples.describe_example(1)] == [
        f"line 3 of {file}",
        f"line 7 of {file}",
    ]


def test_table_schema_without_stored_case_sensitivity_ignores_case(write_file):
    stored = {"names": ["job"], "kinds": ["category"], "categories": [["Clerk", "pilot"]]}
    schema = TableSchema(**stored, low=[0], high=[1], fill=[1], label="label")
    with pytest.warns(UserWarning, match="Missing cells"):
        rows = read_unlabelled_rows([write_file("job\nCLERK.\n?\n")], schema)
    assert list_inputs(rows) == [[1, 0], [0, 1]]


def test_read_splits_reproduces_the_splits_of_stored_runs():
    numbers = np.arange(30_000)
    frame = pd.DataFrame({"x": np.minimum(numbers, 29_900 + numbers % 50)})
    splits = read_splits((frame, numbers**2 % 7), seed=3)
    assert [int(part.parent_indices.sum()) for part in vars(splits).values()] == [
        344872242,
        15206805,
        89905953,
    ]


def test_table_schema_round_trips_json_and_matches_columns_by_name(write_file):
    schema = read_train(write_file(CLEAN)).schema
    stored = json.loads(json.dumps(schema.to_json()))
    assert stored.pop("modality") == "table" and TableSchema(**stored) == schema
    new = write_file("Region;note;MEMBER;income;Age\n\nNA;hi;no;1e7;200\nAsia;;1;0,1;5", "new.csv")
    with pytest.raises(CasemateError, match="'no' in the column 'MEMBER'"):
        read_unlabelled_rows([new], schema)
    new.write_text(new.read_text().replace(";1;", ";yes;"))
    with pytest.warns(UserWarning, match="'Asia'"):
        rows = read_unlabelled_rows([write_file(CLEAN), new], schema)
    assert rows.stored[3].tolist() == [200, 1e7, 0, 1, 0]
    assert rows.describe_example(3) == f"line 3 of {new}" and rows.targets.tolist() == [-1] * 5
    decoded = {"age": 5, "income": 0.1, "region": "(unknown)", "member": "true"}
    assert schema.decode_row(rows.stored[4]) == decoded
    changes = schema.describe_changes(rows.stored[0], rows.stored[1])
    assert changes[1:3] == [("income", "1200.5", "-3.25"), ("region", "EU", "NA")]
    with pytest.raises(CasemateError, match="no column 'income'"):
        read_unlabelled_rows([write_file("age,region,member\n1,EU,true")], schema)


def test_read_tabular_preserves_quotes_in_texts(write_file):
    quoted = ['"' + text.replace('"', '""') + '"' for text in TEXTS]
    for cells, name, separator in (
        (TEXTS, "a.tsv", "\t"),
        (quoted, "b.tsv", "\t"),
        (quoted, "c.csv", ","),
    ):
        lines = [
            f"sentence{separator}label",
            *(f"{cell}{separator}{n % 2}" for n, cell in enumerate(cells)),
        ]
        examples = read_train(write_file("\n".join(lines), name))
        assert (examples.stored, examples.schema) == (TEXTS, TextSchema("sentence", "label"))
    files = [
        write_file("\n".join(TEXTS), "new.txt"),
        write_file('Sentence\n"yes, fine"\nno; bad', "new.csv"),
    ]
    assert read_unlabelled_rows(files, examples.schema).stored == [*TEXTS, "yes, fine", "no; bad"]


def test_read_tabular_requires_the_text_option_for_texts_among_features(write_file):
    file = write_file(prepend_column("remark", "one two three", "four five six", "and a third"))
    with pytest.raises(CasemateError, match="--text COLUMN"):
        read_train(file)
    assert read_train(file, text="Remark").stored[0] == "one two three"
    assert_clean(read_train(file, text="none"))


def test_read_tabular_fits_ranges_on_the_training_split_only(write_file):
    parts = read_tabular(write_file(prepend_column("split", "train", "train", "Test")))
    assert parts["train"].schema.high[0] == 41
    assert parts["test"].take(torch.arange(1)).x[0, 0] == 52


def test_read_tabular_treats_minus_one_and_one_as_two_classes(write_file):
    examples = read_train(write_file("x,label\n1,-1\n2,+1\n3,1.0\n4,-1.0"))
    assert (examples.targets.tolist(), examples.classes) == ([0, 1, 1, 0], ("-1", "1"))


def test_read_splits_keeps_duplicate_rows_in_one_split(write_file):
    rows = [
        f"word number {n % 40}".upper() if n > 70 else f"word number {n % 40}" for n in range(120)
    ]
    for header, cells in (("text", rows), ("x", [f"{n % 40}.5" for n in range(120)])):
        body = "".join(f"{cell},{n % 2}\n" for n, cell in enumerate(cells))
        with pytest.warns(UserWarning, match="only 40 different"):
            splits = read_splits(write_file(f"{header},label\n{body}"))
        groups = [set((part.parent_indices % 40).tolist()) for part in vars(splits).values()]
        assert sum(map(len, groups)) == 40


def test_detect_schema_caches_a_table_until_the_file_changes(write_file):
    path = write_file("x,label\n" + "".join(f"{n}.5,{n % 2}\n" for n in range(20)))
    schema = detect_schema(path, None, None)
    assert read_splits(path).train.schema is schema
    path.write_text(path.read_text().replace("19.5", "91.5"))
    assert read_splits(path).train.schema.high == (91.5,)


def test_detect_schema_distinguishes_an_image_manifest_from_texts(write_file):
    assert detect_schema(write_file("path,label\na.png,cat\nb.JPG,dog"), None, None) is None
    texts = write_file("text,label\nsee my cat.png,a\nno picture here,b\nnor here,a")
    assert detect_schema(texts, None, None) == TextSchema()


def test_read_tabular_rejects_damaged_and_oversized_files(write_file, monkeypatch):
    with pytest.raises(CasemateError, match="cannot be unpacked"):
        read_train(write_file(gzip.compress(CLEAN.encode())[:-12], "t.csv.gz"))
    monkeypatch.setattr(raw_table, "MAX_CELLS", 10)
    with pytest.raises(CasemateError, match="10 cells"):
        read_train(write_file(CLEAN))
    monkeypatch.setattr(text_files, "MAX_BYTES", 500)
    with pytest.raises(CasemateError, match="holds more than"):
        read_train(write_file(gzip.compress(CLEAN.encode() * 50), "t.csv.gz"))


def test_read_tabular_reads_drebin_and_sst2(external_data_directory):
    with pytest.warns(UserWarning, match="5 in 'TelephonyManager.getSimCountryIso'"):
        drebin = read_train(external_data_directory / "drebin215.csv.gz", label="class")
    assert (len(drebin), *drebin.input_shape) == (15036, 215) and drebin.targets.sum() == 5560
    assert set(drebin.schema.kinds) == {"binary"}
    assert len(read_train(external_data_directory / "sst2_train.tsv")) == 6920


@pytest.mark.parametrize("repeat_count", [1, 2, 400])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_read_raw_table_preserves_string_cells_at_any_repetition(
    write_file, separator, repeat_count
):
    generator = np.random.default_rng(repeat_count)
    groups = [
        ["01", "02", "1"],
        ["1.1", "1.10", "1.500"],
        ["true", "TRUE", "false"],
        ["1E3", "2e1", "+5"],
        ["NA", "None", ""],
        ["inf", "nan", "-0"],
        ["2020-01-01", "2020-1-1", "2021-02-03"],
    ]
    expected = {
        f"c{index}": generator.permutation(group * repeat_count).tolist()
        for index, group in enumerate(groups)
    }
    path = write_file(pd.DataFrame(expected).to_csv(sep=separator, index=False))
    assert read_raw_table(path, expected, lambda names: names).frame.to_dict("list") == expected


def test_read_tabular_preserves_thousands_and_labels_in_repeated_numerals(write_file):
    examples = read_train(write_file("price;weight;label\n" + "1.500;0,5;1.1\n750;1,5;1.10\n" * 20))
    assert list_inputs(examples) == [[1500, 0.5], [750, 1.5]] * 20
    assert examples.classes == ("1.1", "1.10")


def test_read_tabular_detects_a_thousands_separator_below_the_sampled_rows(write_file):
    path = write_file("price;weight;label\n" + "750;0,5;a\n" * 1001 + "1.500;0,5;b\n")
    assert list_inputs(read_train(path))[-2:] == [[750, 0.5], [1500, 0.5]]
