# The gateway that the captures in this folder are addressed to.
nodeName: gw-1
manifests: [services.yaml]
clusterCIDRs: [10.42.0.0/16, "fd00:42::/56"]
serviceCIDRs: [10.43.0.0/16, "fd00:43::/112"]

interfaces:
  - {name: wan, scheme: internet-facing}
  - {name: pods, scheme: internal}
  - {name: tun0, scheme: internal}

egress:
  - {from: [10.42.0.0/16], interface: wan}

offline:
  wan: {addresses: [203.0.113.1/24, "2001:db8:1::1/64"], routes: [0.0.0.0/0, "::/0"]}
  pods: {addresses: [10.42.0.1/16, "fd00:42::1/56"]}
  tun0: {addresses: [10.8.0.1/24], mtu: 1400}
