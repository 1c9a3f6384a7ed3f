"""Framework-independent definitions."""
