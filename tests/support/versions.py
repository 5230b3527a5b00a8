"""Marks for tests of what some supported torch or Lightning cannot do, with or without this package."""

import lightning as L
import pytest
import torch
from packaging.version import Version

needs_lightning_2_6 = pytest.mark.skipif(Version(L.__version__) < Version("2.6"), reason="needs Lightning 2.6")
needs_lazy_adagrad = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="this torch's Adagrad cannot step a parameter that has no state yet"
)
HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # torch 2.16 has none
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
