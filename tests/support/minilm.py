"""Xenova/all-MiniLM-L6-v2, from the Hugging Face hub or its local cache."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

SENTENCES = """Hello.
Good morning!
It is raining.
The kettle is on.
Where is the station?
My parcel has not arrived.
Please close the window tonight.
The bridge was closed for repairs.
She plays the cello on Sundays.
Two coffees and a glass of water, please.
The invoice was paid twice by mistake.
How do I reset the password for my account?
A heron stood motionless at the edge of the pond.
The night train to Vienna leaves from platform nine.
We moved the meeting to Thursday because half the team was away.
Bread rises more slowly in a cold kitchen, but it tastes better for it.
Der Zug hat heute leider zwanzig Minuten Verspätung.
After the storm, the harbour was full of small boats that had come loose from their moorings.
If the light on the front of the router blinks orange, unplug it, wait for a minute and plug it in again.
The survey covered forty villages along the river, and in almost all of them the oldest building was the mill.
""".splitlines()


def download(file):
    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    except Exception as error:
        pytest.skip(f"needs {file} of Xenova/all-MiniLM-L6-v2 from huggingface.co: {error!r}")


def encoded_sentences(sentences=SENTENCES):
    """The model's inputs for each sentence, unpadded."""
    tokenizer = Tokenizer.from_file(download("tokenizer.json")).compile()
    encodings = [tokenizer.encode(sentence, padding=None) for sentence in sentences]
    rows = [np.array([encoding.ids], np.int64) for encoding in encodings]
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)} for ids in rows
    ]
