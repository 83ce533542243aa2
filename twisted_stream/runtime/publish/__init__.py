"""The way out. ``publisher`` shows it whole."""
