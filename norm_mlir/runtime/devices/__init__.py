"""What runs a binary: a GPU's driver, this machine's cores, or the simulator."""
