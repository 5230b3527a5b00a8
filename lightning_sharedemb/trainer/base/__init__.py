"""What all of the Trainer's code stands on: Lightning's namespace, its private names, and checks between ranks."""
