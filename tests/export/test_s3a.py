"""Tests of the translation of `fs.s3a.*` properties. None creates an S3 client."""

from types import SimpleNamespace

import pytest

from tests.support import CANARY
from yarnsniff import YarnsniffError
from yarnsniff.export.directories import find_capture_directories
from yarnsniff.export.s3a import build_filesystem_arguments, read_s3a_properties

KEYS = {"access.key": "a", "secret.key": "s"}
PROVIDER = "aws.credentials.provider"
ANONYMOUS = "org.apache.hadoop.fs.s3a.AnonymousAWSCredentialsProvider"
SIMPLE = "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider"
ASSUMED_ROLE = "org.apache.hadoop.fs.s3a.auth.AssumedRoleCredentialProvider"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"region": None, "endpoint_override": None, "access_key": None}),
        (KEYS | {"session.token": "t"}, {"access_key": "a", "secret_key": "s", "session_token": "t"}),
        (
            {"bucket.logs.access.key": "b", "bucket.other.secret.key": "c"} | KEYS,
            {"access_key": "b", "secret_key": "s"},
        ),
        (KEYS | {PROVIDER: ANONYMOUS}, {"anonymous": True, "access_key": None}),
        (KEYS | {PROVIDER: f"{SIMPLE},{ANONYMOUS}"}, {"anonymous": None, "access_key": "a"}),
        ({PROVIDER: f"{SIMPLE},{ANONYMOUS}"}, {"anonymous": True}),
        ({PROVIDER: ASSUMED_ROLE, "assumed.role.arn": "r"}, {"role_arn": "r"}),
        ({"assumed.role.arn": "r"}, {"role_arn": None}),
        (
            {"endpoint": "store:9000"},
            {
                "endpoint_override": "store:9000",
                "scheme": "https",
                "region": "us-east-1",
                "force_virtual_addressing": True,
            },
        ),
        (
            {"endpoint": "store", "connection.ssl.enabled": "false", "path.style.access": "true"},
            {"scheme": "http", "force_virtual_addressing": False},
        ),
        (
            {"endpoint": "http://store/", "endpoint.region": "lab"},
            {"endpoint_override": "store", "scheme": "http", "region": "lab"},
        ),
        ({"endpoint": "s3.amazonaws.com"}, {"endpoint_override": None, "region": None}),
        ({"endpoint": "s3.eu-west-1.amazonaws.com"}, {"region": "eu-west-1"}),
        ({"endpoint": "https://s3-us-gov-west-1.amazonaws.com"}, {"region": "us-gov-west-1"}),
        ({"endpoint": "https://bucket.vpce-1a.s3.us-east-2.vpce.amazonaws.com"}, {"region": "us-east-2"}),
        (
            {"proxy.host": "p", "proxy.port": "3128"},
            {"proxy_options": {"scheme": "http", "host": "p", "port": 3128, "username": "", "password": ""}},
        ),
    ],
)
def test_build_filesystem_arguments_follows_hadoop_properties(settings, expected):
    arguments = build_filesystem_arguments(
        "logs", {f"fs.s3a.{name}": value for name, value in settings.items()}
    )
    assert {name: arguments.get(name) for name in expected} == expected


def test_read_s3a_properties_without_jvm_prefers_session_settings():
    settings = {
        "fs.s3a.endpoint": "b",
        "spark.hadoop.fs.s3a.endpoint": "a",
        "spark.hadoop.fs.s3a.access.key": "k",
        "spark.master": "m",
    }
    session = SimpleNamespace(conf=SimpleNamespace(getAll=settings))
    assert read_s3a_properties(session) == {"fs.s3a.endpoint": "b", "fs.s3a.access.key": "k"}


@pytest.mark.parametrize("scheme", ["s3a", "unknown"])
@pytest.mark.parametrize("key", [CANARY, f"a/{CANARY}+b"])
def test_find_capture_directories_with_key_in_uri_does_not_show_it(scheme, key):
    with pytest.raises(YarnsniffError) as error:
        find_capture_directories([f"{scheme}://id:{key}@logs/rm1"], None, {"fs.s3a.endpoint": "127.0.0.1:1"})
    assert CANARY not in str(error.value)
