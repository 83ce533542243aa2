"""The region, endpoints and credentials, found as the AWS CLI finds them."""

import os
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from twisted_stream.aws.errors import AwsAccessDenied, AwsUnavailable, classify
from twisted_stream.aws.signing import Keys
from twisted_stream.errors import ConfigError
from twisted_stream.plumbing.logs import printable

SERVICES = ("sqs", "sns", "sts")
LOAD_CREDENTIALS = ("LoadCredentials", "the AWS credential chain")
"""The operation and the resource of the errors that come from there."""

_SEARCHES = 3
_LIFETIMES = (120, 60, 30, 16, 8, 4, 2)
_REGION = re.compile(r"[A-Za-z0-9-]+")
_PRINTABLE_ASCII = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Options:
    """What the user gave. The environment supplies the rest."""

    region: str | None
    endpoint_url: str | None
    profile: str | None
    keys: Keys | None
    ca_file: str | None
    services: tuple[str, ...] = SERVICES

    def __post_init__(self) -> None:
        if self.region is not None:
            _check_region(self.region)
        if self.endpoint_url is not None:
            _check_url(self.endpoint_url)


@dataclass(frozen=True)
class Settings:
    """All that a call needs: the options, completed from the environment."""

    region: str
    urls: dict[str, str]
    ca_file: str | None
    keys: Keys
    recheck_in: float | None = None
    """When to ask for the keys again, if they expire."""


def given_settings(options: Options) -> Settings | None:
    """The settings, if the options leave nothing to look up."""
    if not (options.region and options.endpoint_url and options.keys):
        return None
    ca_file = options.ca_file or os.environ.get("AWS_CA_BUNDLE")
    urls = dict.fromkeys(options.services, options.endpoint_url)
    return Settings(options.region, urls, ca_file, options.keys)


class BotocoreChain:
    """One botocore session. ``load`` blocks, so it is only ever called in a thread."""

    def __init__(self, options: Options, urls: dict[str, str] | None = None) -> None:
        self._options = options
        self._urls = urls
        self._session: Any = None

    def load(self) -> Settings:
        """Raises ``ConfigError`` or ``AwsError``."""
        from botocore import exceptions

        try:
            return self._load()
        except exceptions.ClientError as error:
            fault = error.response.get("Error", {})
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            detail = str(fault.get("Message", "")).partition("\n")[0]
            raise classify(*LOAD_CREDENTIALS, fault.get("Code", ""), detail, status) from None
        except (
            exceptions.ConnectionError,
            exceptions.HTTPClientError,
            exceptions.CredentialRetrievalError,
            exceptions.MetadataRetrievalError,
        ) as error:
            raise AwsUnavailable(*LOAD_CREDENTIALS, "NoCredentials", str(error).strip()) from None
        except exceptions.BotoCoreError as error:
            raise ConfigError(f"the AWS settings cannot be used: {printable(error)}") from None
        except (OSError, ValueError, RuntimeError, KeyError) as error:
            # A provider's own failure. Its text may quote the provider's output, so it is left out.
            detail = f"the credential provider failed with {type(error).__name__}"
            if isinstance(error, OSError):
                detail += f" ({error.strerror}: {error.filename})"
            raise AwsAccessDenied(*LOAD_CREDENTIALS, "NoCredentials", detail) from None

    def _load(self) -> Settings:
        options = self._options
        session = self._session = self._session or self._open_session()
        region = session.get_config_variable("region")
        if not region:
            raise ConfigError(
                "no AWS region is set; give the broker a region, set AWS_REGION, "
                "or put one in the AWS profile"
            )
        _check_region(region)
        self._urls = self._urls or {service: self._url(service) for service in options.services}
        ca_file = options.ca_file or session.get_config_variable("ca_bundle")
        if options.keys:
            return Settings(region, self._urls, ca_file, options.keys)
        # botocore takes one slow answer from the instance's metadata service to mean "no role".
        credentials = next(
            filter(None, (session.get_credentials() for _ in range(_SEARCHES))), None
        )
        if credentials is None:
            raise AwsAccessDenied(
                *LOAD_CREDENTIALS,
                "NoCredentials",
                "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "name a profile, or give the process a role",
            )
        frozen = credentials.get_frozen_credentials()
        keys = Keys(frozen.access_key, frozen.secret_key, frozen.token)
        return Settings(region, self._urls, ca_file, keys, _recheck_in(credentials))

    def _open_session(self) -> Any:
        from botocore.session import Session

        session = Session(profile=self._options.profile)
        # botocore reads only AWS_DEFAULT_REGION; the CLI and the other SDKs prefer AWS_REGION.
        if region := self._options.region or os.environ.get("AWS_REGION"):
            session.set_config_variable("region", region)
        if self._options.ca_file:
            session.set_config_variable("ca_bundle", self._options.ca_file)
        return session

    def _url(self, service: str) -> str:
        if self._options.endpoint_url:
            return self._options.endpoint_url
        from botocore import UNSIGNED
        from botocore.config import Config

        try:
            client = self._session.create_client(service, config=Config(signature_version=UNSIGNED))
        except ValueError:
            raise ConfigError(
                f"the endpoint URL for {service} in the environment or the AWS profile is not a URL"
            ) from None
        url: str = client.meta.endpoint_url
        client.close()
        _check_url(url)
        return url


def _recheck_in(credentials: Any) -> float | None:
    """Half of what the keys are sure to last. botocore renews them when asked near their end."""
    if not hasattr(credentials, "refresh_needed"):
        return None
    return next((left for left in _LIFETIMES if not credentials.refresh_needed(left)), 1) / 2


def _check_region(region: object) -> None:
    if not (isinstance(region, str) and _REGION.fullmatch(region)):
        raise ConfigError(f'region={region!r} is not an AWS region, such as "eu-west-1"')


def _check_url(url: object) -> None:
    try:
        parts = urlsplit(url) if isinstance(url, str) and _PRINTABLE_ASCII.fullmatch(url) else None
        usable = parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or any(mark in str(url) for mark in "@?#"):
        # Not quoted: it may hold a password.
        raise ConfigError(
            "endpoint_url must be like https://host or http://host:4566, "
            "with no user, password or query"
        )
