"""Hugging Face models that are not plain image classifiers."""

import pytest
import torch
import transformers
from support.audio import write_clip
from tokenizers import Tokenizer, models, pre_tokenizers

import casemate as cm
from casemate import CasemateError
from casemate.data.audio.reading import AudioSchema
from casemate.models.loading.factory import build_model, rebuild_model
from casemate.models.loading.record import ModelRecord
from casemate.workflows.inputs.resolution import resolve_model

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def save_roberta(directory, **options):
    core = Tokenizer(models.WordLevel({"?": 0, "<pad>": 1, "a": 2, "b": 3}, "?"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")
    config = transformers.RobertaConfig(
        vocab_size=4, max_position_embeddings=14, **SIZES, **options
    )
    transformers.RobertaForSequenceClassification(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return f"hf:{directory}"


def test_tokenised_limit_excludes_the_position_offset_of_roberta(tmp_path):
    name, text = save_roberta(tmp_path), "a b " * 6
    model, _ = build_model(name, input_shape=(), classes=None, options={"truncate": True})
    assert torch.equal(model([text + "a " * 9]), model([text]))
    with pytest.raises(CasemateError, match="13 tokens and the model takes 12"):
        build_model(name, input_shape=(), classes=None)[0]([text + "a"])


@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
def test_build_model_rejects_another_problem_type_unless_the_head_is_new(tmp_path, problem_type):
    name = save_roberta(tmp_path, problem_type=problem_type, num_labels=3)
    for weights in (None, tmp_path / "model.safetensors"):
        with pytest.raises(CasemateError, match=f"problem_type='{problem_type}'"):
            build_model(name, input_shape=(), classes=3, weights=weights)
    _, record = build_model(name, input_shape=(), classes=2)
    assert rebuild_model(record)(["a"]).shape == (1, 2)


def test_audit_rejects_a_multi_label_module():
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, problem_type="multi_label_classification", **SIZES
    )
    data = torch.rand(4, 3, 8, 8), torch.tensor([0, 1, 0, 1])
    with pytest.raises(CasemateError, match="is a multi-label classifier"):
        cm.audit(transformers.ViTForImageClassification(config), data, "linf:1/255")


@pytest.fixture(scope="module")
def wav2vec(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("wav2vec")
    config = transformers.Wav2Vec2Config(
        conv_dim=[8, 8],
        conv_stride=[5, 4],
        conv_kernel=[10, 4],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=1,
        classifier_proj_size=8,
        initializer_range=0.5,
        id2label={0: "yes", 1: "no"},
        **SIZES,
    )
    model = transformers.Wav2Vec2ForSequenceClassification(config).eval()
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=8000)
    model.save_pretrained(directory)
    extractor.save_pretrained(directory)
    return f"hf:{directory}", model, extractor


def test_waveform_classifier_matches_the_library_with_any_padding(wav2vec):
    name, source, extractor = wav2vec
    model, record = build_model(name, input_shape=(400,), classes=None)
    x, lengths = torch.rand(3, 400) - 0.3, torch.tensor([400, 250, 400])
    clips = [clip[:length].numpy() for clip, length in zip(x, lengths, strict=True)]
    features = [extractor(clip, sampling_rate=8000, return_tensors="pt") for clip in clips]
    expected = torch.cat([source(**inputs).logits for inputs in features])
    assert torch.allclose(model(x, lengths), expected, atol=1e-4)
    rebuilt = rebuild_model(ModelRecord.from_json(record.to_json()))
    rebuilt.load_state_dict(model.state_dict())
    assert torch.equal(rebuilt(x, lengths), model(x, lengths))


def test_resolve_model_uses_the_rate_and_classes_of_an_audio_classifier(wav2vec, tmp_path):
    for name, rate in (("no", 16000), ("yes", 4000)):
        (tmp_path / name).mkdir()
        write_clip(tmp_path / name / "a.wav", torch.rand(rate // 20) - 0.5, rate)
    examples = resolve_model(wav2vec[0], tmp_path).examples
    assert (examples.schema, examples.targets.tolist()) == (AudioSchema(8000, 400), [1, 0])


def test_build_model_rejects_a_spectrogram_model(tmp_path):
    transformers.WhisperConfig(architectures=["WhisperForAudioClassification"]).save_pretrained(
        tmp_path
    )
    transformers.WhisperFeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(CasemateError, match="audio model whose WhisperFeatureExtractor"):
        build_model(f"hf:{tmp_path}", input_shape=(400,), classes=None)
