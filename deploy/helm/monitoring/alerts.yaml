# Prometheus alert rules for Causeway. CausewayDown expects the scrape job to be named `causeway`.
# Test them with: promtool test rules deploy/alerts-test.yaml
groups:
  - name: causeway
    rules:
      - alert: CausewayDown
        expr: up{job="causeway"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: dpd on {{ $labels.instance }} does not answer, and new flows are dropped while it is down.
          description: Read its log, and run `dpctl doctor` there.
      - alert: CausewayUnhealthy
        expr: causeway_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The dataplane on {{ $labels.instance }} has a fault.
          description: "`dpctl status` names it."
      - alert: CausewayChangeNotApplied
        expr: causeway_unapplied > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: dpd on {{ $labels.instance }} keeps failing to apply or store a change.
          description: "`dpctl status` names it."
      - alert: CausewayInterfaceFailed
        expr: causeway_interfaces_failed > 0 or causeway_devices_down > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: An interface on {{ $labels.instance }} is not served.
          description: "`dpctl status` gives the reason."
      - alert: CausewaySourceDown
        expr: causeway_source_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot follow {{ $labels.source }}, so its backends are going stale."
          description: "`dpctl status` gives the error."
      - alert: CausewayConfigNotInForce
        expr: causeway_config_reload_failed == 1 or causeway_config_restart_needed > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The config file on {{ $labels.instance }} is not the one in force.
          description: "`dpctl status` gives the error, or the keys that need a restart."
      - alert: CausewayServiceHasNoBackend
        expr: causeway_service_unavailable{reason="no-backend"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service_name }} has a port with no ready backend, so {{ $labels.instance }} rejects its clients."
          description: "`dpctl services {{ $labels.service_name }}` shows the port. Look at the Service's selector and pods."
      - alert: CausewayServiceRefused
        expr: causeway_service_unavailable{reason="refused"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses to serve {{ $labels.service_name }} as it is written."
          description: "`dpctl services {{ $labels.service_name }}` says what to correct."
      - alert: CausewayAddressUnannounced
        expr: causeway_addresses_unannounced > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No gateway answers ARP or NDP for an address that {{ $labels.instance }} serves.
          description: "`dpctl status` names it, and says why."
      - alert: CausewaySnatPortsFilling
        expr: causeway_snat_ports_used_ratio > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A backend has {{ $value | humanizePercentage }} of its SNAT ports on {{ $labels.instance }} in use.
          description: "`dpctl stats` names it. Widen `snat.ports`, or add `snatAddresses` or backends."
      - alert: CausewayChangesSlow
        expr: >-
          histogram_quantile(0.5, rate(causeway_change_delay_seconds_bucket[10m])) > 15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Changes of pods take {{ $value | humanizeDuration }} to come into force on {{ $labels.instance }}.
          description: Look at the API server, the EndpointSlice controller and the machines' clocks.
      - alert: CausewayFlowTableFilling
        expr: causeway_flows / causeway_flows_max > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The flow table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full.
          description: Raise `conntrack.maxFlows` and restart.
      # Refusals by an ACL are left out: they are the gateway doing its job.
      - alert: CausewayDroppingAdmittedTraffic
        expr: >-
          rate(causeway_drops_total{reason=~"table-full|snat-exhausted|no-snat-address|no-route|no-neighbour|host-policy|ring-full"}[5m]) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} drops traffic that it should carry ({{ $labels.reason }})."
          description: "`dpctl trace --drops` shows whose, and `dpctl explain` says what to change."
      - alert: CausewayServiceUnderPressure
        expr: rate(causeway_service_gave_way_total[5m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service_name }} on {{ $labels.instance }} is flooded, or has outgrown its room."
          description: "`dpctl stats` shows what has run out, and `dpctl stats --clients` who has it."
      - alert: CausewayKernelDrops
        expr: rate(causeway_kernel_drops_total[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The kernel on {{ $labels.instance }} loses packets on {{ $labels.interface }} ({{ $labels.reason }}).
          description: The workers are not keeping up; add queues and workers.
      - alert: CausewayWorkerSaturated
        expr: rate(causeway_worker_busy_seconds_total[5m]) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Worker {{ $labels.worker }} on {{ $labels.instance }} is {{ $value | humanizePercentage }} busy.
          description: Add queues and workers, or another gateway.
      - alert: CausewayRepeatedRepairs
        expr: increase(causeway_repairs_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Something on {{ $labels.instance }} keeps removing Causeway's programs or routes.
          description: "`dpctl status` lists the repairs. Beside Calico, leave `attach` at `auto`."
      - alert: CausewayConnectionLogLosing
        expr: increase(causeway_connection_log_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The connection log of {{ $labels.instance }} is losing records.
          description: "`dpctl status` says whether the disk, its reader or the collector is at fault."
      - alert: CausewayPeerBehind
        expr: causeway_peer_in_step == 0 or causeway_peer_lag_seconds > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Peer {{ $labels.peer }} lacks flows of {{ $labels.instance }}, which a failover would break.
          description: "`dpctl status` gives the peer's lag and the last error."
      - alert: CausewayBackendFailing
        expr: causeway_backend_probe_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Backend {{ $labels.backend }} of {{ $labels.service_name }} fails the probes of {{ $labels.instance }}.
          description: "`dpctl services {{ $labels.service_name }}` gives the error."
