"""Serves sentence embeddings from all-MiniLM-L6-v2. In this folder:

aiorpc worker embed_worker:service --listen 127.0.0.1:7070
"""

import threading

import torch
from transformers import AutoModel, AutoTokenizer

import aiorpc

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256

tokenizer = AutoTokenizer.from_pretrained(MODEL)
tokenizer_lock = threading.Lock()  # Handlers run on several threads, and a tokenizer has state.
model = AutoModel.from_pretrained(MODEL).eval()
service = aiorpc.Service()


@service.expose
def embed(sentences: list[str]) -> torch.Tensor:
    """Returns one unit vector of 384 floats for each sentence."""
    if not isinstance(sentences, list) or not all(isinstance(each, str) for each in sentences):
        raise TypeError("embed takes a list of strings")
    if not sentences:
        return torch.empty(0, model.config.hidden_size)
    with tokenizer_lock:
        tokens = tokenizer(
            sentences, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
    states = model(**tokens).last_hidden_state
    pooled = (states * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1)
    return torch.nn.functional.normalize(pooled, dim=1)


@service.expose(batch=aiorpc.Batch(max_size=32))
def embed_one(sentence: list[str]) -> list[torch.Tensor | Exception]:
    """Returns the unit vector of one sentence. Concurrent calls share a pass through the model."""
    vectors = iter(embed([each for each in sentence if isinstance(each, str)]))
    # An exception in the list fails only the caller in its place.
    return [
        next(vectors) if isinstance(each, str) else TypeError("embed_one takes a string") for each in sentence
    ]
