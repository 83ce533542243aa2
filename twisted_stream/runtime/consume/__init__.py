"""The way in. ``pipeline`` shows it whole, and each other file is one stage."""
