"""Array operators without parameters. Platform-specific code and custom gradients are only here."""
