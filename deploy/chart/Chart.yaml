apiVersion: v2
name: ullage
description: Finds the unused capacity in a Kubernetes cluster, and fills it safely
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.33.0-0"
