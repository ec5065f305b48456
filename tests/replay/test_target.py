import pytest

from yarnsniff import YarnsniffError
from yarnsniff.replay import Target

RM = "yarn.resourcemanager"


def build_xml(properties, prefix=""):
    entries = "".join(
        f"<property><name>{name}</name><value>{value}</value></property>"
        for name, value in properties.items()
    )
    return f'<configuration xmlns:xi="http://www.w3.org/2001/XInclude">{prefix}{entries}</configuration>'


def test_from_conf_resolves_variables_includes_and_final_properties(tmp_path):
    final = "<property><name>domain</name><value>stage.example</value><final>true</final></property>"
    (tmp_path / "core-site.xml").write_text(build_xml({}, final))
    (tmp_path / "ha.xml").write_text(build_xml({f"{RM}.ha.enabled": "true", f"{RM}.ha.rm-ids": " a,\n b "}))
    includes = '<xi:include href="ha.xml"/><xi:include href="absent.xml"><xi:fallback/></xi:include>'
    properties = {
        "domain": "prod.example",
        f"{RM}.hostname.a": "A.${domain}",
        f"{RM}.hostname.b": "b.${domain}",
        f"{RM}.address.b": f"${{{RM}.hostname.b}}:${{env.UNSET_PORT:-8050}}",
        f"{RM}.principal": "yarn/_HOST@STAGE",
        "yarn.nodemanager.localizer.address": "${yarn.nodemanager.hostname}:9040",
    }
    (tmp_path / "yarn-site.xml").write_text(build_xml(properties, includes))
    target = Target.from_conf(tmp_path)
    assert [tuple(map(str, endpoint[:3])) for endpoint in target.resource_managers] == [
        ("A.stage.example:8032", "A.stage.example:8030", "yarn/a.stage.example@STAGE"),
        ("b.stage.example:8050", "b.stage.example:8030", "yarn/b.stage.example@STAGE"),
    ]
    assert list(map(str, target.resource_managers[1][3:])) == ["b.stage.example:8031", "b.stage.example:8033"]
    assert target.localizer_port == 9040


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_xml({}), "neither"),
        (build_xml({f"{RM}.hostname": "${nowhere}"}), "which is not set"),
        (build_xml({f"{RM}.hostname": f"${{{RM}.hostname}}"}), "are circular"),
        (build_xml({}, '<xi:include href="yarn-site.xml"/>'), "are circular"),
        (build_xml({}, '<xi:include href="absent.xml"/>'), "includes absent.xml"),
        ("<configuration>", "not valid XML"),
        ('<?xml version="1.0" encoding="GBK"?><configuration/>', "save it as UTF-8"),
        ('<?xml version="1.0" encoding="UFT-8"?><configuration/>', "unknown encoding: UFT-8"),
    ],
)
def test_from_conf_invalid_configuration_raises_error(tmp_path, content, message):
    (tmp_path / "yarn-site.xml").write_text(content)
    with pytest.raises(YarnsniffError, match=message):
        Target.from_conf(tmp_path)


def test_at_parses_addresses_and_rejects_url():
    assert str(Target.at("rm1,rm2:8050", "[fd00::1]")) == "rm1:8032, rm2:8050, [fd00::1]:8032"
    with pytest.raises(YarnsniffError, match="is not an address"):
        Target.at("http://rm:8088/")
