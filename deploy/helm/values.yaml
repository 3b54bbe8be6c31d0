image:
  # Required: where you pushed the image that the Containerfile builds.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required: the API server's own address or name. The gateway serves the `kubernetes` ClusterIP, so it cannot start by it.
apiServer:
  host: ""
  port: 6443

# dpd's config, as in docs/configuration.md. `interfaces` is required. The chart sets `nodeName`, `kubeconfig` and
# `manifests`, and derives the RBAC rules, the mounts and the probes from the rest.
config:
  interfaces: []
  stateDir: /run/causeway
  dataDir: /var/lib/causeway
  healthzBindAddress: 0.0.0.0:10256
  fleet:
    lease:
      # The namespace defaults to the release's.
      name: causeway
      # Longer than dpd's default, so that the addresses stay while a pod is replaced. Failover takes this long too.
      duration: 15s

# Services and EndpointSlices to serve beside the cluster's, even while the API server is down.
manifests: []

# The pods run on the nodes that have the label causeway/gateway=true, and any further labels here.
nodeSelector:
  causeway/gateway: "true"
tolerations:
  - operator: Exists
# Empty: the chart makes a class of its own, with the highest priority that is not the system's. Where the cluster admits
# `system-node-critical` in this namespace, that also keeps the kubelet from evicting the pod.
priorityClassName: ""
# A CPU limit would stall the workers in mid-burst.
resources:
  requests: {cpu: 500m, memory: 256Mi}
podAnnotations: {}

monitoring:
  # These two are for the Prometheus Operator. The first needs a `config.metricsBindAddress` that is not on loopback.
  podMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # Further labels for the three, such as those that your Prometheus selects by.
  labels: {}

# Required with `config.fleet.replication`, whose `keyFile` the chart sets: a Secret with the fleet's key under `key`.
fleetKeySecret: ""

# For a runtime or a security module that denies the pod what its capabilities allow.
privileged: false

# Former gateway nodes, on each of which a Job runs `dpd --cleanup`.
cleanupNodes: []
