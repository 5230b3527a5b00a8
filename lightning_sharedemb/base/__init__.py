"""What every layer uses: torch's private names, patching, profiling, buffers and the free memory."""
