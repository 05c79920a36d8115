apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - hpa.yaml
patches:
  - target: {kind: StatefulSet, name: shoal}
    patch: '[{"op": "remove", "path": "/spec/replicas"}]'
