"""Getting files onto the disk, so that they outlast a power cut."""

import os
from pathlib import Path


def flush(*paths: Path) -> None:
    """Wait until files, and the entries of folders, are on the disk."""
    for path in paths:
        if path.is_file() or os.name == "posix":
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
