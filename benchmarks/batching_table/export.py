"""Writes one model's file. It runs in a process of its own, which alone has torch and transformers."""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from benchmarks.batching_table.models import FEATURES, MODELS, WORDS, Download, Export, Fit, Requests


def _export(source: Export, requests: Requests, file: Path) -> None:
    import torch
    import transformers

    example, longer = (requests(np.random.default_rng(0), more) for more in (0, 1))
    model = getattr(transformers, source.loader).from_pretrained(
        source.repository, attn_implementation=source.attention
    )
    options = {"use_cache": False} if source.loader.endswith("CausalLM") else {}

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(model, source.part) if source.part else model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(example, inputs, strict=True)), **options)[0]

    axes = {
        name: {0: "batch"} | ({1: "sequence"} if value.shape != longer[name].shape else {})
        for name, value in example.items()
    }
    # Two rows, since an exporter may take a size of 1 for a constant.
    torch.onnx.export(
        FirstOutput().eval(),
        tuple(torch.from_numpy(value.repeat(2, axis=0)) for value in example.values()),
        file,
        input_names=list(example),
        output_names=["output"],
        dynamo=source.dynamo,
        opset_version=source.opset,
        external_data=False,
        **({"dynamic_shapes": (tuple(axes.values()),)} if source.dynamo else {"dynamic_axes": axes}),
    )


def _fit(source: Fit) -> onnx.ModelProto:
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.datasets import make_classification
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows, labels = make_classification(500, FEATURES, random_state=0)
    types, plain = [("X", FloatTensorType([None, FEATURES]))], {"zipmap": False}
    if source.estimator == "lightgbm":
        trees = lightgbm.LGBMClassifier(n_jobs=1).fit(rows, labels)
        return onnxmltools.convert_lightgbm(trees, initial_types=types, zipmap=False)
    if source.estimator == "xgboost":
        return onnxmltools.convert_xgboost(xgboost.XGBClassifier(n_jobs=1).fit(rows, labels), initial_types=types)
    if source.estimator == "logistic":
        pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, labels)
        return to_onnx(pipeline, rows[:1].astype(np.float32), options=plain)
    texts = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, (500, 6))]
    labels = [int("refund" in text) for text in texts]
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, labels)
    # The default locale is one that many hosts lack.
    options = {LogisticRegression: plain, TfidfVectorizer: {"locale": "C"}}
    return to_onnx(pipeline, initial_types=[("text", StringTensorType([None, 1]))], options=options)


def write(name: str, file: Path) -> None:
    _, source, requests = MODELS[name]
    if isinstance(source, Download):
        shutil.copyfile(hf_hub_download(source.repository, source.file), file)
    elif isinstance(source, Export):
        _export(source, requests, file)
    else:
        onnx.save(_fit(source), file)


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
