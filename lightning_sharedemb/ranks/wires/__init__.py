"""How short messages travel between ranks: on Unix sockets within a Linux host, and otherwise on gloo."""
