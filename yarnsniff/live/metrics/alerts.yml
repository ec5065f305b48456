# Prometheus alerting rules for `yarnsniff live --metrics`.
# A finding's alert stays active for ten minutes after its last occurrence.
groups:
  - name: yarnsniff-findings
    rules:
      - alert: YarnNodeLost
        expr: time() - yarnsniff_last_finding_timestamp_seconds{finding="node-lost"} < 600
        labels: {severity: critical}
        annotations:
          summary: A NodeManager stopped sending heartbeats, or was declared LOST.
      - alert: YarnNodeUnhealthy
        expr: time() - yarnsniff_last_finding_timestamp_seconds{finding="node-unhealthy"} < 600
        labels: {severity: critical}
        annotations:
          summary: A NodeManager reports that it is unhealthy.
      - alert: YarnNodeRejected
        expr: time() - yarnsniff_last_finding_timestamp_seconds{finding="node-refused"} < 600
        labels: {severity: critical}
        annotations:
          summary: The ResourceManager rejected a NodeManager.
      - alert: YarnServerUnavailable
        expr: time() - yarnsniff_last_finding_timestamp_seconds{finding=~"server-down|no-response|server-busy"} < 600
        labels: {severity: critical}
        annotations:
          summary: "An RPC server is not serving calls: {{ $labels.finding }}."
      - alert: YarnCriticalFinding
        expr: >-
          time() - yarnsniff_last_finding_timestamp_seconds{severity="critical",
          finding!~"node-lost|node-unhealthy|node-refused|server-down|no-response|server-busy"} < 600
        annotations:
          summary: "yarnsniff reports {{ $labels.finding }}."
  - name: yarnsniff-health
    rules:
      - alert: YarnsniffDroppingPackets
        expr: rate(yarnsniff_kernel_dropped_packets_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The kernel drops packets, so counts are too low. Narrow --filter or raise --buffer.
      - alert: YarnsniffStalled
        expr: time() - yarnsniff_last_update_timestamp_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: yarnsniff is not processing packets. Its output may be blocked.
