apiVersion: v2
name: causeway
description: A Kubernetes service gateway on AF_XDP
type: application
version: 0.1.0
appVersion: 0.1.0
