# For `promtool test rules`. Each alert fires for the sick daemon, in time, and not for the well one.
rule_files:
  - ../../deploy/monitoring/alerts.yml

tests:
  - name: CacheproxyDown
    interval: 1m
    input_series:
      - series: 'up{job="cacheproxy", instance="sick"}'
        values: 1x9 0x30
      - series: 'up{job="cacheproxy", instance="well"}'
        values: 1x12 0 1x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyDown", alertstate="firing", severity="critical", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyReadsFailing
    interval: 1m
    input_series:
      - series: 'cacheproxy_read_errors_total{job="cacheproxy", instance="sick", code="origin_timeout"}'
        values: 0+3x40
      - series: 'cacheproxy_read_errors_total{job="cacheproxy", instance="well", code="not_found"}'
        values: 0+300x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyReadsFailing", alertstate="firing", severity="critical", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyDiskUnhealthy
    interval: 1m
    input_series:
      - series: 'cacheproxy_disk_healthy{job="cacheproxy", instance="sick"}'
        values: 1x9 0x30
      - series: 'cacheproxy_disk_healthy{job="cacheproxy", instance="well"}'
        values: 1x12 0x3 1x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 16m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyDiskUnhealthy", alertstate="firing", severity="warning", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyDamagedBlocks
    interval: 1m
    input_series:
      - series: 'cacheproxy_damaged_blocks_total{job="cacheproxy", instance="sick"}'
        values: 0x9 1x30
      - series: 'cacheproxy_damaged_blocks_total{job="cacheproxy", instance="well"}'
        values: 4x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyDamagedBlocks", alertstate="firing", severity="warning", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyOriginErrors
    interval: 1m
    input_series:
      - series: 'cacheproxy_origin_requests_total{job="cacheproxy", instance="sick", store="s3", operation="get"}'
        values: 0+100x40
      - series: 'cacheproxy_origin_errors_total{job="cacheproxy", instance="sick", store="s3", code="origin_throttled"}'
        values: 0+6x40
      - series: 'cacheproxy_origin_requests_total{job="cacheproxy", instance="well", store="s3", operation="get"}'
        values: 0+100x40
      - series: 'cacheproxy_origin_errors_total{job="cacheproxy", instance="well", store="s3", code="origin_throttled"}'
        values: 0+4x40
      - series: 'cacheproxy_origin_errors_total{job="cacheproxy", instance="well", store="s3", code="not_found"}'
        values: 0+50x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 13m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyOriginErrors", alertstate="firing", severity="warning", job="cacheproxy", instance="sick", store="s3"}'
            value: 1

  - name: CacheproxyReadersWaiting
    interval: 1m
    input_series:
      - series: 'cacheproxy_waiting_seconds_total{job="cacheproxy", instance="sick"}'
        values: 0+30x40
      - series: 'cacheproxy_waiting_seconds_total{job="cacheproxy", instance="well"}'
        values: 0+6x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 22m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyReadersWaiting", alertstate="firing", severity="warning", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyPrefetchFailing
    interval: 1m
    input_series:
      - series: 'cacheproxy_manifest_failed_entries{job="cacheproxy", instance="sick"}'
        values: 2x40
      - series: 'cacheproxy_manifest_failed_entries{job="cacheproxy", instance="well"}'
        values: 0x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyPrefetchFailing", alertstate="firing", severity="warning", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyCpuBound
    interval: 1m
    input_series:
      - series: 'process_cpu_seconds_total{job="cacheproxy", instance="sick"}'
        values: 0+59x40
      - series: 'cacheproxy_build_info{job="cacheproxy", instance="sick"}'
        values: 1x40
      - series: 'process_cpu_seconds_total{job="cacheproxy", instance="well"}'
        values: 0+40x40
      - series: 'cacheproxy_build_info{job="cacheproxy", instance="well"}'
        values: 1x40
      - series: 'process_cpu_seconds_total{job="cacheproxy", instance="another-program"}'
        values: 0+59x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 22m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyCpuBound", alertstate="firing", severity="warning", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyOutOfConnections
    interval: 1m
    input_series:
      - series: 'cacheproxy_client_connections_refused_total{job="cacheproxy", instance="sick"}'
        values: 0x9 5x30
      - series: 'cacheproxy_client_connections_refused_total{job="cacheproxy", instance="well"}'
        values: 5x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyOutOfConnections", alertstate="firing", severity="warning", job="cacheproxy", instance="sick"}'
            value: 1

  - name: CacheproxyRequestsRefused
    interval: 1m
    input_series:
      - series: 'cacheproxy_refused_requests_total{job="cacheproxy", instance="sick", guard="token"}'
        values: 0x9 50x30
      - series: 'cacheproxy_refused_requests_total{job="cacheproxy", instance="well", guard="token"}'
        values: 0x9 2x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyRequestsRefused", alertstate="firing", severity="warning", job="cacheproxy", instance="sick", guard="token"}'
            value: 1

  - name: CacheproxyPeersUnavailable
    interval: 1m
    input_series:
      - series: 'cacheproxy_peers{job="cacheproxy", instance="sick", state="down"}'
        values: 1x30
      - series: 'cacheproxy_peers{job="cacheproxy", instance="well", state="down"}'
        values: 0x9 1x3 0x20
      - series: 'cacheproxy_peers{job="cacheproxy", instance="well", state="up"}'
        values: 3x30
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 12m
        exp_samples:
          - labels: 'ALERTS{alertname="CacheproxyPeersUnavailable", alertstate="firing", severity="warning", job="cacheproxy", instance="sick"}'
            value: 1
