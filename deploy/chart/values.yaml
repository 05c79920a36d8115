# Every object goes into kube-system under the name shoal, whatever the release is called: a cluster has one
# controller manager.

replicas: 3

image:
  # No image is published. Build the Dockerfile, and name your copy here.
  repository: registry.example/shoal
  # The default is the chart's appVersion.
  tag: ""
imagePullSecrets: []

# How ca.crt (the root CA that pods are given), ca.key (signs certificates) and sa.key (signs token Secrets) reach
# the replicas.
keys:
  # A Secret in kube-system with those three entries. No replica starts without it.
  secret: shoal-keys
  # Or a directory on the nodes, such as /etc/kubernetes/pki. The keys then stay out of etcd, but the replicas run as
  # root, without capabilities, since kubeadm lets nobody else read them.
  hostPath: ""
  # Set to false if the CA is external, so that there is no ca.key. Something else must then sign certificate requests.
  signCertificates: true

# As kube-controller-manager's --controllers. The default is kubeadm's.
controllers: "*,bootstrapsigner,tokencleaner"
# Hold kube-controller-manager's Lease, which makes it a standby. Set to false to run some controllers beside it.
leaderElect: true
# More flags for `shoal run`. Copy those of your kube-controller-manager that tune or switch on a controller, such as
# --allocate-node-cidrs=true and --cluster-cidr=10.244.0.0/16.
extraArgs: []
# More environment variables, such as OTEL_EXPORTER_OTLP_ENDPOINT.
extraEnv: []

# There is no limit, since memory grows with the cluster.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
# The keys go wherever a replica does, so keep them off worker nodes.
nodeSelector:
  node-role.kubernetes.io/control-plane: ""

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
