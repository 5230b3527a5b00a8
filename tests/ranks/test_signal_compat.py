"""The private signal functions of Python, which are faster than the public ones."""

import signal

from lightning_sharedemb.ranks import signal_compat


def test_the_private_signal_functions_agree_with_the_public_ones():
    before = signal_compat.set_handler(signal.SIGUSR2, print)
    try:
        assert signal.getsignal(signal.SIGUSR2) is signal_compat.get_handler(signal.SIGUSR2) is print
        assert (signal.SIGUSR2, print) in signal_compat.python_handlers()
    finally:
        signal_compat.set_handler(signal.SIGUSR2, before)
