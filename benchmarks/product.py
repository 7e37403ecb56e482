"""One token times a 4096 x 4096 matrix that is in memory and not in a cache, beside torch's bfloat16 product."""

import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from harness import header, row

from sparsexpert.kernels.cpu import CpuOperand
from sparsexpert.kernels.emitter import path
from sparsexpert.methods.base import InputStatistics, Problem
from sparsexpert.methods.rate_distortion import fit_tiles
from sparsexpert.schemes.scheme import Scheme
from sparsexpert.storage.packed_file import Contents, Parts, flatten, read_packed, write_packed

SIZE, COPIES, ROUNDS = 4096, 24, 7


def milliseconds(product, matrices):
    started = time.perf_counter()
    for matrix in matrices:
        product(matrix)
    return 1000 * (time.perf_counter() - started) / len(matrices)


def exported(weight, zeros, bits):
    pruned = weight * (weight.abs() >= weight[0].abs().quantile(zeros)) if zeros else weight
    if bits == 4:
        return fit_tiles(Problem(pruned, Scheme(grid="mixed", bits=4))).pack()
    return Scheme(grid={16: "bfloat16", 8: "int8"}[bits]).project(pruned.bfloat16()).pack()


def compressed(weight, bits):
    """Rows and columns differ in what their errors cost, so that kinds are mixed as they are in a model."""
    hessian, fisher = torch.randn(2, SIZE).exp()
    size = round(SIZE * SIZE * bits / 8)
    scheme = Scheme(grid="mixed", price=1.25 / 4**bits, size_range=(round(0.97 * size), round(1.03 * size)))
    return fit_tiles(Problem(weight, scheme, InputStatistics(hessian.diag()), fisher=fisher)).pack()


def main():
    weight, x = torch.randn(SIZE, SIZE), torch.randn(1, SIZE).bfloat16()
    dense = [weight.bfloat16() for _ in range(COPIES)]
    cases = [(0, 16), (0.5, 16), (0.7, 16), (0.5, 8), (0.7, 8), (0.5, 4), (0.7, 4)]
    matrices = {f"{zeros:.0%}, {bits} bits": exported(weight, zeros, bits) for zeros, bits in cases}
    header(path(), "Fraction of bfloat16's bytes", "torch, ms", "Ours, ms", "Speed-up")
    for name, packed in (matrices | {"compress, 2.5 bits": compressed(weight, 2.5)}).items():
        with tempfile.TemporaryDirectory() as folder:
            tensors, described = flatten(Contents({str(n): packed for n in range(COPIES)}, {}))
            write_packed(Path(folder), Parts({name: tensor.detach for name, tensor in tensors.items()}, described))
            ours = list(map(CpuOperand, read_packed(Path(folder)).matrices.values()))
        ours[0].times(x)
        rounds = [
            (milliseconds(lambda w: torch.nn.functional.linear(x, w), dense), milliseconds(lambda w: w.times(x), ours))
            for _ in range(ROUNDS)
        ]
        theirs, mine = map(median, zip(*rounds, strict=True))
        fraction = len(packed.values) / dense[0].nbytes
        row(name, f"{fraction:.1%}", theirs, f"{mine:.3f}", theirs / mine)


if __name__ == "__main__":
    main()
