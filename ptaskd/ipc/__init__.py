"""How a pool's processes find, wake and talk to each other."""
