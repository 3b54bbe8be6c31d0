# The Service of scripts/demo: public for one office, and open to the VPN under its ClusterIP.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: LoadBalancer
  clusterIP: 10.43.0.80
  ports:
    - {name: http, port: 80}
  loadBalancerSourceRanges: [198.51.100.0/24]
status:
  loadBalancer:
    ingress: [{ip: 192.0.2.80}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels: {kubernetes.io/service-name: web}
addressType: IPv4
ports:
  - {name: http, port: 8080}
endpoints:
  - addresses: [10.42.0.11]
  - addresses: [10.42.0.12]
  - addresses: [10.42.0.13]
