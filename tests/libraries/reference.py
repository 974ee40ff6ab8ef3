"""Writes models' folders and the libraries' own answers. It runs in a process of its own, which alone has torch."""

import json
import shutil
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers.image_utils import load_image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES, AutoImageProcessor

from service.schemas.preprocessing import MODEL_TYPES, PROCESSORS
from tests.libraries.cases import PROCESSOR_OPTIONS, PROCESSOR_PICTURES, QUERIES, REAL, SMALL, TEXTS
from tests.support import pictures

LOADERS = {
    "embed": transformers.AutoModel,
    "rerank": transformers.AutoModelForSequenceClassification,
    "classify": transformers.AutoModelForSequenceClassification,
    "classify_image": transformers.AutoModelForImageClassification,
}


def save_small(model, folder):
    torch.manual_seed(0)
    config = getattr(transformers, f"{model.architecture}Config")(**model.config)
    if model.repository:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.repository)
        config.vocab_size = len(tokenizer)
        tokenizer.save_pretrained(folder)
    else:
        options = dict(model.options)
        getattr(transformers, f"{options.pop('processor')}ImageProcessorPil")(**options).save_pretrained(folder)
    LOADERS[model.task].from_config(config).save_pretrained(folder)


def save_real(model, folder):
    source = snapshot_download(model.repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    # An exporter writes the tokenizer.json that old repositories lack.
    if model.task != "classify_image" and not (folder / "tokenizer.json").exists():
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def add_pooling(folder, pooling, normalize=False, length=None):
    encoder = modules.Transformer(str(folder), max_seq_length=length)
    steps = [encoder, modules.Pooling(encoder.get_embedding_dimension(), pooling), *[modules.Normalize()] * normalize]
    SentenceTransformer(modules=steps, device="cpu").save(str(folder), create_model_card=False)


def export(task, folder):
    network = LOADERS[task].from_pretrained(folder)
    if task == "classify_image":
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
        example, axes = processor([pictures.picture(40, 30)] * 2, return_tensors="pt"), {0: "batch"}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        example, axes = tokenizer(TEXTS[2:4], padding=True, return_tensors="pt"), {0: "batch", 1: "sequence"}
    output, output_axes = ("last_hidden_state", axes) if task == "embed" else ("logits", {0: "batch"})

    class OneOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *inputs):
            return self.network(**dict(zip(example, inputs, strict=True)))[output]

    torch.onnx.export(
        OneOutput().eval(),
        tuple(example.values()),
        folder / "model.onnx",
        input_names=list(example),
        output_names=[output],
        dynamic_axes=dict.fromkeys(example, axes) | {output: output_axes},
        dynamo=False,
    )


def make(model, folder):
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    (save_small if model.architecture else save_real)(model, partial)
    if "pooling" in model.options:
        add_pooling(partial, **model.options)
    export(model.task, partial)
    partial.rename(folder)


def answers(task, folder, images):
    """Each input is run alone, so that no answer depends on the library's own padding."""
    if task == "embed":
        encoder = SentenceTransformer(str(folder), device="cpu")
        lengths = [len(encoder.tokenizer(text)["input_ids"]) for text in TEXTS]
        return {
            "embedding": encoder.encode(TEXTS, batch_size=1).tolist(),
            "tokens": [min(length, encoder.max_seq_length) for length in lengths],
            "truncated": [index for index, length in enumerate(lengths) if length > encoder.max_seq_length],
        }
    if task == "rerank":
        ranker = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Sigmoid())
        return [ranker.predict([(query, text) for text in TEXTS], batch_size=1).tolist() for query in QUERIES]
    if task == "classify":
        results = transformers.pipeline("text-classification", str(folder))(TEXTS, top_k=None, truncation=True)
    else:
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
        classify = transformers.pipeline("image-classification", str(folder), image_processor=processor)
        results = classify(images, top_k=classify.model.config.num_labels)
    # Best first, and as pairs, since ImageNet has two labels twice.
    return [[(each["label"], each["score"]) for each in result] for result in results]


def write_pixels(folder):
    """What each image processor makes of two pictures. Options that fail, or give two sizes, are left out."""
    images, pixels = [load_image(pictures.picture(*size)) for size in PROCESSOR_PICTURES], {}
    for name in PROCESSORS:
        for index, options in enumerate(PROCESSOR_OPTIONS):
            try:
                processor = getattr(transformers, f"{name}ImageProcessorPil").from_dict(options)
                pixels[f"{name}-{index}"] = np.stack(processor(images)["pixel_values"])
            # ConvNext raises the second while it words the first.
            except (ValueError, AttributeError):
                continue
    np.savez(folder / "pixels.npz", **pixels)
    classes = {name: IMAGE_PROCESSOR_MAPPING_NAMES[name]["pil"] for name in MODEL_TYPES}
    (folder / "processors.json").write_text(json.dumps(classes))


def main(models_folder, answers_folder, names):
    images = [Image.open(BytesIO(data)) for data in pictures.files().values()]
    for name in names:
        model, folder = (REAL | SMALL)[name], models_folder / name
        if not folder.exists():
            make(model, folder)
        (answers_folder / f"{name}.json").write_text(json.dumps(answers(model.task, folder, images)))
    write_pixels(answers_folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
