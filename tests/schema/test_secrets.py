import base64
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.schema.helpers import get_yarn_type, iter_json_objects, load_reference_bodies
from tests.support import CANARY
from yarnsniff.schema import ERAS, MASK, load_era, secrets
from yarnsniff.schema.descriptors import iter_messages
from yarnsniff.schema.importer.pipeline import convert_to_release
from yarnsniff.schema.secrets import mask_commands, mask_text
from yarnsniff.yarn.tokens import read_credentials

SECRET_KEYS = ("password", "bytes", "client_to_am_token_master_key", "secret_key")


def list_encodings(secret):
    """Return `secret` raw, in hex, and in base64 at each of its three possible alignments."""
    shifted = [base64.b64encode(bytes(offset) + secret)[offset + bool(offset) : -4] for offset in range(3)]
    return [
        secret,
        secret.hex().encode(),
        *shifted,
        *(text.replace(b"+", b"-").replace(b"/", b"_") for text in shifted),
    ]


def test_to_json_real_bodies_contain_no_secret():
    secret_values = {CANARY.encode()}
    for json_object in iter_json_objects([fields for _, fields in load_reference_bodies()]):
        secret_values |= {base64.b64decode(json_object[key]) for key in SECRET_KEYS if json_object.get(key)}
        if json_object.get("tokens"):
            secret_values |= {
                token.password for token in read_credentials(base64.b64decode(json_object["tokens"]))
            }
    secret_values = {secret for secret in secret_values if len(secret) >= 8}
    bodies = {(body_type, body_type.from_dict(fields)) for body_type, fields in load_reference_bodies()}
    output = b"\n".join({body_type.to_json(body) for body_type, body in bodies})
    substrings = {output[offset : offset + 7] for offset in range(len(output))}
    assert len(secret_values) > 100
    assert [
        text
        for secret in secret_values
        for text in list_encodings(secret)
        if text[:7] in substrings and text in output
    ] == []


@pytest.mark.parametrize("era", ERAS)
def test_secret_tables_any_era_classify_every_bytes_field(era):
    fields = {
        (message.name.partition("__")[0], field.name)
        for file in convert_to_release(load_era(era)).files
        for _, message in iter_messages(file)
        for field in message.field
        if field.type == field.TYPE_BYTES
    }
    assert len(fields) > 5
    assert fields - (secrets.PUBLIC_BYTES ^ secrets.SECRET_BYTES) == set()


def mask_fields(body_type, fields):
    return body_type.to_dict(body_type.from_dict(fields))


def build_entries(**values):
    return [{"key": key, "value": value} for key, value in values.items()]


def test_to_dict_launch_context_shows_only_harmless_values():
    url = {"scheme": "ftp", "userInfo": "bob:x", "file": "/a.jar"}
    fields = {
        "localResources": [{"key": "a.jar", "value": {"resource": url}}],
        "service_data": build_entries(mapreduce_shuffle="aGk="),
        "environment": build_entries(CLASSPATH="$PWD:./*", COLOUR="red", EMPTY=""),
        "command": ["sleep", "hunter"],
    }
    assert mask_fields(get_yarn_type("ContainerLaunchContext"), fields) == {
        "localResources": [{"key": "a.jar", "value": {"resource": url | {"userInfo": MASK}}}],
        "service_data": build_entries(mapreduce_shuffle=MASK),
        "environment": build_entries(CLASSPATH="$PWD:./*", COLOUR=MASK, EMPTY=""),
        "command": ["sleep", MASK],
    }


def test_to_dict_other_map_is_masked_by_key():
    fields = {"container_attributes": build_entries(HOST="nm1", db_password="x")}
    assert mask_fields(get_yarn_type("ContainerStatus"), fields) == {
        "container_attributes": build_entries(HOST="nm1", db_password=MASK)
    }


@pytest.mark.parametrize(
    ("era", "name", "field"),
    [
        ("v9", "hadoop.hdfs.BlockKeyProto", "keyBytes"),
        ("v9", "hadoop.hdfs.DataEncryptionKeyProto", "encryptionKey"),
        ("v9", "hadoop.hdfs.XAttrProto", "value"),
        ("2.0.0", "ApplicationReportProto", "client_token"),
        ("2.0.0", "RegistrationResponseProto", "secret_key"),
    ],
)
def test_to_dict_hdfs_and_legacy_keys_are_masked(era, name, field):
    assert mask_fields(load_era(era).type(name), {field: "abcd"}) == {field: MASK}


