# For `promtool test rules`. Each case lists every alert that fires, so the others are shown to be quiet.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: healthy, after one lost Lease
    interval: 1m
    input_series:
      - {series: 'up{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_partitions_owned{job="shoal", instance="a"}', values: 256x30}
      - {series: 'shoal_ring_members{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_waiting_for_kcm{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_gate_open{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_ready{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_controllers_unserved{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_kubernetes_unknown{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_partition_handovers_total{job="shoal", instance="a", event="lost"}', values: 0x4 85x26}
      - {series: 'shoal_keys_failing{job="shoal", instance="a", controller="job-controller"}', values: 0x30}
      - {series: 'workqueue_queue_duration_seconds_bucket{job="shoal", instance="a", name="job", le="16.384"}', values: 0+10x30}
      - {series: 'workqueue_queue_duration_seconds_bucket{job="shoal", instance="a", name="job", le="65.536"}', values: 0+10x30}
      - {series: 'workqueue_queue_duration_seconds_bucket{job="shoal", instance="a", name="job", le="+Inf"}', values: 0+10x30}
      - {series: 'rest_client_requests_total{job="shoal", instance="a", code="200"}', values: 0+10x30}
      - {series: 'rest_client_requests_total{job="shoal", instance="a", code="409"}', values: 0+10x30}
      - {series: 'rest_client_requests_total{job="shoal", instance="a", code="500"}', values: 0x30}
      - {series: 'shoal_cache_undecodable_total{job="shoal", instance="a"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []
  - name: a member that is not scraped holds half
    interval: 1m
    input_series:
      - {series: 'up{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_partitions_owned{job="shoal", instance="a"}', values: 128x30}
      - {series: 'shoal_ring_members{job="shoal", instance="a"}', values: 2x30}
      - {series: 'shoal_waiting_for_kcm{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_gate_open{job="shoal", instance="a"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: []
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="shoal", instance="a"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ShoalDown"}', value: 1}
          - {labels: '{alertname="ShoalReplicaNotReady"}', value: 1}
  - name: KCM leads
    interval: 1m
    input_series:
      - {series: 'up{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_partitions_owned{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_ring_members{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_waiting_for_kcm{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_gate_open{job="shoal", instance="a"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ShoalWaitingForKcm"}', value: 1}
  - name: cut off from the API server
    interval: 1m
    input_series:
      - {series: 'up{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_partitions_owned{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_ring_members{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_waiting_for_kcm{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_gate_open{job="shoal", instance="a"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ShoalPartitionsUnowned"}', value: 1}
          - {labels: '{alertname="ShoalGateClosed"}', value: 1}
  - name: struggling
    interval: 1m
    input_series:
      - {series: 'up{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_partitions_owned{job="shoal", instance="a"}', values: 256x30}
      - {series: 'shoal_ring_members{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_waiting_for_kcm{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_gate_open{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_ready{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_controllers_unserved{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_kubernetes_unknown{job="shoal", instance="a"}', values: 1x30}
      - {series: 'shoal_partition_handovers_total{job="shoal", instance="a", event="lost"}', values: 0+10x30}
      - {series: 'shoal_cache_lag_seconds{job="shoal", instance="a", resource="pods"}', values: 20x30}
      - {series: 'shoal_cache_lag_seconds{job="shoal", instance="a", resource="nodes"}', values: 2x30}
      - {series: 'shoal_flag_differs{job="shoal", instance="a", member="shoal-0", flag="--root-ca-file"}', values: 1x30}
      - {series: 'shoal_flag_differs{job="shoal", instance="a", member="shoal-0", flag="--cluster-cidr"}', values: 0x30}
      - {series: 'shoal_standby{job="shoal", instance="a", reason="Flapping"}', values: 1x30}
      - {series: 'shoal_standby{job="shoal", instance="a", reason="Drained"}', values: 1x30}
      - {series: 'shoal_standby{job="shoal", instance="a", reason="LacksControllers"}', values: 0x30}
      - {series: 'shoal_keys_failing{job="shoal", instance="a", controller="job-controller"}', values: 1x30}
      - {series: 'workqueue_queue_duration_seconds_bucket{job="shoal", instance="a", name="job", le="16.384"}', values: 0x30}
      - {series: 'workqueue_queue_duration_seconds_bucket{job="shoal", instance="a", name="job", le="65.536"}', values: 0+10x30}
      - {series: 'workqueue_queue_duration_seconds_bucket{job="shoal", instance="a", name="job", le="+Inf"}', values: 0+10x30}
      - {series: 'rest_client_requests_total{job="shoal", instance="a", code="200"}', values: 0+10x30}
      - {series: 'rest_client_requests_total{job="shoal", instance="a", code="409"}', values: 0+10x30}
      - {series: 'rest_client_requests_total{job="shoal", instance="a", code="500"}', values: 0+10x30}
      - {series: 'shoal_cache_undecodable_total{job="shoal", instance="a"}', values: 0+10x30}
      - {series: 'shoal_problems{job="shoal", instance="a"}', values: 0x30}
      - {series: 'shoal_problems{job="shoal", instance="b"}', values: 2x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ShoalReplicaNotReady"}', value: 1}
          - {labels: '{alertname="ShoalControllersUnserved"}', value: 1}
          - {labels: '{alertname="ShoalKubernetesUnknown"}', value: 1}
          - {labels: '{alertname="ShoalLosingPartitions"}', value: 1}
          - {labels: '{alertname="ShoalCacheLagging"}', value: 1}
          - {labels: '{alertname="ShoalFlagsDiffer"}', value: 1}
          - {labels: '{alertname="ShoalStandingBy"}', value: 1}
          - {labels: '{alertname="ShoalKeysFailing"}', value: 1}
          - {labels: '{alertname="ShoalObjectsStuck"}', value: 1}
          - {labels: '{alertname="ShoalQueueSlow"}', value: 1}
          - {labels: '{alertname="ShoalApiErrors"}', value: 1}
          - {labels: '{alertname="ShoalUndecodableObjects"}', value: 1}
