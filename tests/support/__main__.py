"""Install the live servers ahead of the tests, so that no test's timeout covers a download."""

import os
from functools import partial

from tests.support import artemis, classic, jms, ministack, postgres, rabbitmq
from tests.support.servers import Unavailable

installs = [
    ministack.install,
    postgres.install,
    classic.install,
    artemis.install,
    partial(artemis.install, artemis.OLDEST),
    jms.install,
]
if not os.environ.get(rabbitmq.URL_VARIABLE):
    installs.append(rabbitmq.install)

for install in installs:
    try:
        install()
    except Unavailable as error:
        print(f"Some live tests cannot run: {error}")
