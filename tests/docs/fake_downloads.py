"""Tiny fakes, with random weights, of the models and data that the documentation downloads."""

import json
import string
from functools import partial
from types import SimpleNamespace

from torch import nn

from docs import synthetic_data

PRETRAINED_SIZE = 16


def patch_timm(monkeypatch):
    """Replace timm's models with a tiny one. Names are still looked up in timm's registry."""
    import timm

    def create_model(name, pretrained, num_classes):
        layers = nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(16, num_classes))

    def get_small_config(name, get_config=timm.get_pretrained_cfg):
        config = get_config(name)
        config.input_size = (3, PRETRAINED_SIZE, PRETRAINED_SIZE)
        return config

    monkeypatch.setattr(timm, "create_model", create_model)
    monkeypatch.setattr(timm, "get_pretrained_cfg", get_small_config)


def patch_datasets(monkeypatch):
    from torchvision import datasets

    def build_dataset(shape, root, *, download, train):
        x, y = synthetic_data.generate_uint8_images(60 if train else 10, shape)
        return SimpleNamespace(data=x, targets=y)

    monkeypatch.setattr(datasets, "CIFAR10", partial(build_dataset, synthetic_data.COLOUR_SHAPE))
    monkeypatch.setattr(datasets, "FashionMNIST", partial(build_dataset, synthetic_data.GREY_SHAPE))


def write_wordnet(directory):
    """Write a WordNet database with one synset for each pair in `SYNONYMS`."""
    directory.mkdir()
    for part_of_speech in ("noun", "verb", "adj", "adv"):
        for name in (f"data.{part_of_speech}", f"index.{part_of_speech}", f"{part_of_speech}.exc"):
            (directory / name).touch()
    data = index = ""
    for words in synthetic_data.SYNONYMS.items():
        index += "".join(f"{word} a 1 0 1 0 {len(data):08}\n" for word in words)
        data += f"{len(data):08} 00 a 02 {words[0]} 0 {words[1]} 0 000 |\n"
    (directory / "data.adj").write_text(data)
    (directory / "index.adj").write_text(index)


# Hugging Face's libraries take a local directory before a repository of the same name.
def write_text_classifier(directory):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[PAD]", "[UNK]", *synthetic_data.SYNONYMS, *synthetic_data.SYNONYMS.values()]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="[PAD]",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(directory)
    config = transformers.DistilBertConfig(
        vocab_size=len(words), dim=8, hidden_dim=8, n_layers=1, n_heads=1
    )
    transformers.DistilBertForSequenceClassification(config).save_pretrained(directory)


def write_recogniser(directory):
    import transformers

    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase]
    config = transformers.Wav2Vec2Config(
        vocab_size=len(symbols),
        **dict.fromkeys(("hidden_size", "intermediate_size", "num_conv_pos_embeddings"), 16),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 1),
        conv_dim=[8],
        conv_kernel=[160],
        conv_stride=[160],
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(directory)
    (directory / "vocab.json").write_text(
        json.dumps({symbol: n for n, symbol in enumerate(symbols)})
    )
    transformers.Wav2Vec2CTCTokenizer(str(directory / "vocab.json")).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)


def write_diffusion_model(directory):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [4], "layers_per_block": 1, "norm_num_groups": 2}
    diffusers.UNet2DModel(add_attention=False, **blocks, **sizes).save_pretrained(directory)
    diffusers.DDPMScheduler().save_pretrained(directory)
