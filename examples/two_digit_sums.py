"""Learns to read digits from the sums of two two-digit numbers alone, through a ProbLog program.

It needs the `problog` extra, and scikit-learn for the images.

python -m examples.two_digit_sums [--seed 0]
"""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from hybrid import circuits

DIGITS = tuple(f"digit({image},{digit})" for image in range(4) for digit in range(10))
SUMS = [f"sum({total})" for total in range(199)]
PLACES = (10, 1, 10, 1)  # what each of an example's four digits counts for
HELD_OUT = 449  # a quarter of the images, which leaves a multiple of four
BATCH, RATE = 32, 0.01


def train(examples: torch.Tensor, sums: torch.Tensor, epochs: int) -> torch.nn.Module:
    """A reader of single images, from [examples, 4, pixels] and what each example adds up to."""
    program = circuits.load_program(Path(__file__).with_suffix(".pl")).to(examples.device)
    columns = torch.tensor([program.queries.index(name) for name in SUMS], device=sums.device)[sums]
    reader = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)).to(sums.device)
    optimizer = torch.optim.Adam(reader.parameters(), lr=RATE)
    for epoch in range(1, epochs + 1):
        total = 0.0
        for batch in torch.randperm(len(examples)).split(BATCH):
            digits = reader(examples[batch]).double().softmax(-1).flatten(1)
            answers = program.probabilities(probabilities={DIGITS: digits})
            loss = -answers.tensor.gather(1, columns[batch, None]).log().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        if epoch == 1 or epoch % 5 == 0:
            print(f"epoch {epoch:2}: loss {total / len(examples):.3f}")
    return reader


def run(seed: int, epochs: int = 30) -> float:
    """The share of held-out digits that are read right."""
    torch.manual_seed(seed)
    pixels, labels = load_digits(return_X_y=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, digits = torch.tensor(pixels / 16 - 0.5, device=device).float(), torch.tensor(labels, device=device)
    held_out, rest = torch.randperm(len(digits)).tensor_split([HELD_OUT])
    fours = rest.view(-1, 4)  # an image is in one example only
    print(f"training on {len(fours)} sums, on {device}")
    reader = train(images[fours], (digits[fours] * digits.new_tensor(PLACES)).sum(1), epochs)
    return (reader(images[held_out]).argmax(1) == digits[held_out]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="for the split, the examples and the first weights")
    print(f"{run(parser.parse_args().seed):.1%} of {HELD_OUT} held-out digits are read right")
