"""With this folder on PYTHONPATH, every Python process has simulated GPUs."""

from tests.simulated_gpu import install

install()
