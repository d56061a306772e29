"""The messages between the processes of hangwatch, and the keys and connections that carry them."""
