"""Rewards a split model for common tokens. A rollout worker gets its weights straight from the trainer's."""

import torch
from transformers import AutoModelForCausalLM

import aiorpc


class Sampler:
    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name)

    def sample(self, weights, prompts):
        self.model.load_state_dict(weights)
        return self.model.generate(
            prompts, do_sample=True, min_new_tokens=8, max_new_tokens=8, pad_token_id=0
        )


def train(trainers, rollout_worker, name, steps):
    """Returns the model, the sampler and the mean rewards."""
    model = aiorpc.nn.from_pretrained(AutoModelForCausalLM, name, trainers).wait()
    sampler = rollout_worker.with_options(grad=False).remote(Sampler, name)
    optimizer, prompts, means = torch.optim.AdamW(model.parameters(), lr=1e-5), torch.ones(8, 1).long(), []
    for _ in range(steps):
        tokens = sampler.call("sample", model.state_dict(), prompts).wait()
        rewards = -tokens.float().log1p().mean(1)  # Common tokens have low numbers.
        chosen = model(tokens).logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None]).sum((1, 2))
        optimizer.zero_grad()
        (-(rewards - rewards.mean()) * chosen).mean().backward()
        optimizer.step()
        means.append(rewards.mean().item())
    return model, sampler, means


if __name__ == "__main__":
    with aiorpc.spawn(3) as workers:
        print(train(workers[:2], workers[2], "distilbert/distilgpt2", 5)[2])
