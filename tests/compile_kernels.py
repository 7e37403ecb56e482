"""Compiles each Triton kernel for an H100, with the arguments that the product gives it. It needs no GPU."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from sparsexpert.kernels import gpu, gpu_decoding, gpu_mixed, gpu_plain, gpu_trellis
from sparsexpert.schemes.packed import pack_mixed, pack_plain
from sparsexpert.schemes.tiles import Axis, TileCodes


def compile_only(kernel, device, grid, *args, **named):
    given = dict(zip(kernel.arg_names, args, strict=False))
    types = {name: mangle_type(given.get(name)) for name in kernel.arg_names}
    fixed = {name: (named | {"EARLY": True}).get(name) for name in types if types[name] == "constexpr"}
    triton.compile(triton.compiler.ASTSource(kernel, types, fixed), GPUTarget("cuda", 90, 32))
    sys.stdout.write(f"{kernel.__name__}\n")


gpu_decoding.launch = gpu_mixed.launch = gpu_plain.launch = gpu_trellis.launch = compile_only
codes, x, index = torch.ones(8, 64).byte(), torch.ones(1, 1, 1, 64).bfloat16(), torch.zeros(1).long()
axes = Axis(codes[:, 0], codes[:, 0]), Axis(codes[0], codes[0])
tiles = TileCodes(*axes, codes[:1, :1], codes[:, :1], codes, index, index.bfloat16())
mixed, plain = (gpu.GpuOperand(packed, device=x.device) for packed in (pack_mixed(tiles), pack_plain(x[0, 0])))
mixed.rows(index, x.dtype), mixed.times(x[0, 0]), plain.times(x[0, 0])
gpu_decoding.rms_norm(x, 0.1, x), gpu_decoding.rotate(x, x, x, x), gpu_decoding.attend(x, x, x, index, 0, 1.0, 9, 2.0)
gpu_trellis.viterbi_in_triton(*[x.float()] * 3, 512, *[x.float()] * 4, 1.0)
