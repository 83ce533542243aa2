"""Small tools that know nothing of messages: timers, retries, lanes, logs, checks of values."""
