"""A learner pushes a policy to actors and learns from their rollouts. Halfway, one actor is killed.

torchrun --standalone --nproc-per-node 3 learner_and_actors.py
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import signal

import torch

import aiorpc

EPISODES, STEPS = 64, 8


def make_policy() -> torch.nn.Module:
    """From a position in the plane to the logits of four moves."""
    return torch.nn.Linear(2, 4)


class Actor:
    """Walks in the plane. Each move earns as much as it gets closer to the origin."""

    MOVES = torch.tensor([[1.0, 0.0], [-1.0, 0.0], [0.0, 1.0], [0.0, -1.0]])

    def __init__(self) -> None:
        self.policy = make_policy()

    def load(self, weights: dict[str, torch.Tensor]) -> None:
        self.policy.load_state_dict(weights)

    def roll_out(self) -> dict[str, torch.Tensor]:
        position, steps = 8 * torch.randn(EPISODES, 2), []
        for _ in range(STEPS):
            action = torch.multinomial(self.policy(position).softmax(dim=1), 1).squeeze(1)
            reached = position + self.MOVES[action]
            steps.append((position, action, position.norm(dim=1) - reached.norm(dim=1)))
            position = reached
        positions, actions, rewards = map(torch.cat, zip(*steps, strict=True))
        return {"positions": positions, "actions": actions, "rewards": rewards}


async def collect(actor: aiorpc.Client, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """A rollout with these weights, or None if the actor is gone."""
    try:
        await actor.call("actor.load", weights)
        return await actor.call("actor.roll_out")
    except aiorpc.Disconnected:
        print(f"lost {actor.name}", flush=True)
        return None


async def learn(group: aiorpc.Group, rounds: int) -> None:
    policy = make_policy()
    actors = [group[name] for name in group.names if name != group.name]
    for round_ in range(rounds):
        if round_ == rounds // 2:
            with contextlib.suppress(aiorpc.Disconnected):
                await actors[-1].call(signal.raise_signal, signal.SIGKILL)

        results = await asyncio.gather(*(collect(actor, policy.state_dict()) for actor in actors))
        actors = [actor for actor, result in zip(actors, results, strict=True) if result]
        if not actors:
            raise SystemExit("no actor is left")
        positions, actions, rewards = (
            torch.cat([result[key] for result in results if result])
            for key in ("positions", "actions", "rewards")
        )

        # One step of REINFORCE.
        surprise = torch.nn.functional.cross_entropy(policy(positions), actions, reduction="none")
        (surprise * (rewards - rewards.mean())).mean().backward()
        for parameter in policy.parameters():
            parameter.detach().sub_(parameter.grad, alpha=0.1)
        policy.zero_grad()
        print(f"round {round_}: reward {rewards.mean():.2f}, actors: {len(actors)}", flush=True)


async def take_part(rank: int, rounds: int) -> None:
    torch.manual_seed(rank)
    service = aiorpc.Service()
    if rank > 0:
        service.expose(Actor(), name="actor")
    async with aiorpc.join(f"actor{rank}" if rank else "learner", service) as group:
        if rank == 0:
            await learn(group, rounds)
        # Actors serve until the learner closes too. Closing then reports the member that died.
        with contextlib.suppress(aiorpc.Disconnected):
            await group.close()


def run(rank: int, rounds: int) -> None:
    aiorpc.run(take_part(rank, rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains a policy on the rollouts of the other ranks.")
    parser.add_argument("--rounds", type=int, default=30)
    rank, rounds = int(os.environ["RANK"]), parser.parse_args().rounds
    if rank == 0:
        run(rank, rounds)
    else:
        # torchrun ends every rank when one of them dies, so an actor lives in a child of its rank.
        actor = multiprocessing.Process(target=run, args=(rank, rounds))
        actor.start()
        actor.join()
        print(f"actor{rank} ended with exit code {actor.exitcode}", flush=True)
