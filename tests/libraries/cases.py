"""The models and the inputs on which a server is compared with sentence-transformers and transformers."""

from typing import NamedTuple


class Model(NamedTuple):
    task: str
    # A real model comes whole from here, and a small one takes only its tokenizer.
    repository: str | None
    # A small model's class of configuration, and the arguments for that class.
    architecture: str | None = None
    config: dict = {}  # noqa: RUF012
    # How sentence-transformers or the image processor of a small model is set up.
    options: dict = {}  # noqa: RUF012


_MINILM, _ROBERTA = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
REAL = {
    "minilm": Model("embed", _MINILM),
    "e5": Model("embed", "intfloat/e5-small-v2"),
    "roberta": Model("embed", _ROBERTA, options={"pooling": "mean"}),
    "ms-marco": Model("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "sst-2": Model("classify", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "resnet-50": Model("classify_image", "microsoft/resnet-50"),
    "vit": Model("classify_image", "google/vit-base-patch16-224"),
}

# With the usual small weights, all inputs would get nearly the same answer.
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
_ROBERTA_ENCODER = _ENCODER | {"max_position_embeddings": 514, "type_vocab_size": 1}
_LABELS = {"id2label": dict(enumerate(("bird", "café", "a, b", "日本")))}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
SMALL = {
    "small-bert": Model("embed", _MINILM, "Bert", _ENCODER, {"pooling": "mean", "normalize": True, "length": 48}),
    "small-bert-last": Model("embed", _MINILM, "Bert", _ENCODER, {"pooling": "lasttoken"}),
    "small-roberta": Model("embed", _ROBERTA, "Roberta", _ROBERTA_ENCODER, {"pooling": "cls"}),
    "small-bert-reranker": Model("rerank", _MINILM, "Bert", _ENCODER | {"num_labels": 1}),
    "small-roberta-reranker": Model("rerank", _ROBERTA, "Roberta", _ROBERTA_ENCODER | {"num_labels": 1}),
    "small-bert-classifier": Model("classify", _MINILM, "Bert", _ENCODER | _LABELS),
    "small-roberta-multi-label": Model(
        "classify", _ROBERTA, "Roberta", _ROBERTA_ENCODER | _LABELS | {"problem_type": "multi_label_classification"}
    ),
    "small-resnet": Model(
        "classify_image", None, "ResNet", _RESNET | _LABELS, {"processor": "ConvNext", "size": {"shortest_edge": 64}}
    ),
    "small-vit": Model("classify_image", None, "ViT", _ENCODER | _LABELS, {"processor": "ViT"}),
}

_LONG = " ".join(f"On day {day} the river rose, and the ferry stayed in port." for day in range(400))
TEXTS = [
    "",
    " ",
    "Hello.",
    "What a wonderful film!",
    "The plot was dull, and the acting was worse.",
    "  Spaces before and after, and\ta tab\nand a new line.  \n",
    "ALL IN CAPITALS, or MiXeD",
    "Der Zug hat heute leider zwanzig Minuten Verspätung.",
    "Cafe\u0301 and caf\u00e9, \ufb01ne and \uff46\uff55\uff4c\uff4c width",
    "今天的天气很好。我们去公园散步吧。",
    "東京へ行く電車はどれですか",
    "Поезд опаздывает на двадцать минут.",
    "أين محطة القطار؟",
    "मुझे यह फ़िल्म बहुत पसंद आई।",
    "오늘 날씨가 좋네요",
    "Great 👍🏽 👨‍👩‍👧 \u200b\x00\x7f",
    "[CLS] [SEP] [MASK] [PAD] <s> </s> <mask> <pad> as text",
    "x" * 3000,
    _LONG[:700],
    _LONG,
    "很长的句子。" * 2000,
]
# The second query is so long that both texts of a pair are cut.
QUERIES = ["When does the ferry leave?", _LONG[100:1800], "电车在哪里", ""]

PROCESSOR_PICTURES = ((331, 250), (61, 103))
_ODD_NUMBERS = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.4, "rescale_factor": 0.01, "resample": 1}
_WIDE = {"height": 41, "width": 60}
# Each processor is tried with each of these, so that a key which its class ignores must be ignored.
PROCESSOR_OPTIONS = [
    {},
    {"size": 57, "crop_size": 50, "do_center_crop": True, "crop_pct": 0.8, "rescale_offset": True},
    {"size": 400, "do_rescale": False, "resample": 0},
    {"size": _WIDE, "do_center_crop": False, "do_normalize": False, "include_top": True},
    {"size": [41, 41], "crop_size": [48, 30], "do_center_crop": True, "include_top": False},
    {"size": {"shortest_edge": 45}, "crop_size": _WIDE, "do_center_crop": True, **_ODD_NUMBERS},
    {"size": 400, "crop_pct": None, "do_normalize": None, "include_top": None},
    {"do_resize": False, "crop_size": 300, "do_center_crop": True},
]
