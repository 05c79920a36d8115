# Every object goes into kube-system under the name shoal, whatever the release is called: a cluster has one
# controller manager.

replicas: 3

image:
  # No image is published. Build the Dockerfile, and name your copy here.
  repository: registry.example/shoal
  # The default is the chart's appVersion.
  tag: ""
  # Such as sha256:0123…. It pins the image, whatever the tag names later.
  digest: ""
imagePullSecrets: []

# How kube-controller-manager's keys reach the replicas. `shoal values` sets these for a cluster.
keys:
  # A Secret in kube-system with the files below. No replica starts without it.
  secret: shoal-keys
  # Or a directory on the nodes, such as /etc/kubernetes/pki. The keys then stay out of etcd, but the replicas run as
  # root, without capabilities, since kubeadm lets nobody else read them.
  hostPath: ""
  # Set to false if the CA is external, so that there is no signing key. Something else must then sign certificate requests.
  signCertificates: true
  # The entries of the Secret, or the paths below hostPath.
  files:
    # The CAs that pods are given. It may be a bundle, if signingCert is another file.
    rootCa: ca.crt
    # The one CA that signs certificate requests, and its key.
    signingCert: ca.crt
    signingKey: ca.key
    # It signs the tokens in ServiceAccount Secrets.
    serviceAccountKey: sa.key

# As kube-controller-manager's --controllers. The default is kubeadm's.
controllers: "*,bootstrapsigner,tokencleaner"
# Hold kube-controller-manager's Lease, which makes it a standby. Set to false to run some controllers beside it.
leaderElect: true
# More flags for `shoal run`. Copy those of your kube-controller-manager that tune or switch on a controller, such as
# --allocate-node-cidrs=true and --cluster-cidr=10.244.0.0/16.
extraArgs: []
# More environment variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
extraEnv: []
# More volumes, and where to mount them, for the files that extraArgs names.
extraVolumes: []
extraVolumeMounts: []
# Each replica tries the API server at this port of its own node first, and else the Service `kubernetes`. With 0, or
# with --server in extraArgs, it does not.
localApiServerPort: 6443

# There is no limit, since memory grows with the cluster.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
# The keys go wherever a replica does, so keep them off worker nodes.
nodeSelector:
  node-role.kubernetes.io/control-plane: ""
# These add to the tolerations without which a replica could not stand in for kube-controller-manager.
tolerations: []
affinity: {}
# An evicted replica may start again on the node that is being drained, and goes on running there as
# kube-controller-manager does. Without this the budget blocks the drain of a lone control plane. With several, set it to
# false, so that a drain moves the replica.
runOnCordonedNodes: true
# It is kube-controller-manager's class. With any other, a replica is among the first that the OOM killer picks.
priorityClassName: system-node-critical
# For a cluster whose pod network needs a controller manager to start. Each replica then needs a node of its own, and no
# NetworkPolicy applies to it.
hostNetwork: false
podAnnotations: {}

podDisruptionBudget:
  enabled: true
  # A number, or a percentage.
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Who may reach the gRPC port besides the replicas. Add an ipBlock for the nodes of static members.
  peers: []
  # Who may read /metrics.
  scrapers:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring

# Needs the Prometheus operator.
serviceMonitor:
  enabled: false
  labels: {}

# Scales on CPU, with `replicas` as the minimum. Needs metrics-server.
autoscaling:
  enabled: false
  maxReplicas: 6
