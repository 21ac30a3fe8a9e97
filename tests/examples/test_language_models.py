"""The example daemons and their clients, against the same models run here."""

import asyncio
import runpy
import subprocess
import sys

import pytest
import torch

import aiorpc
from tests.cli.daemon import daemon
from tests.support import ROOT, child_environment

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.timeout(600)  # The first run downloads the models.

EXAMPLES = ROOT / "docs" / "examples"


def embed_here(sentences):
    """The model's own recipe, a sentence at a time, so that no padding is involved."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        states = [model(**tokenizer(each, return_tensors="pt")).last_hidden_state[0] for each in sentences]
    return torch.nn.functional.normalize(torch.stack([each.mean(dim=0) for each in states]), dim=1)


@pytest.mark.heavy
async def test_the_embedding_daemon_gives_the_local_models_vectors():
    query = "How do I bake bread?"
    sentences = runpy.run_path(EXAMPLES / "embed_client.py")["SENTENCES"]
    everything = [query, *sentences, "", "Où est la gare ? 駅はどこですか"]
    expected = embed_here(everything)
    with daemon("embed_worker:service", cwd=EXAMPLES) as worker:
        command = [sys.executable, "embed_client.py", worker.address, query]
        printed = subprocess.check_output(command, cwd=EXAMPLES, env=child_environment(), text=True)
        async with aiorpc.connect(worker.address) as client:
            bad = client.call("embed_one", 7)
            batched = [client.call("embed_one", each) for each in everything * 5]
            single = [client.call("embed", [each]) for each in everything]
            torch.testing.assert_close(torch.stack(await asyncio.gather(*batched)), expected.repeat(5, 1))
            torch.testing.assert_close(torch.cat(await asyncio.gather(*single)), expected)
            with pytest.raises(TypeError, match="takes a string"):
                await bad
            assert (await client.call("embed", [])).shape == (0, 384)
            assert (await client.call("embed_one", "word " * 1000)).shape == (384,)
    app = runpy.run_path(EXAMPLES / "embed_app.py")["service"]
    async with aiorpc.serve(app) as server, aiorpc.connect(server.address) as client:
        calls = [client.with_options(metadata={"tenant": "a"}).call("embed", each) for each in everything]
        torch.testing.assert_close(torch.stack(await asyncio.gather(*calls)), expected)
        with pytest.raises(aiorpc.Rejected, match="tenant"):
            await client.call("embed", "")
    scores = dict(zip(sentences, (expected[1:] @ expected[0]).tolist(), strict=False))
    rows = [line.split(maxsplit=1) for line in printed.splitlines()]
    assert [sentence for _, sentence in rows] == sorted(scores, key=scores.get, reverse=True)
    assert {sentence: float(score) for score, sentence in rows} == pytest.approx(scores, abs=1e-4)
    assert "dough" in rows[0][1]


def generate_here(prompt, max_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = model.generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=max_tokens, do_sample=False
    )
    return tokenizer.decode(tokens[0])


@pytest.mark.heavy
async def test_the_generating_daemon_streams_the_local_models_text(capsys):
    english, japanese = "The best way to learn a language is", "猫猫猫猫猫"
    expected = [generate_here(english, 8), generate_here(japanese, 6)]
    main = runpy.run_path(EXAMPLES / "generate_client.py")["main"]
    with daemon("generate_worker:service", cwd=EXAMPLES) as worker:
        await main(worker.address, english, 8)
        assert capsys.readouterr().out == expected[0] + "\n"
        async with aiorpc.connect(worker.address) as client:
            pieces = [piece async for piece in client.stream("generate", japanese, max_tokens=6)]
            assert japanese + "".join(pieces) == expected[1]
            assert 1 < len(pieces) < 6  # Each character takes several tokens.
            with pytest.raises(ValueError, match="leaves room for"):
                await anext(client.stream("generate", english, 10_000))
