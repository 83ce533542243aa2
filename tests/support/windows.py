from twisted_stream.runtime.consume import window


def skip_slow_start(test):
    """For a test of what a subscription does once it has earned its full credit."""
    test.patch(window, "FIRST_BATCHES", 2**20)
