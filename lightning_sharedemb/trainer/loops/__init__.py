"""Keep Lightning's loops and logs in step on all ranks, however uneven their data."""
