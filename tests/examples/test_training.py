import itertools
import math

import pytest
import torch

import aiorpc
from docs.examples import finetune_gpt2, parameter_server, sharded_fsdp, split_training
from tests.examples import oracles
from tests.nn.test_split_transformers import llama
from tests.support import needs_fsdp_on_cpu


async def test_the_demo_learns_the_digits(workers, capsys):
    _, accuracy = await split_training.train(workers, epochs=3)
    assert accuracy > 0.9
    assert "69/69" in capsys.readouterr().err


@pytest.mark.heavy
async def test_the_demo_has_the_same_losses_if_a_worker_is_killed(workers):
    async with aiorpc.spawn(3) as doomed:
        assert await split_training.train(doomed, 1, kills=True) == await split_training.train(workers, 1)
        assert doomed.exit_codes == [None, -9, None]


async def test_trainers_share_a_sharded_sparse_embedding(workers):
    before, after = await parameter_server.train(workers[:2], workers[1:], steps=40)
    targets = parameter_server.trigrams()[:, 2]
    # What the best model that ignored the embeddings would score.
    unigram = torch.distributions.Categorical(targets.bincount().float()).entropy()
    assert before > math.log(parameter_server.WORDS) > unigram > after


def test_a_pipelined_trainer_has_the_plain_ones_loss(plain_workers, tmp_path):
    from transformers import Trainer, TrainingArguments

    from docs.examples import pipelined_trainer

    (model := llama()).save_pretrained(tmp_path)
    rows = torch.arange(320).reshape(32, 10) % 97
    loss = pipelined_trainer.train(plain_workers, tmp_path, rows, tmp_path / "ours")
    options = {"max_steps": 4, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    arguments = TrainingArguments(tmp_path / "theirs", report_to="none", use_cpu=True, **options)
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    assert loss == pytest.approx(
        Trainer(model, arguments, train_dataset=dataset).train().training_loss, rel=1e-4
    )


def embeddings_of(sampler):
    return sampler.model.lm_head.weight.detach()


def test_the_rollout_worker_has_the_weights_of_the_last_step_but_one(plain_workers, tmp_path):
    from docs.examples import rollouts

    (first := llama()).save_pretrained(tmp_path)
    model, sampler, _ = rollouts.train(plain_workers[:2], plain_workers[2], tmp_path, 2)
    weights = first.lm_head.weight, sampler.call(embeddings_of).wait(), model.lm_head.weight.clone()
    assert all(0 < (one - other).abs().max() < 2e-5 for one, other in itertools.pairwise(weights))


@needs_fsdp_on_cpu
async def test_fsdp_saves_what_it_has_learnt(workers, tmp_path):
    import torch.distributed.checkpoint as dcp

    found = await sharded_fsdp.train(workers[:2], 40, str(tmp_path))
    local, saved = sharded_fsdp.network(), sharded_fsdp.network().state_dict()
    optimizer = torch.optim.AdamW(local.parameters(), lr=0.02)
    for batch in sharded_fsdp.batches(40, 2):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(local(batch), batch.sin())).backward()
        optimizer.step()
    assert found == pytest.approx(loss.item(), rel=1e-3)
    dcp.load(saved, checkpoint_id=tmp_path, no_dist=True)
    torch.testing.assert_close(saved, local.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.timeout(600)
@pytest.mark.heavy
async def test_split_distilgpt2_matches_one_process_across_a_resume(tmp_path):
    example, checkpoint = finetune_gpt2, tmp_path / "run.pt"
    batches = oracles.gpt2_batches()
    async with aiorpc.spawn(2) as workers:  # Not the shared ones, which would stay large.
        losses = await example.finetune(workers, example.MODEL, batches, 1, save=checkpoint)
        losses += await example.finetune(workers, example.MODEL, batches, 3, resume=checkpoint)
    saved = torch.load(checkpoint, mmap=True)
    checkpoint.unlink()

    expected = []
    for loss, model, optimizer in oracles.gpt2_steps(batches, 3):
        if not expected:
            torch.testing.assert_close(saved["model"], model.state_dict(), rtol=0, atol=1e-4)
            assert saved["optimizer"]["param_groups"] == optimizer.state_dict()["param_groups"]
            assert saved["optimizer"]["state"].keys() == optimizer.state_dict()["state"].keys()
        expected.append(loss)
    assert losses == pytest.approx(expected, abs=1e-4)
    assert losses[2] < losses[0] - 0.1
