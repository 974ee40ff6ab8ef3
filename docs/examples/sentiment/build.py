"""Makes a Triton repository with an ensemble that labels a text: `python build.py FOLDER`.

It copies the configurations and the Python steps, and generates a tokenizer and a classifier that knows a few words.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx

# Each word's share of the logits for negative, neutral and positive.
WORDS = {
    "[PAD]": (0, 0, 0),
    "[UNK]": (0, 0.1, 0),
    **dict.fromkeys(["bad", "dull", "slow", "broken"], (2, 0, 0)),
    **dict.fromkeys(["awful", "worst", "hate"], (3.5, 0, 0)),
    **dict.fromkeys(["good", "fine", "fast", "fun"], (0, 0, 2)),
    **dict.fromkeys(["great", "best", "love"], (0, 0, 3.5)),
}
TOKENIZER = {
    "version": "1.0",
    "normalizer": {"type": "Lowercase"},
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    "truncation": {"max_length": 32, "strategy": "LongestFirst", "direction": "Right", "stride": 0},
    "padding": {"strategy": {"Fixed": 32}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"},
}
CLASSIFIER = """
<ir_version: 10, opset_import: ["" : 21]>
classifier (int64[N, 32] input_ids, int64[N, 32] attention_mask) => (float[N, 3] probabilities)
<int64[1] tokens = {1}, int64[1] classes = {2}>
{
    shares = Gather (words, input_ids)
    mask = Cast <to = 1> (attention_mask)
    column = Unsqueeze (mask, classes)
    kept = Mul (shares, column)
    logits = ReduceSum <keepdims = 0> (kept, tokens)
    probabilities = Softmax (logits)
}
"""


def build(folder: Path) -> Path:
    shutil.copytree(Path(__file__).with_name("repository"), folder)
    for model in ("classifier", "sentiment"):
        (folder / model / "1").mkdir()
    (folder / "tokenizer/1/tokenizer.json").write_text(json.dumps(TOKENIZER))
    classifier = onnx.parser.parse_model(CLASSIFIER)
    classifier.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(list(WORDS.values())), "words"))
    onnx.save(classifier, folder / "classifier/1/model.onnx")
    return folder


if __name__ == "__main__":
    build(Path(sys.argv[1]))
