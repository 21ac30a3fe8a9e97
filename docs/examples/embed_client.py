"""Ranks sentences by their likeness to a query, with the embeddings of embed_worker.py.

python embed_client.py 127.0.0.1:7070 "How do I bake bread?"
"""

import argparse
import asyncio

import torch

import aiorpc

SENTENCES = [
    "Knead the dough, let it rise, and put the loaf in a hot oven.",
    "The night train to Vienna leaves from platform four.",
    "Gradients flow backwards through the layers of a network.",
    "She tuned her violin before the orchestra began to play.",
    "A sourdough starter needs flour, water and patience.",
    "The goalkeeper saved a penalty in the last minute.",
    "Heavy rain is expected along the coast tomorrow.",
    "Central banks raise interest rates to slow inflation.",
]


async def main(address: str, query: str, sentences: list[str]) -> None:
    sentences = sentences or SENTENCES
    async with aiorpc.connect(address) as client:
        # Every call is on its way before the first is awaited, so the worker batches them.
        calls = [client.call("embed_one", sentence) for sentence in [query, *sentences]]
        wanted, *vectors = await asyncio.gather(*calls)
    scores = torch.stack(vectors) @ wanted
    for score, sentence in sorted(zip(scores.tolist(), sentences, strict=True), reverse=True):
        print(f"{score:7.4f}  {sentence}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Ranks sentences by their likeness to a query.")
    parser.add_argument("address")
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="*", default=[], help="default: a few on assorted topics")
    aiorpc.run(main(**vars(parser.parse_args())))
