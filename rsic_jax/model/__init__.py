"""The network, as Flax modules. It depends on no file, flag or `ConfigDict`."""
