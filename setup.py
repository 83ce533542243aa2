from pathlib import Path

from setuptools import find_packages, setup

CBOR = ["cbor2>=6.4"]
POSTGRES = ["psycopg[binary]>=3.2.3"]
PROMETHEUS = ["prometheus-client>=0.20"]
OTEL = ["opentelemetry-api>=1.25"]

setup(
    name="twisted-stream",
    version="0.1.0",
    description="Typed message handlers on AMQP 1.0 and Amazon SQS/SNS, as Twisted services",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["twisted_stream", "twisted_stream.*"]), "twisted.plugins"],
    # Makes an editable install put the checkout on sys.path, where twistd looks for plugins.
    package_dir={"": "."},
    package_data={"twisted_stream": ["py.typed"]},
    # `make floors` runs the quick tests with every ">=" of this file held at its lowest.
    install_requires=[
        "botocore>=1.35",
        "cryptography>=43",
        "httptools>=0.6.1",
        "idna>=3.7",
        "msgspec>=0.19",
        "pyOpenSSL>=24.3",
        # The per-message path calls Proton's C bindings, which are not public API.
        "python-qpid-proton==0.40.*",
        "treq>=25.5",
        "twisted[tls]>=25.5",
        "typing_extensions>=4.12",
        "zope.interface>=7.1",
    ],
    extras_require={
        "cbor": CBOR,
        "postgres": POSTGRES,
        "prometheus": PROMETHEUS,
        "otel": OTEL,
        "dev": [
            *CBOR,
            *POSTGRES,
            *PROMETHEUS,
            *OTEL,
            "aiosqlite",
            "amazon-sns-extended-client",
            "amazon-sqs-extended-client",
            "asyncpg",
            "attrs",
            "boto3>=1.35",
            "cloudevents>=2.2",
            "django",
            "gunicorn",
            "httpx",
            "hypothesis",
            "jsonschema",
            "opentelemetry-sdk>=1.25",
            "pika",
            "protobuf",
            "psutil",
            "pydantic>=2.4",
            "pytest",
            "sqlalchemy[asyncio]",
            "uvicorn",
            # Pinned, since a new release of a checker brings new findings.
            "mypy==2.4.*",
            "mypy-zope==1.0.*",
            "ruff==0.17.*",
        ],
    },
    entry_points={
        "console_scripts": ["twisted-stream = twisted_stream.ops.cli:main"],
        "twisted_stream.brokers": [
            "amqp = twisted_stream.kinds.amqp:AmqpKind",
            "sqs = twisted_stream.kinds.sqs:SqsKind",
        ],
    },
    classifiers=[
        "Development Status :: 3 - Alpha",
        "Framework :: Twisted",
        "Programming Language :: Python :: 3",
        "Topic :: System :: Distributed Computing",
        "Typing :: Typed",
    ],
)
