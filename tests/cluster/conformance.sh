# The eight scenarios after Kubernetes' conformance tests that need real containers. The others are in tests/conformance.

conformance() { # DELAY: seconds by which each of the client's calls is late
  local delay=$1 scenario namespace pids=()
  for scenario in {controller,replica_set}_serves_each_replica controller_{starts_and_stops,scales} \
    service_{follows_its_pods,has_a_pod_for_each_port,has_one_port_for_two_protocols} job_outlives_restarts; do
    namespace=${scenario//_/-}
    {
      k create namespace "$namespace"
      within 60 k get serviceaccount/default configmap/kube-root-ca.crt
      $scenario
      k delete namespace "$namespace" --timeout=3m
    } &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
}

k() { sleep "$delay" && kubectl -n "$namespace" "$@"; }
create() { jq -n "$@" | k create -f -; }

server() { # PORT [PORT_NAME]: the spec of a pod that answers with its name, over HTTP and UDP
  jq -n --argjson port "$1" --arg name "${2:-main}" '{terminationGracePeriodSeconds: 1, containers: [{name: "server",
    image: "localhost/busybox:1", ports: [{name: $name, containerPort: $port}],
    command: ["sh", "-c", "httpd -p \($port) -h /etc && socat UDP-RECVFROM:\($port),fork SYSTEM:\"read line; hostname\""]}]}'
}

create_pod() { # NAME PORT [PORT_NAME]
  create --arg name "$1" --argjson spec "$(server "${@:2}")" '{apiVersion: "v1", kind: "Pod",
    metadata: {name: $name, labels: {app: "server"}}, spec: $spec}'
}

create_replicated() { # KIND REPLICAS
  create --arg kind "$1" --argjson replicas "$2" --argjson spec "$(server 80)" '{app: "server"} as $labels |
    {apiVersion: "apps/v1", kind: $kind, metadata: {name: "server"}, spec: {replicas: $replicas,
      selector: {matchLabels: $labels}, template: {metadata: {labels: $labels}, spec: $spec}}} |
    if $kind == "ReplicaSet" then . else .apiVersion = "v1" | .spec.selector = $labels end'
}

create_service() { # PORTS; sets `address`
  create "{apiVersion: \"v1\", kind: \"Service\", metadata: {name: \"server\"}, spec: {selector: {app: \"server\"}, ports: $1}}"
  address=$(k get service server -o 'jsonpath={.spec.clusterIP}')
}

# There are exactly so many pods, and each answers with its name through the API server's proxy.
replicas_answer() {
  local pods pod && pods=$(k get pods -o 'jsonpath={.items[*].metadata.name}') && prints "$1" wc -w <<<"$pods" || return 1
  for pod in $pods; do prints "$pod" k get --raw "/api/v1/namespaces/$namespace/pods/$pod/proxy/hostname" || return 1; done
}

# Endpoints and EndpointSlices list exactly these, each as POD:PORT/PROTOCOL.
endpoints_are() {
  within 180 prints "$*" listed 'endpoints/server' '.subsets[]? | {pod: .addresses[]?, port: .ports[]}'
  within 180 prints "$*" listed 'endpointslices' '.items[] | {pod: .endpoints[]?, port: .ports[]?} | select(.pod.conditions.ready)'
}
listed() { k get "$1" -o json | jq -r "[$2"' | "\(.pod.targetRef.name):\(.port.port)/\(.port.protocol)"] | sort | join(" ")'; }

over_tcp() { timeout 2 busybox wget -qO- "http://$address:$1/hostname"; }
over_udp() { echo name | socat -t 1 - "UDP:$address:$1"; }
silent() { [[ -z $("$@" 2>/dev/null || true) ]]; }

controller_serves_each_replica() { create_replicated ReplicationController 1; within 180 replicas_answer 1; }
replica_set_serves_each_replica() { create_replicated ReplicaSet 1; within 180 replicas_answer 1; }

controller_starts_and_stops() {
  create_replicated ReplicationController 2
  within 180 replicas_answer 2
  k delete rc server --force --grace-period=0
  within 60 replicas_answer 0
}

controller_scales() {
  create_replicated ReplicationController 2
  within 180 replicas_answer 2
  for count in 1 2; do
    k scale rc server --replicas=$count --timeout=5m
    within 180 replicas_answer $count
  done
}

service_follows_its_pods() {
  create_service '[{port: 80}]'; endpoints_are
  create_pod first 80; endpoints_are first:80/TCP; within 120 prints first over_tcp 80
  create_pod second 80; endpoints_are first:80/TCP second:80/TCP; within 120 prints second over_tcp 80
  k delete pod first; endpoints_are second:80/TCP; within 120 prints second over_tcp 80
  k delete pod second; endpoints_are
}

service_has_a_pod_for_each_port() {
  create_service '[{name: "a", port: 80, targetPort: "a"}, {name: "b", port: 81, targetPort: "b"}]'; endpoints_are
  create_pod first 100 a; endpoints_are first:100/TCP
  create_pod second 101 b; endpoints_are first:100/TCP second:101/TCP
  within 120 prints first over_tcp 80; within 120 prints second over_tcp 81
  k delete pod first; endpoints_are second:101/TCP
  k delete pod second; endpoints_are
}

service_has_one_port_for_two_protocols() {
  local tcp='{"name": "tcp", "port": 80, "protocol": "TCP"}' udp='{"name": "udp", "port": 80, "protocol": "UDP"}'
  create_service "[$tcp, $udp]"
  create_pod only 80; endpoints_are only:80/TCP only:80/UDP
  within 30 prints only over_tcp 80; within 30 prints only over_udp 80
  k patch service server --type=merge -p "{\"spec\": {\"ports\": [$tcp]}}"; endpoints_are only:80/TCP
  within 30 prints only over_tcp 80; within 30 silent over_udp 80
  k patch service server --type=merge -p "{\"spec\": {\"ports\": [$udp]}}"; endpoints_are only:80/UDP
  within 30 prints only over_udp 80; within 30 silent over_tcp 80
}

# Each container fails once and is restarted in place, and the Job still completes.
job_outlives_restarts() {
  create '{apiVersion: "batch/v1", kind: "Job", metadata: {name: "flaky"}, spec: {parallelism: 2, completions: 4, template: {spec: {
    restartPolicy: "OnFailure", volumes: [{name: "data", emptyDir: {}}], containers: [{name: "task", image: "localhost/busybox:1",
    volumeMounts: [{name: "data", mountPath: "/data"}], command: ["sh", "-c", "test -f /data/ran || ! touch /data/ran"]}]}}}}'
  k wait --for=condition=Complete job/flaky --timeout=5m
  prints 4 k get job flaky -o 'jsonpath={.status.succeeded}'
  prints "1 1 1 1" k get pods -o 'jsonpath={.items[*].status.containerStatuses[0].restartCount}'
}