@pytest.mark.parametrize(
    ("name", "field"), [("NodeHealthStatus", "health_report"), ("SerializedException", "trace")]
)
def test_to_dict_free_text_field_is_masked(name, field):
    assert mask_fields(get_yarn_type(name), {field: "bad password=abc here"}) == {
        field: f"bad password={MASK} here"
    }


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (["$JAVA_HOME/bin/java -Xmx1g -Da.b=c org.x.Main pw 1><LOG_DIR>/stdout"],
         ["$JAVA_HOME/bin/java -Xmx1g -Da.b=* org.x.Main * 1><LOG_DIR>/stdout"]),
        (["{{JAVA_HOME}}/bin/java", "-server", "'-Dspark.a=b c'", "org.x.Main", "--arg", "org.x.Secret"],
         ["{{JAVA_HOME}}/bin/java", "-server", "-Dspark.a=*", "org.x.Main", "*", "*"]),
        (["KEY='a b' python job.py -pabc"], ["KEY=* python *"]),
        (["echo 'a", "-Xmx1g", "b'"], ["echo *", "*", "*"]),
        (["/bin/bash -c 'run abc'"], ["/bin/bash -c *"]),
        (["https://a:b@c"], ["*"]),
    ],
)  # fmt: skip
def test_mask_commands_arguments_are_masked(parts, expected):
    assert mask_commands(parts) == [part.replace("*", MASK) for part in expected]


@pytest.mark.parametrize(
    "template",
    [
        "DB_PASSWORD=%s",
        "password: %s",
        "The password is %s",
        '{"apiKey": "a b %s"}',
        r"{\"client_secret\":\"%s\"}",
        "run --password %s now",
        "run --token='a %s'",
        "-Dfs.s3a.secret.key=%s",
        "fs.azure.account.key.a.blob.core.windows.net=%s",
        "jdbc:mysql://db/x?user=a&password=%s",
        "jdbc:oracle:thin:scott/%s@db",
        "s3a://AKIA:ab/%s@bucket/x",
        "https://%s@host/x",
        "http://nn/webhdfs/v1/?op=OPEN&delegation=%s",
        "https://a/b?sv=1&sig=%s",
        "Authorization: Basic %s",
        "curl -u bob:%s http://x",
        "create user a identified by '%s'",
        "<name>ssl.keystore.password</name>\n <value>%s</value>",
        "-----BEGIN RSA PRIVATE KEY-----\n%s\n-----END RSA PRIVATE KEY-----",
        "Bad token: %s",
        "--shell_env COLOUR=%s",
        'export COLOUR="a %s"',
        "+ mysql -p%s",
        "Picked up JAVA_TOOL_OPTIONS: -Dcolour=%s",
        "/bin/bash: line 1: 4242 Killed                  /usr/bin/java org.x.Main %s",
        "/bin/bash: line 1: 4242 Aborted                 (core dumped) ./tool %s",
        "/x/launch_container.sh: line 9: ${a %s}: bad substitution",
        "/bin/bash: line 1: ${a %s}: bad substitution",
        "/bin/bash: -c: line 1: `echo %s ( 1>/log/stdout '",
        "/bin/bash: -c: line 1: syntax error near unexpected token `%s'",
        "/x/launch_container.sh: line 9: export: `%s!': not a valid identifier",
        "/bin/bash: line 1: %s: command not found",
        "/bin/bash: %s: command not found",
        "/bin/sh: 1: %s: not found",
        "/bin/bash: line 1: %s: No such file or directory",
        "ad pad %s ( 1>/log/container_1_0003_01_000002/stdout 2>/log/container_1_0003_01_000002/stderr '",
    ],
)
def test_mask_text_marked_secret_is_masked(template):
    text = mask_text(f"first line\n{template % 'hunter2x'}\nlast line")
    assert "hunter" not in text
    assert text.startswith("first line\n")
    assert text.endswith("\nlast line")


def test_mask_text_truncated_log_tail_masks_first_line():
    log = "Picked up JAVA_TOOL_OPTIONS: -Dcolour=hunter2x\nCannot start\n"
    headings = "Last 30 bytes of prelaunch.err :\nKilled\nLast 30 bytes of stderr :\n"
    assert mask_text(headings + log[-30:]) == f"{headings}{MASK}\nCannot start\n"


