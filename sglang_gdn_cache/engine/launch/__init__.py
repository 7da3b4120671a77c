"""What runs in the launcher: flags, settings, modes and sizing."""
