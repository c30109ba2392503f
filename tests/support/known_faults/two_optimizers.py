"""Healthy: 40 iterations, each with five steps of a critic and one of a generator."""

import torch
from stopwatch import steps, wrap
from torch import nn


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, outputs))


generator, critic = network(64, 64), network(64, 1)
shared_generator, shared_critic = wrap(generator), wrap(critic)
of_generator, of_critic = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())
for _ in steps(40):
    for _ in range(5):
        of_critic.zero_grad()
        shared_critic(torch.randn(16384, 64)).mean().backward()
        of_critic.step()
    of_generator.zero_grad()
    critic(shared_generator(torch.randn(16384, 64))).mean().backward()
    of_generator.step()