def test_mask_text_nested_log_tail_is_measured_entirely():
    quoted = "Last 99 bytes of stderr :\nKilled\n"
    tail = f"{'a' * 99} hunter2x\n{quoted}"[-99:]
    heading = "Last 99 bytes of AppMaster.stderr :\n"
    assert mask_text(heading + tail) == f"{heading}{MASK}\n{quoted}"


def test_mask_text_repeated_short_tail_is_unchanged():
    text = f"Last 99 bytes of stderr :\n{'Error: no room. ' * 4}\n" * 2
    assert mask_text(text) == text


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("Application Failure: failed = 1, diagnostics = ", ""),
        ("Failing this attempt.Diagnostics: ", "For more detailed output, check the tracking page"),
    ],
)
def test_mask_text_truncated_diagnostics_masks_first_line(before, after):
    rest = "\nContainer exited with a non-zero exit code 143. \n"
    kept = f"export A={'a ' * 6000}hunter2x{rest}"[-10_000:]
    assert mask_text(before + kept + after) == before + MASK + rest + after


@pytest.mark.parametrize(
    "rest",
    [
        " \n\t|- 8457 8455 8457 8457 (sleep) 0 0 4714496 902 sleep",
        " \n\n[2027-01-04 23:29:19.044]Container killed on request. Exit code is 143",
    ],
)
def test_mask_text_truncated_process_dump_shows_no_argument(rest):
    assert mask_text(f"ad pad hunter2x{rest}") == MASK + rest


def test_mask_text_base64_password_is_masked():
    passwords = {
        json_object["password"]
        for json_object in iter_json_objects([fields for _, fields in load_reference_bodies()])
        if "password" in json_object
    }
    assert {mask_text(f"got {password} back") for password in passwords if password} == {f"got {MASK} back"}


def test_mask_text_real_process_dump_masks_only_arguments():
    dump = Path(__file__).with_name("process-dump.txt").read_text()
    text = mask_text(dump)
    assert CANARY in dump
    assert CANARY not in text
    assert " two" not in text
    assert "-Xmx" in text
    assert "distributedshell.ApplicationMaster" in text
    assert [line for line in dump.splitlines() if "/java " not in line and line not in text] == []


@pytest.mark.parametrize(
    "text",
    [
        "org.apache.hadoop.security.token.SecretManager$InvalidToken: appattempt_1_0001_000001 not found in"
        " AMRMTokenSecretManager.",
        "Password not found for ApplicationAttempt appattempt_1799095334960_0003_000001",
        "token (HDFS_DELEGATION_TOKEN token 12 for alice) can't be found in cache",
        "Failed to renew token: Kind: HDFS_DELEGATION_TOKEN, Service: 10.0.0.1:8020",
        "SIMPLE authentication is not enabled.  Available:[TOKEN]",
        "No valid credentials provided (Mechanism level: Failed to find any Kerberos tgt)",
        "tokens aren't supported for this protocol",
        "\tat org.apache.hadoop.security.token.Token.decodeIdentifier(Token.java:170)",
        "\tat org.apache.hadoop.yarn.api.impl.pb.service.ApplicationMasterProtocolPBServiceImpl.allocate",
        "File hdfs://nn:8020/user/alice@EXAMPLE.COM/.staging/job_1799095334960_0001/MyJob2.jar is gone",
        "masterKeyId=7, keytab file=/etc/yarn.keytab",
        "/bin/bash: line 1: python3.11: command not found",
        "/bin/sh: 1: spark-submit: not found",
        "/bin/bash: line 1: /usr/lib/jvm/java-8/bin/java: No such file or directory",
        "/bin/bash: ./run.sh: No such file or directory",
        "/bin/bash: -c: line 1: syntax error near unexpected token `('",
    ],
)
def test_mask_text_ordinary_text_is_unchanged(text):
    assert mask_text(text) == text


@pytest.mark.parametrize(
    "unit",
    ["a", "password ", 'token "', "://a:", "|- 1 1 1 1 (", "<name>", "eyJ", "\\", "'", "sh: /a", " 2>/"],
)
@pytest.mark.timeout(120)
def test_mask_text_large_repetitive_input_takes_linear_time(unit):
    """A quadratic pattern would need hours."""
    filler = unit * (200_000 // len(unit))
    assert mask_text(f"@ </ pass\n+ java {filler}\n{filler}\n\npassword=a").endswith(f"password={MASK}")


@given(st.text(), st.text("abc123", min_size=1))
def test_mask_text_password_after_any_text_is_masked(before, value):
    assert f"zq{value}" not in mask_text(f"{before}\nx password=zq{value}").rpartition("\n")[2]
