"""The test suite. Importing it cuts this process and its children off from any real AWS account."""

import os

for _name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[_name]

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    no_proxy="127.0.0.1,localhost," + os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")),
)
