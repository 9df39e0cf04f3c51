"""The text models, and training them."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch

import casemate as cm
from casemate import CasemateError
from casemate.methods import PwwsAt
from casemate.models.architectures import recurrent
from casemate.models.loading.factory import build_model, get_published_class_names, rebuild_model
from casemate.runs.run import open_run
from casemate.threats.text.word_swap import WordSwap

TEXTS = ["a good film , good", "bad", "", "A dull film", "good " * 9, "a bad film , dull ,"]
TABLE = {"good": ["fine", "nice"], "bad": ["poor", "dull"], "film": ["movie"]}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", ",", "good", "bad", "dull", "film"]
SMALL = {"width": 16, "buckets": 512}
LIMIT = 16

ignore_undertraining = pytest.mark.filterwarnings("ignore:The model has not learned")


def generate_reviews(count=200):
    generator, labels = random.Random(0), torch.arange(count) % 2
    words = [
        f"{generator.randrange(20)} {'good' if y else 'bad'} film {generator.randrange(20)}"
        for y in labels
    ]
    return words, labels


def test_gru_reads_each_text_alone_and_to_its_end(monkeypatch):
    model, _ = build_model("gru", input_shape=(), classes=3, options=SMALL)
    model.double()
    texts = [*TEXTS, "a " * 2000 + "good", "a " * 2000 + "bad", "\ud800 日本"]
    together = model(texts)
    monkeypatch.setattr(recurrent, "TOKENS_PER_PASS", 1)
    assert torch.allclose(together, model(texts), atol=1e-12)
    assert not torch.equal(together[-2], together[-3])


def test_hash_tokens_is_stable_for_stored_weights():
    assert recurrent._hash_tokens("Wonderful!") == (4487763679317725264, 2853874741542130666)


def test_gru_rejects_numbers_and_a_bare_string():
    with pytest.raises(CasemateError, match="takes text"):
        build_model("gru", input_shape=(1, 8, 8), classes=2)
    with pytest.raises(CasemateError, match="in a list"):
        recurrent.Gru((), 2, **SMALL)("good")


def test_pwws_at_learns_the_substitutes_and_the_run_stores_them(tmp_path):
    table = tmp_path / "table.json"
    table.write_text(json.dumps(TABLE))
    threat, accuracies = WordSwap(2, table), {}
    for method in ("standard", "pwws-at"):
        options = {"epochs": 5, "model_options": SMALL, "out": tmp_path / method}
        run = cm.harden("gru", generate_reviews(), threat, method=method, **options)
        accuracies[method] = cm.audit(run.model, run.splits.test, threat).robust_accuracy
    assert accuracies["pwws-at"] > 0.95 > 0.75 > accuracies["standard"]

    table.unlink()
    opened = open_run(run.folder)
    assert opened.threat == threat
    assert torch.equal(opened.model(TEXTS), run.model(TEXTS))

    table.write_text(json.dumps(TABLE))
    stored = json.loads((run.folder / "run.json").read_text())
    stored["threat"][0]["substitutes"] = str(table)
    (run.folder / "run.json").write_text(json.dumps(stored))
    with pytest.raises(CasemateError, match="damaged"):
        open_run(run.folder)


@ignore_undertraining
def test_pwws_at_trains_on_listed_substitutes_only():
    pairs = []

    class RecordingPwwsAt(PwwsAt):
        def loss(self, session, batch, adversarial):
            pairs.extend(zip(batch.inputs, adversarial.inputs, strict=True))
            return super().loss(session, batch, adversarial)

    cm.harden(
        "gru",
        generate_reviews(),
        WordSwap(1, TABLE),
        method=RecordingPwwsAt,
        epochs=1,
        model_options=SMALL,
    )
    changes = [
        [(old, new) for old, new in zip(a.split(), b.split(), strict=True) if old != new]
        for a, b in pairs
    ]
    assert max(map(len, changes)) == 1
    assert all(new in TABLE[old] for changed in changes for old, new in changed)


def save_hf_model(directory, kind, *, head=True, **tokenizer_options):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    core = Tokenizer(models.WordLevel({w: n for n, w in enumerate(VOCABULARY)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=LIMIT, unk_token="[UNK]", **tokenizer_options
    )
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(VOCABULARY), hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    config.update(
        {"intermediate_size": 8, "initializer_range": 0.5, "id2label": {0: "no", 1: "yes"}}
    )
    auto = "AutoModelForSequenceClassification" if head else "AutoModelForMaskedLM"
    model = getattr(transformers, auto).from_config(config).eval()
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return f"hf:{directory}", model, transformers.AutoTokenizer.from_pretrained(directory)


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("bert", ["input_ids", "token_type_ids", "attention_mask"]),
        ("roberta", ["input_ids", "attention_mask"]),
        ("gpt2", ["input_ids", "attention_mask"]),
        ("fnet", ["input_ids"]),
    ],
)
def test_hf_matches_transformers_on_each_text_alone(tmp_path, kind, inputs):
    name, source, tokenizer = save_hf_model(tmp_path, kind, model_input_names=inputs)
    model, record = build_model(name, input_shape=(), classes=None)
    alone = [source(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS]
    assert torch.allclose(model(TEXTS), torch.cat(alone), atol=1e-4)
    assert record.trained
    assert get_published_class_names(name) == ("no", "yes")


def test_tokenised_rejects_a_long_text_unless_truncate_is_set(tmp_path):
    name, long = save_hf_model(tmp_path, "bert")[0], "good " * LIMIT
    with pytest.raises(CasemateError, match=f"has {LIMIT + 2} tokens"):
        build_model(name, input_shape=(), classes=None)[0]([long])
    model = rebuild_model(
        build_model(name, input_shape=(), classes=None, options={"truncate": True})[1]
    )
    assert torch.equal(model([long + "bad"]), model(["good " * (LIMIT - 2)]))


@ignore_undertraining
def test_harden_stores_a_language_model_in_a_self_contained_run(tmp_path):
    name = save_hf_model(tmp_path / "source", "bert", head=False)[0]
    threat = WordSwap(1, TABLE)
    run = cm.harden(
        name, generate_reviews(60), threat, method="pwws-at", epochs=1, out=tmp_path / "run"
    )
    shutil.rmtree(tmp_path / "source")
    assert torch.equal(cm.load(tmp_path / "run")(TEXTS), run.model(TEXTS))
    planted = {"auto_map": {"AutoModel": "planted.Model"}, "attn_implementation": "planted/kernel"}
    record = replace(run.architecture, config=run.architecture.config | planted)
    assert "planted" not in repr(vars(rebuild_model(record).backbone.config))


def test_hf_needs_text_and_a_tokenizer(tmp_path):
    name = save_hf_model(tmp_path, "bert")[0]
    with pytest.raises(CasemateError, match="takes text"):
        build_model(name, input_shape=(3, 8, 8), classes=2)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(CasemateError, match="tokenizer"):
        build_model(name, input_shape=(), classes=2)
