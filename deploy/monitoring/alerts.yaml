# Prometheus rules for replicas that are scraped as job="shoal", as the chart's ServiceMonitor arranges.
groups:
  - name: shoal
    rules:
      - alert: ShoalDown
        expr: absent(up{job="shoal"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No shoal replica answers. Unless a standby has taken over, no controller runs.
      - alert: ShoalPartitionsUnowned
        # A member that is not scraped may hold the rest.
        expr: >-
          sum(shoal_partitions_owned{job="shoal"}) < 256
          and count(shoal_ring_members{job="shoal"}) >= max(shoal_ring_members{job="shoal"})
          and max(shoal_waiting_for_kcm{job="shoal"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Only {{ $value }} of 256 partitions have an owner. See `shoal shards`.
      - alert: ShoalControllersUnserved
        expr: >-
          max(shoal_controllers_unserved{job="shoal"}
          unless on (instance) shoal_standby{job="shoal", reason="LacksControllers"} == 1) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Nobody runs {{ $value }} of the default controllers. `shoal shards` names them.
      - alert: ShoalKubernetesUnknown
        expr: max(shoal_kubernetes_unknown{job="shoal"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The cluster is newer than shoal knows. Upgrade shoal, or run `shoal handback`.
      - alert: ShoalWaitingForKcm
        expr: min(shoal_waiting_for_kcm{job="shoal"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: kube-controller-manager is in charge, and stays so until it is made to hand over.
      - alert: ShoalReplicaNotReady
        expr: up{job="shoal"} == 0 or shoal_ready{job="shoal"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down or cannot work. Its /readyz says why."
      - alert: ShoalGateClosed
        expr: shoal_gate_open{job="shoal"} == 0 and shoal_waiting_for_kcm{job="shoal"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot renew its Lease, so it does no work."
      - alert: ShoalLosingPartitions
        expr: increase(shoal_partition_handovers_total{job="shoal", event="lost"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps missing renewals. Look for CPU throttling or a slow API server."
      - alert: ShoalCacheLagging
        expr: shoal_cache_lag_seconds{job="shoal"} > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot keep its cache of {{ $labels.resource }} current. See `shoal shards`."
      - alert: ShoalFlagsDiffer
        # A rolling change of flags is over sooner.
        expr: shoal_flag_differs{job="shoal"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.member }} has another {{ $labels.flag }} than its peers."
      - alert: ShoalStandingBy
        expr: shoal_standby{job="shoal", reason!~"Drained|WaitingForKcm|OtherFlags"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes no partitions ({{ $labels.reason }}). `shoal shards` says why."
      - alert: ShoalKeysFailing
        expr: sum by (controller) (shoal_keys_failing{job="shoal"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.controller }} fails on {{ $value }} objects. See `shoal keys --failing`."
      - alert: ShoalObjectsStuck
        expr: max(shoal_problems{job="shoal"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Objects in the cluster are stuck, for {{ $value }} causes. `shoal status` lists them."
      - alert: ShoalQueueSlow
        expr: >-
          histogram_quantile(0.9, sum by (name, le) (rate(workqueue_queue_duration_seconds_bucket{job="shoal"}[5m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Changes wait over 30 s in the queue {{ $labels.name }}.
      - alert: ShoalApiErrors
        expr: >-
          sum by (instance) (rate(rest_client_requests_total{job="shoal", code=~"5..|<error>"}[5m]))
          / sum by (instance) (rate(rest_client_requests_total{job="shoal"}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the API requests of {{ $labels.instance }} fail.
      - alert: ShoalUndecodableObjects
        expr: sum(increase(shoal_cache_undecodable_total{job="shoal"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: shoal skips objects that it cannot read. Its log names them.
