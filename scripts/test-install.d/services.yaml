# The Service of scripts/test-install.
apiVersion: v1
kind: Service
metadata: {name: echo}
spec:
  clusterIP: 10.43.0.80
  ports: [{name: echo, port: 7}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: echo-1
  labels: {kubernetes.io/service-name: echo}
addressType: IPv4
ports: [{name: echo, port: 8080}]
endpoints: [{addresses: [10.42.0.11]}]
