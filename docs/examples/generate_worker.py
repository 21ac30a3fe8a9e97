"""Streams text from distilgpt2. In this folder:

aiorpc worker generate_worker:service --listen 127.0.0.1:7070
"""

from collections.abc import Iterator

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aiorpc

MODEL = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
service = aiorpc.Service()


@service.expose
def generate(prompt: str, max_tokens: int = 32) -> Iterator[str]:
    """Yields the likeliest continuation of `prompt`, a piece of text at a time."""
    unread = tokenizer.encode(prompt) or [tokenizer.bos_token_id]
    room = model.config.max_position_embeddings - len(unread)
    if not 0 <= max_tokens <= room:
        raise ValueError(f"this prompt leaves room for {max(room, 0)} tokens, not {max_tokens}")
    cache, held = None, []
    for _ in range(max_tokens):
        output = model(torch.tensor([unread]), cache=cache, use_cache=True, logits_to_keep=1)
        cache, unread = output.cache, [int(output.logits[0, -1].argmax())]
        if unread == [tokenizer.eos_token_id]:
            break
        held += unread
        text = tokenizer.decode(held)
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):  # A character can span several tokens.
            yield text
            held = []
    if held:
        yield tokenizer.decode(held)
