# Each alert fires for the gateway `bad`, and not for `good`, which stays just within the limits.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="causeway", instance="bad"}', values: 0x30}
      - {series: 'up{job="causeway", instance="good"}', values: 1x28 0 0}
      - {series: 'causeway_healthy{instance="bad"}', values: 0x30}
      - {series: 'causeway_healthy{instance="good"}', values: 1x29 0}
      - {series: 'causeway_interfaces_failed{instance="bad"}', values: 1x30}
      - {series: 'causeway_interfaces_failed{instance="good"}', values: 0x30}
      - {series: 'causeway_unapplied{instance="bad"}', values: 1x30}
      - {series: 'causeway_unapplied{instance="good"}', values: 0x29 1}
      - {series: 'causeway_source_up{instance="bad", source="api-server"}', values: 0x30}
      - {series: 'causeway_source_up{instance="good", source="api-server"}', values: 1x27 0 0 0}
      - {series: 'causeway_config_reload_failed{instance="bad"}', values: 0x30}
      - {series: 'causeway_config_restart_needed{instance="bad"}', values: 2x30}
      - {series: 'causeway_config_reload_failed{instance="good"}', values: 0x25 1x4}
      - {series: 'causeway_flows{instance="bad"}', values: 950x30}
      - {series: 'causeway_flows{instance="good"}', values: 900x30}
      - {series: 'causeway_flows_max{instance="bad"}', values: 1000x30}
      - {series: 'causeway_flows_max{instance="good"}', values: 1000x30}
      - {series: 'causeway_drops_total{instance="bad", reason="snat-exhausted"}', values: 0+60x30}
      - {series: 'causeway_drops_total{instance="good", reason="source-range"}', values: 0+6000x30}
      - {series: 'causeway_kernel_drops_total{instance="bad", interface="wan", reason="ring-full"}', values: 0+600x30}
      - {series: 'causeway_kernel_drops_total{instance="good", interface="wan", reason="ring-full"}', values: 0+6x30}
      - {series: 'causeway_worker_busy_seconds_total{instance="bad", worker="0"}', values: 0+57x30}
      - {series: 'causeway_worker_busy_seconds_total{instance="good", worker="0"}', values: 0+50x30}
      - {series: 'causeway_repairs_total{instance="bad"}', values: 0+1x30}
      - {series: 'causeway_repairs_total{instance="good"}', values: 0x15 1x14}
      - {series: 'causeway_backend_probe_healthy{instance="bad", service_name="shop/web"}', values: 0x30}
      - {series: 'causeway_backend_probe_healthy{instance="good", service_name="shop/web"}', values: 1x30}
      - {series: 'causeway_service_gave_way_total{instance="bad", service_name="shop/web"}', values: 0+6000x30}
      - {series: 'causeway_service_gave_way_total{instance="good", service_name="shop/web"}', values: 0+60x30}
      - {series: 'causeway_connection_log_lost_total{instance="bad"}', values: 0+1x30}
      - {series: 'causeway_connection_log_lost_total{instance="good"}', values: 7x30}
      - {series: 'causeway_peer_in_step{instance="bad", peer="gw-1"}', values: 0x30}
      - {series: 'causeway_peer_in_step{instance="good", peer="gw-1"}', values: 1x30}
      - {series: 'causeway_service_unavailable{instance="bad", service_name="shop/web", reason="no-backend"}', values: 1x30}
      - {series: 'causeway_service_unavailable{instance="good", service_name="shop/web", reason="no-backend"}', values: _x27 1 1 1}
      - {series: 'causeway_service_unavailable{instance="bad", service_name="shop/db", reason="refused"}', values: 1x30}
      - {series: 'causeway_addresses_unannounced{instance="bad"}', values: 1x30}
      - {series: 'causeway_addresses_unannounced{instance="good"}', values: 0x30}
      - {series: 'causeway_snat_ports_used_ratio{instance="bad"}', values: 0.9x30}
      - {series: 'causeway_snat_ports_used_ratio{instance="good"}', values: 0.8x30}
      - {series: 'causeway_change_delay_seconds_bucket{instance="bad", le="15.0"}', values: 0x30}
      - {series: 'causeway_change_delay_seconds_bucket{instance="bad", le="60.0"}', values: 0+1x30}
      - {series: 'causeway_change_delay_seconds_bucket{instance="bad", le="+Inf"}', values: 0+1x30}
      - {series: 'causeway_change_delay_seconds_bucket{instance="good", le="15.0"}', values: 0+2x30}
      - {series: 'causeway_change_delay_seconds_bucket{instance="good", le="+Inf"}', values: 0+3x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="CausewayDown", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayUnhealthy", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayChangeNotApplied", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayInterfaceFailed", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewaySourceDown", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayConfigNotInForce", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayFlowTableFilling", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayDroppingAdmittedTraffic", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayKernelDrops", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayWorkerSaturated", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayRepeatedRepairs", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayConnectionLogLosing", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayPeerBehind", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayBackendFailing", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayServiceUnderPressure", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayServiceHasNoBackend", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayServiceRefused", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayAddressUnannounced", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewaySnatPortsFilling", instance="bad"}', value: 1}
          - {labels: '{alertname="CausewayChangesSlow", instance="bad"}', value: 1}
    alert_rule_test:
      - alertname: CausewayFlowTableFilling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The flow table on bad is 95% full.
              description: Raise `conntrack.maxFlows` and restart.
