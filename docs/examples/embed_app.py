"""Sentence embeddings for other teams. With the extras `examples`, `metrics` and `validate`, in this folder:

printf '{"search": "%s", "ops": "%s"}' $(openssl rand -hex 32) $(openssl rand -hex 32) > tokens.json
aiorpc worker embed_app:service --token-file tokens.json --metrics 127.0.0.1:9100 --open-inference

A team calls it with `client.with_options(metadata={"tenant": "a"}).call("embed", "some text")`.
"""

from typing import Annotated

import pydantic
import torch
from transformers import AutoModel, AutoTokenizer

import aiorpc

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
Text = Annotated[str, pydantic.Field(max_length=4096)]

service = aiorpc.Service()


@service.lifespan
async def load():
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()

    @service.expose(batch=aiorpc.Batch(max_size=32), max_queue=64, validate=True)
    def embed(text: list[Text]) -> list[Annotated[torch.Tensor, "FP32", (384,)]]:
        """Returns the unit vector of one text."""
        tokens = tokenizer(text, padding=True, truncation=True, max_length=256, return_tensors="pt")
        pooled = (model(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return torch.nn.functional.normalize(pooled, dim=1)

    yield


@service.middleware
async def needs_a_tenant(call, next):
    if call.caller != "ops" and "tenant" not in call.metadata:
        raise aiorpc.Rejected("say which tenant this is for", status="PERMISSION_DENIED")
    return await next()
