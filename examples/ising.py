"""The partition function of a 2D Ising model, as one tensor network that opt_einsum contracts.

Each spin is an index and each bond a 2 x 2 matrix. When cold, the sum is far beyond float64.
Kaufman's formula for a torus gives the exact answer.
"""

import numpy as np
import opt_einsum
import torch

from lowbit import stensor

ROWS, COLUMNS = 4, 32


def partition_function(beta):
    bond = stensor(beta * torch.tensor([[1.0, -1.0], [-1.0, 1.0]])).exp()
    network = []
    for column in range(COLUMNS):
        for row in range(ROWS):
            network += [bond, [(row, column), ((row + 1) % ROWS, column)]]
            network += [bond, [(row, column), (row, (column + 1) % COLUMNS)]]
    count = len(network) // 2  # A sweep: each bond joins the result so far, which comes last.
    path = [(0, 1), *((0, left - 1) for left in range(count - 1, 1, -1))]
    return opt_einsum.contract(*network, [], optimize=path)


def exact_logarithm(beta):
    angles = np.pi * np.arange(2 * COLUMNS) / COLUMNS
    gamma = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(angles))
    gamma[0] = 2 * beta + np.log(np.tanh(beta))
    terms = [2 * f(ROWS * gamma[odd::2] / 2) for f in (np.cosh, np.sinh) for odd in (0, 1)]
    signs = np.array([np.prod(np.sign(term)) for term in terms])
    logs = np.array([np.log(abs(term)).sum() for term in terms])
    total = logs.max() + np.log(signs @ np.exp(logs - logs.max()))
    return total - np.log(2) + ROWS * COLUMNS / 2 * np.log(2 * np.sinh(2 * beta))


def main():
    for beta in (0.2, 0.44, 5.0):
        found = partition_function(beta).log().item()
        print(f"beta {beta}: log Z {found:.4f}, exact {exact_logarithm(beta):.4f}")


if __name__ == "__main__":
    main()
