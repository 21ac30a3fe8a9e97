"""Prints text as generate_worker.py produces it.

python generate_client.py 127.0.0.1:7070 "The best way to learn a language is"
"""

import argparse

import aiorpc


async def main(address: str, prompt: str, max_tokens: int) -> None:
    async with aiorpc.connect(address) as client:
        print(prompt, end="", flush=True)
        async for piece in client.stream("generate", prompt, max_tokens):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Continues a prompt with a worker's language model.")
    parser.add_argument("address")
    parser.add_argument("prompt")
    parser.add_argument("--max-tokens", type=int, default=32)
    aiorpc.run(main(**vars(parser.parse_args())))
