"""What training cannot take from `accelerate launch`."""

import os

from sparsexpert import progress
from sparsexpert.errors import SparsexpertError


def check_launcher() -> None:
    """Refuse the settings of `accelerate launch` that training cannot follow, and note those that it leaves out."""
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        progress.note(f"accelerate's mixed precision ({precision}) is not used; --dtype sets the type to train in.")
    if any(os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")):
        raise SparsexpertError("Launch without accelerate's FSDP or DeepSpeed plugin; --stream shards the model.")
