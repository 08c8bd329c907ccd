groups:
  - name: cacheproxy
    rules:
      - alert: CacheproxyDown
        expr: up{job="cacheproxy"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer.
          description: Its clients fail until it is back. Read its log.

      - alert: CacheproxyReadsFailing
        expr: |
          sum by (job, instance) (rate(cacheproxy_read_errors_total{code=~"origin_.*|integrity|no_credentials|internal"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Reads keep failing.
          description: Retries did not help. cacheproxy doctor URL checks the credentials and the bucket.

      - alert: CacheproxyDiskUnhealthy
        expr: cacheproxy_disk_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The cache's disk is full or failing.
          description: Reads go to the origin. Free some space, or replace the disk.

      - alert: CacheproxyDamagedBlocks
        expr: increase(cacheproxy_damaged_blocks_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Cached blocks failed their checksum.
          description: They were fetched again. Unless the machine lost power, check the disk.

      - alert: CacheproxyOriginErrors
        expr: |
          sum by (job, instance, store) (rate(cacheproxy_origin_errors_total{code=~"origin_.*|integrity"}[5m]))
          / sum by (job, instance, store) (rate(cacheproxy_origin_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests to the origin fail.
          description: If the store is throttling, lower --prefetch-requests.

      - alert: CacheproxyReadersWaiting
        expr: rate(cacheproxy_waiting_seconds_total[5m]) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Readers are waiting on data.
          description: Post a manifest, or find the bottleneck with cacheproxy doctor URL.

      - alert: CacheproxyPrefetchFailing
        expr: cacheproxy_manifest_failed_entries > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A manifest names objects that cannot be fetched.
          description: cacheproxy status shows the job.

      - alert: CacheproxyCpuBound
        expr: rate(process_cpu_seconds_total[5m]) > 0.9 and on (job, instance) cacheproxy_build_info
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The daemon is using a whole core.
          description: It may be what limits the readers. Read in batches, or raise --fill-workers.

      - alert: CacheproxyOutOfConnections
        expr: increase(cacheproxy_client_connections_refused_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Clients were turned away for lack of connections.
          description: Raise the daemon's limit on open files.

      - alert: CacheproxyRequestsRefused
        expr: increase(cacheproxy_refused_requests_total[10m]) > 10
        labels: {severity: warning}
        annotations:
          summary: A guard keeps refusing requests.
          description: A client is set up wrongly, or someone is probing. The log has the address.

      - alert: CacheproxyPeersUnavailable
        expr: sum by (job, instance) (cacheproxy_peers{state=~"slow|down"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The daemon does without some of its peers.
          description: Their share comes from the origin again. cacheproxy status gives the cause.
