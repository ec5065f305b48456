"""Translates Hadoop's `fs.s3a.*` properties to a pyarrow S3 file system."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from pyarrow import fs

from yarnsniff.errors import YarnsniffError

PROPERTY_PREFIX = "fs.s3a."
SCHEME_PREFIX = "s3a://"

_SPARK_HADOOP_PREFIX = "spark.hadoop."
_KEY_ARGUMENTS = {"access.key": "access_key", "secret.key": "secret_key", "session.token": "session_token"}
_ROLE_ARGUMENTS = {
    "assumed.role.arn": "role_arn",
    "assumed.role.session.name": "session_name",
    "assumed.role.external.id": "external_id",
}
_AWS_ENDPOINT = re.compile(
    r"(?:https?://)?(?:.*[.-](?P<region>[a-z]{2}(?:-[a-z]+)+-\d+)|s3)\.(?:vpce\.)?amazonaws\.com(?:\.cn)?/?"
)
_DEFAULT_REGION = "us-east-1"  # of MinIO, Ceph and most other S3 servers


def read_s3a_properties(spark: Any) -> dict[str, str]:
    """Return the `fs.s3a.*` properties of the session `spark`, with the precedence that Spark gives them."""
    if hasattr(spark, "_jsparkSession"):
        return _read_hadoop_properties(spark._jsparkSession.sessionState().newHadoopConf(), spark._jvm)
    # A Spark Connect client has no JVM. Names with the prefix are first, so that the others override them.
    settings = sorted(spark.conf.getAll.items(), key=lambda item: item[0].startswith(PROPERTY_PREFIX))
    properties = {name.removeprefix(_SPARK_HADOOP_PREFIX): value for name, value in settings}
    return {name: value for name, value in properties.items() if name.startswith(PROPERTY_PREFIX)}


def _read_hadoop_properties(configuration: Any, jvm: Any) -> dict[str, str]:
    """Return the `fs.s3a.*` properties of a Hadoop Configuration and of its credential stores."""
    from py4j.protocol import Py4JJavaError

    properties = {
        PROPERTY_PREFIX + name: value
        for name, value in configuration.getPropsWithPrefix(PROPERTY_PREFIX).items()
    }
    try:
        for store in jvm.org.apache.hadoop.security.alias.CredentialProviderFactory.getProviders(
            configuration
        ):
            for alias in store.getAliases():
                if alias.startswith(PROPERTY_PREFIX):
                    properties[alias] = "".join(configuration.getPassword(alias))
    except Py4JJavaError as error:  # the session may never read from S3
        logging.getLogger("yarnsniff").warning(
            "yarnsniff: a credential store cannot be read: %s", error.java_exception
        )
    return properties


def resolve_s3a_location(location: str, properties: Mapping[str, str]) -> tuple[Any, str]:
    """Return the pyarrow file system and the path of the `s3a://` URI `location`."""
    path = location[len(SCHEME_PREFIX) :].rstrip("/")
    bucket = path.partition("/")[0]
    if not re.fullmatch(r"[\w.-]+", bucket):
        # The URI is not quoted, because it may contain a key.
        raise YarnsniffError(
            "expected s3a://BUCKET/PATH; set credentials in fs.s3a.access.key and fs.s3a.secret.key"
        )
    arguments = build_filesystem_arguments(bucket, properties)
    return fs.S3FileSystem(
        **arguments | {"region": arguments["region"] or fs.resolve_s3_region(bucket)}
    ), path


def build_filesystem_arguments(bucket: str, properties: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments of `S3FileSystem` for `bucket`. `region` is None if AWS must be asked for it."""
    settings = {
        name.removeprefix(prefix): value.strip()
        for prefix in (PROPERTY_PREFIX, f"{PROPERTY_PREFIX}bucket.{bucket}.")
        for name, value in properties.items()
        if name.startswith(prefix)
    }
    scheme = "http" if settings.get("connection.ssl.enabled", "").lower() == "false" else "https"
    arguments = _build_credential_arguments(settings) | _build_endpoint_arguments(settings)
    if proxy_host := settings.get("proxy.host"):
        is_https = settings.get("proxy.ssl.enabled", "").lower() == "true"
        arguments["proxy_options"] = {
            "scheme": "https" if is_https else "http",
            "host": proxy_host,
            "port": int(settings.get("proxy.port") or (443 if scheme == "https" else 80)),
            "username": settings.get("proxy.username", ""),
            "password": settings.get("proxy.password", ""),
        }
    return {"scheme": scheme} | arguments


def _build_credential_arguments(settings: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments for a role, keys or anonymous access; without any, the AWS SDK's chain applies."""
    providers = settings.get("aws.credentials.provider", "")
    names = _ROLE_ARGUMENTS if "AssumedRole" in providers else _KEY_ARGUMENTS
    arguments = {argument: settings[name] for name, argument in names.items() if settings.get(name)}
    if "Anonymous" in providers.partition(",")[0] or ("Anonymous" in providers and not arguments):
        return {"anonymous": True}
    return arguments


def _build_endpoint_arguments(settings: Mapping[str, str]) -> dict[str, Any]:
    endpoint, region = settings.get("endpoint", ""), settings.get("endpoint.region") or None
    aws_endpoint = _AWS_ENDPOINT.fullmatch(endpoint)
    if not endpoint or (aws_endpoint and not aws_endpoint["region"]):  # the central one only redirects
        return {"region": region}
    scheme, _, address = endpoint.rpartition("://")
    return {
        "endpoint_override": address.rstrip("/"),
        "region": region or (aws_endpoint["region"] if aws_endpoint else _DEFAULT_REGION),
        "force_virtual_addressing": settings.get("path.style.access", "").lower() != "true",
    } | ({"scheme": scheme} if scheme else {})
