"""Tez's client protocol decodes with the packaged schema."""

import yarnsniff
from tests.support import CANARY, CAPTURES
from yarnsniff.schema import load_era


def test_read_of_tez_capture_decodes_dag_status_without_schema_option():
    calls = yarnsniff.read(CAPTURES / "frameworks/tez-healthy.pcap.xz")
    *_, last_call = (call for call in calls if call.method == "getDAGStatus" and call.response)
    status = last_call.response["dagStatus"]
    assert status["state"] == "DAG_SUCCEEDED"
    # The vertices that OrderedWordCount's source defines.
    assert {vertex["key"] for vertex in status["vertexProgress"]} == {"Tokenizer", "Summation", "Sorter"}


def test_to_dict_of_dag_plan_masks_query_options_environment_and_configuration():
    entries = [{"key": "REGION", "value": CANARY}]
    task = {"javaOpts": f"-Dregion={CANARY}", "environmentSetting": entries, "taskModule": "Tokenizer"}
    fields = {
        "dag_info": CANARY,
        "caller_context": {"blob": CANARY},
        "dagConf": {"confKeyValues": entries},
        "vertex": [{"taskConfig": task}],
    }
    plan_type = load_era("v9").type("DAGPlan")
    decoded = str(plan_type.to_dict(plan_type.from_dict(fields)))
    assert "Tokenizer" in decoded
    assert CANARY not in decoded
