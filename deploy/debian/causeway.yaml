# Causeway's config. `dpctl init` prints one that suits this machine, and `dpd --check` validates it.
# dpd reloads this file when it changes. /usr/share/doc/causeway/configuration.md lists every key.

# Where Services come from: an API server, files of Service and EndpointSlice objects, or both.
kubeconfig: /etc/causeway/kubeconfig
# manifests: [services/]

# The pods' ranges, if the Nodes' podCIDRs and the CNI's routes do not show them.
# clusterCIDRs: [10.42.0.0/16]

# The ranges that ClusterIPs come from. Kubernetes 1.33 and later tell dpd themselves.
# serviceCIDRs: [10.43.0.0/16]

# The interfaces that clients arrive on. dpd does not start until one is listed.
# ClusterIPs, node ports and internal Services answer only through `internal` ones.
# interfaces:
#   - {name: eth0, scheme: internet-facing}
#   - {name: eth1, scheme: internal}
#   - {name: "tun*", scheme: internal}

# Groups of clients, for the annotation `causeway/zones`.
# zones:
#   vpn: {interfaces: [tun0]}

# Who may use node ports. The default is the cluster's own network.
# nodePorts: {sourceRanges: [192.168.50.0/24]}

# The addresses that Services may take as external IPs, in place of the host's own.
# externalIPs: {allow: [192.0.2.0/24]}

# Outbound masquerade.
# egress:
#   - {from: [10.42.0.0/16], interface: eth0}

# How many connections there may be. Their memory is taken at the start.
# conntrack: {maxFlows: 1048576}

# kube-proxy listens on the same two ports. Change them to run beside it.
# healthzBindAddress: 0.0.0.0:10256
# metricsBindAddress: 127.0.0.1:10249
