"""The device of tests/gpu: CUDA where there is one, and else the CPU with Triton's interpreter."""

import sys

import pytest
import torch

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
needs_gpu = pytest.mark.skipif(DEVICE.type == "cpu", reason="no GPU")
