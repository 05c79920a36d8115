# A member of the ring that needs no controller to start it. Copy it to /etc/kubernetes/manifests/shoal.yaml on a
# kubeadm control-plane node. Give it the same controller flags as the other members: the ring serves only the
# controllers that all of them run.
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
        - {name: pki, mountPath: /etc/kubernetes/pki, readOnly: true}
  volumes:
    - name: kubeconfig
      hostPath: {path: /etc/kubernetes/controller-manager.conf, type: File}
    - name: pki
      hostPath: {path: /etc/kubernetes/pki, type: Directory}
