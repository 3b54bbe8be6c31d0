# A public web site, in both families.
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: web}
spec:
  type: LoadBalancer
  clusterIPs: [10.43.0.80, "fd00:43::80"]
  ports: [{name: http, port: 80, nodePort: 30080}]
status:
  loadBalancer:
    ingress: [{ip: 203.0.113.80}, {ip: "2001:db8:1::80"}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: shop, name: web-4, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: http, port: 8080}]
endpoints: [{addresses: [10.42.1.11]}, {addresses: [10.42.1.12]}, {addresses: [10.42.1.13]}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: shop, name: web-6, labels: {kubernetes.io/service-name: web}}
addressType: IPv6
ports: [{name: http, port: 8080}]
endpoints: [{addresses: ["fd00:42::11"]}, {addresses: ["fd00:42::12"]}]
---
# Open to one office.
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: admin}
spec:
  type: LoadBalancer
  clusterIP: 10.43.0.43
  loadBalancerSourceRanges: [192.0.2.0/24]
  ports: [{name: https, port: 443}]
status:
  loadBalancer:
    ingress: [{ip: 203.0.113.43}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: shop, name: admin, labels: {kubernetes.io/service-name: admin}}
addressType: IPv4
ports: [{name: https, port: 8443}]
endpoints: [{addresses: [10.42.2.11]}]
---
# Reached from the VPN.
apiVersion: v1
kind: Service
metadata: {namespace: kube-system, name: dns}
spec:
  clusterIP: 10.43.0.10
  ports: [{name: dns, port: 53, protocol: UDP}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: kube-system, name: dns, labels: {kubernetes.io/service-name: dns}}
addressType: IPv4
ports: [{name: dns, port: 53, protocol: UDP}]
endpoints: [{addresses: [10.42.3.11]}, {addresses: [10.42.3.12]}]
---
# Has no backend.
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: checkout}
spec:
  clusterIP: 10.43.0.99
  ports: [{port: 80}]
