"""twisted_stream's `Publisher`, in a plain program."""

import sys
from functools import partial

from benchmarks.contenders.plain import produce_blocking
from benchmarks.job import Job
from benchmarks.meter import Meter
from twisted_stream import Publisher

job = Job.given()
publisher = Publisher.from_config(sys.argv[1])
produce_blocking(job, Meter(job), partial(publisher.publish, job.target))
