# A member of the ring that needs no controller to start it. Copy it to /etc/kubernetes/manifests/shoal.yaml on a
# kubeadm control-plane node. Give it the same controller flags as the other members, or it stands by.
apiVersion: v1
kind: Pod
metadata:
  name: shoal
  namespace: kube-system
  labels:
    app.kubernetes.io/name: shoal
    app.kubernetes.io/component: static
    tier: control-plane
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  priority: 2000001000
  securityContext:
    # kubeadm lets only root read its keys.
    runAsUser: 0
    runAsGroup: 0
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: shoal
      image: registry.example/shoal:0.1.0
      args:
        - run
        - --identity=$(POD_NAME)
        - --kubeconfig=/etc/kubernetes/controller-manager.conf
        - --http-bind=127.0.0.1:10271
        - --use-service-account-credentials=true
        - --controllers=*,bootstrapsigner,tokencleaner
        - --root-ca-file=/etc/kubernetes/pki/ca.crt
        - --service-account-private-key-file=/etc/kubernetes/pki/sa.key
        - --cluster-signing-cert-file=/etc/kubernetes/pki/ca.crt
        - --cluster-signing-key-file=/etc/kubernetes/pki/ca.key
        # If kube-controller-manager has these, copy them with its values:
        # - --allocate-node-cidrs=true
        # - --cluster-cidr=10.244.0.0/16
        # - --service-cluster-ip-range=10.96.0.0/12
      env:
        - name: POD_NAME
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        - {name: SHOAL_LOCK_FILE, value: /dev/shm/shoal.lock}
      ports:
        - {name: grpc, containerPort: 10270}
        - {name: http, containerPort: 10271}
      livenessProbe:
        httpGet: {host: 127.0.0.1, path: /healthz, port: http}
        periodSeconds: 10
        timeoutSeconds: 15
        failureThreshold: 8
      readinessProbe:
        httpGet: {host: 127.0.0.1, path: /readyz, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      resources:
        requests: {cpu: 100m, memory: 128Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: kubeconfig, mountPath: /etc/kubernetes/controller-manager.conf, readOnly: true}
        - {name: ca-crt, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
        - {name: ca-key, mountPath: /etc/kubernetes/pki/ca.key, readOnly: true}
        - {name: sa-key, mountPath: /etc/kubernetes/pki/sa.key, readOnly: true}
  volumes:
    - name: kubeconfig
      hostPath: {path: /etc/kubernetes/controller-manager.conf, type: File}
    # File by file, since the directory also holds etcd's and the API server's keys.
    - name: ca-crt
      hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}
    - name: ca-key
      hostPath: {path: /etc/kubernetes/pki/ca.key, type: File}
    - name: sa-key
      hostPath: {path: /etc/kubernetes/pki/sa.key, type: File}
