# The gateway of scripts/demo.
manifests: [services.yaml]
clusterCIDRs: [10.42.0.0/16]
serviceCIDRs: [10.43.0.0/16]
interfaces:
  - {name: wan, scheme: internet-facing}
  - {name: pods, scheme: internal}
  - {name: "tun*", scheme: internal}
conntrack: {maxFlows: 65536}
stateDir: state
