"""Several processes under one ``twistd``, and restarting one when its code changes."""
