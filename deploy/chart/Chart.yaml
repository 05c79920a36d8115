apiVersion: v2
name: shoal
description: A replacement for kube-controller-manager in which every replica works
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
