"""The training step with no library: raw floats on blocking sockets, and a backward pass written by hand."""

import multiprocessing
import socket

import torch

from benchmarks import workloads
from benchmarks.harness import repetitions, requests

FORWARD, BACKWARD, STEP = b"f", b"b", b"s"
LONGEST_MESSAGE = 1 << 16
INPUTS, TARGETS = workloads.batch()


def to_bytes(tensor):
    return tensor.detach().numpy().tobytes()


def to_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.float32).view(len(INPUTS), -1)


def serve(link, stage, is_first):
    optimizer = torch.optim.SGD(stage.parameters(), lr=workloads.LEARNING_RATE)
    while message := link.recv(LONGEST_MESSAGE):
        order, data = message[:1], message[1:]
        if order == FORWARD:
            inputs = to_tensor(data).requires_grad_(not is_first)
            outputs = stage(inputs)
            link.send(to_bytes(outputs))
        elif order == BACKWARD:
            outputs.backward(to_tensor(data))
            link.send(order if is_first else to_bytes(inputs.grad))
        else:
            optimizer.step()
            optimizer.zero_grad()
            link.send(order)


def start(stage, is_first):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    fork = multiprocessing.get_context("fork")
    fork.Process(target=serve, args=(theirs, stage, is_first), daemon=True).start()
    return ours


def ask(link, order, data):
    link.send(order + data)
    return link.recv(LONGEST_MESSAGE)


def take_step(first, second):
    hidden = ask(first, FORWARD, to_bytes(INPUTS))
    outputs = to_tensor(ask(second, FORWARD, hidden)).requires_grad_()
    loss = torch.nn.functional.cross_entropy(outputs, TARGETS)
    loss.backward()
    ask(first, BACKWARD, ask(second, BACKWARD, to_bytes(outputs.grad)))
    for link in (first, second):
        link.send(STEP)
    for link in (first, second):
        link.recv(LONGEST_MESSAGE)
    return loss.item()


if __name__ == "__main__":
    links = start(workloads.first_stage(), True), start(workloads.second_stage(), False)
    for _, seconds, times in requests():
        losses = [take_step(*links) for _ in repetitions(seconds, times)]
        assert losses[-1] < losses[0]
