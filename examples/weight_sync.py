"""Reinforcement learning in small: a generator samples from a Llama, and a trainer updates it.

    muster run -n 2 -- python examples/weight_sync.py

The model starts from random weights, and is rewarded for even tokens. It needs transformers.
Nothing is set for the GPU: muster sees that the two share it, and copies between them directly.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from muster.torch import weights
from transformers import LlamaConfig, LlamaForCausalLM

TRAINER, GENERATOR = 0, 1
SAMPLES, LENGTH = 16, 8


def make_llama(width: int, device: torch.device) -> torch.nn.Module:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=2,
        num_attention_heads=max(width // 64, 1),
        tie_word_embeddings=True,
    )
    with device:
        return LlamaForCausalLM(config)


@torch.no_grad()
def sample(model: torch.nn.Module, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Sequences that start with token 0, and their log-probabilities."""
    tokens = torch.zeros(SAMPLES, 1, dtype=torch.int64, device=device)
    scores = torch.zeros(SAMPLES, device=device)
    for _ in range(LENGTH):
        choices = model(tokens).logits[:, -1].log_softmax(-1)
        chosen = choices.exp().multinomial(1)
        scores += choices.gather(1, chosen)[:, 0]
        tokens = torch.cat([tokens, chosen], 1)
    return tokens, scores


def generate(model: torch.nn.Module, address: str, options: argparse.Namespace) -> None:
    with weights.Receiver(address, device=options.device) as receiver:
        for _ in range(options.syncs):
            receiver.receive(model.state_dict())
            for result in sample(model, options.device):
                dist.send(result.cpu(), TRAINER)


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, device: torch.device) -> float:
    """One step of REINFORCE on the generator's samples. Returns their mean reward."""
    tokens, their_scores = torch.empty(SAMPLES, 1 + LENGTH, dtype=torch.int64), torch.empty(SAMPLES)
    dist.recv(tokens, GENERATOR)
    dist.recv(their_scores, GENERATOR)
    tokens = tokens.to(device)
    choices = model(tokens[:, :-1]).logits.log_softmax(-1)
    scores = choices.gather(2, tokens[:, 1:, None]).sum((1, 2))
    # With stale weights the generator would have given other probabilities.
    torch.testing.assert_close(scores.cpu(), their_scores, rtol=0, atol=0.01)
    rewards = (tokens[:, 1:] % 2 == 0).float().mean(1)
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * scores).mean().backward()
    optimizer.step()
    return float(rewards.mean())


def train(model: torch.nn.Module, address: str, options: argparse.Namespace) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / options.width)
    megabytes = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    with weights.Sender(address, device=options.device) as sender:
        for _ in range(options.syncs):
            started = time.perf_counter()
            version = sender.send(model.state_dict())
            took = f"{megabytes:.1f} MB in {(time.perf_counter() - started) * 1e3:.2f} ms"
            reward = learn(model, optimizer, options.device)
            print(f"sync {version}: {took}; the answers agree; reward {reward:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--width", type=int, default=2048, help="the model's hidden size")
    parser.add_argument("--syncs", type=int, default=3)
    options = parser.parse_args()
    dist.init_process_group("muster")  # for the samples; the weights need no process group
    if dist.get_world_size() != 2:
        raise SystemExit("this example needs 2 ranks")
    torch.manual_seed(dist.get_rank())  # so the two start with different weights
    model = make_llama(options.width, options.device)
    address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    (train if dist.get_rank() == TRAINER else generate)(model, address, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
