"""Counts the proper colourings of a long strip of a grid, as a tensor network in quimb.

Each vertex is an index with a value for each colour, and each edge a matrix that is 0 where its two
ends agree. The count has over 400 digits, so float64 gives inf. With STensors for the matrices the
same call gives the number. Python's integers give the exact answer.
"""

import itertools
import math

import quimb.tensor as qtn
import torch

from lowbit import stensor

WIDTH, LENGTH, COLOURS = 2, 150, 30


def network():
    differ = 1 - torch.eye(COLOURS, dtype=torch.float64)
    places = itertools.product(range(WIDTH), range(LENGTH))
    edges = [
        (f"v{row}_{column}", f"v{row + down}_{column + right}")
        for row, column in places
        for down, right in ((1, 0), (0, 1))
        if row + down < WIDTH and column + right < LENGTH
    ]
    return qtn.TensorNetwork([qtn.Tensor(differ, ends) for ends in edges])


def main():
    colourings = network()
    plain = colourings.contract(output_inds=(), optimize="greedy")
    colourings.apply_to_arrays(stensor)
    found = colourings.contract(output_inds=(), optimize="greedy")
    exact = COLOURS * (COLOURS - 1) * (COLOURS**2 - 3 * COLOURS + 3) ** (LENGTH - 1)
    digits = math.floor(math.log10(exact))
    print(f"float64: {plain:.10e}")
    print(f"STensor: {found:.10e}")
    print(f"exact: {exact / 10**digits:.10f}e+{digits}")


if __name__ == "__main__":
    main()
