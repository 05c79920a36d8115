# The steps of the cluster suite. Each script that it runs on a node reads this first.
set -Eeuo pipefail
shopt -s inherit_errexit
unset BASH_ENV
cd /root
ln -sfn /repo/deploy deploy
export REPOSITORY=localhost/shoal KUBE=/etc/kubernetes
KCM_MANIFEST=$KUBE/manifests/kube-controller-manager.yaml
source /repo/tests/cluster/conformance.sh
source /repo/tests/cluster/operator.sh

# The cluster is gone after a failure, so its state goes into the error.
report() {
  echo "failed: $BASH_COMMAND, in ${FUNCNAME[*]:1}"
  ((BASH_SUBSHELL == 0)) || return 0
  kubectl --request-timeout=10s get nodes,pods -A -o wide || true
  timeout 10 shoal shards || true
  tail -n 10 /var/log/pods/kube-system_shoal-*/shoal/*.log || true
}
trap 'report >&2' ERR

within() { # SECONDS COMMAND...: waits until the command succeeds
  local end=$((SECONDS + $1)) output && shift
  until output=$("$@" 2>&1); do
    ((SECONDS < end)) || { echo "timed out: $*: $output" >&2 && return 1; }
    sleep 0.5
  done
}

prints() { # TEXT COMMAND...
  local found && found=$("${@:2}") && [[ $found == "$1" ]] || { echo "expected '$1', found '${found:-}'" >&2 && return 1; }
}

millis() { echo $((${EPOCHREALTIME/./} / 1000)); }

# ---- What these nodes lack: systemd, a registry, CoreDNS and a current etcd

# A kubelet of another version recreates the static pods. This waits for that, as an operator would.
systemctl() {
  local before && before=$(</run/kubelet.pid) && [[ $* == "restart kubelet" ]]
  kill "$before"
  within 60 eval '[[ $(</run/kubelet.pid) != "$before" ]]'
  within 300 static_pods_are_current
}

static_pods_are_current() {
  local wanted && wanted=$(kubectl get --raw /api/v1/nodes/cp/proxy/pods |
    jq -ce '[.items[].metadata | select(.labels.tier == "control-plane") | .uid] | sort | select(length >= 4)') || return 1
  kubectl -n kube-system get pods -l tier=control-plane -o json | jq -e --argjson wanted "$wanted" \
    '[.items[] | select(.status.containerStatuses[0].ready) | .metadata.annotations["kubernetes.io/config.hash"]] | sort == $wanted'
}

kubeadm() {
  local more=()
  [[ "$1 $2" != "upgrade apply" ]] || more=(--ignore-preflight-errors=all --etcd-upgrade=false --skip-phases=addon/coredns)
  command kubeadm "$@" "${more[@]}"
}

# ---- shoal

adopt() {
  shoal values >values.yaml
  helm install shoal deploy/chart -n kube-system -f values.yaml --set image.repository=$REPOSITORY "$@"
  kubectl -n kube-system rollout status statefulset/shoal --timeout=5m
  in_charge kcm
  shoal takeover --yes
  ring_has 3
}

adopt_with_a_secret() {
  kubectl -n kube-system create secret generic shoal-keys --from-file=$KUBE/pki/{ca.crt,ca.key,sa.key}
  adopt --set keys.hostPath=
}

lease_holder() { kubectl -n kube-system get lease kube-controller-manager -o 'jsonpath={.spec.holderIdentity}'; }
manager() { lease_holder | sed -E 's/^shoal:.*/shoal/; s/^cp[0-9]*_.*/kcm/'; }
in_charge() { within 60 prints "$1" manager; }

workers() { shoal shards -o json | jq 'if .unowned == [] then .members | map(.partitions != []) | if all then length else 0 end else 0 end'; }
ring_has() { within 300 prints "$1" workers; }

roll_shoal() {
  kubectl -n kube-system rollout restart statefulset/shoal
  kubectl -n kube-system rollout status statefulset/shoal --timeout=5m
}

# The IDs of the replicas' processes on this node.
replicas() { pgrep -f "^/usr/bin/shoal run --identity=${1:-}"; }

# A kubelet that may not lower the score, as here, gives its most protected pods 0.
replicas_are_spared_by_the_oom_killer() {
  local pids && pids=$(replicas)
  for pid in $pids; do prints "$(<"/proc/$(pgrep -x kube-apiserver)/oom_score_adj")" cat "/proc/$pid/oom_score_adj"; done
}

api_servers_of() { nsenter -t "$1" -n ss -Htn state established '( dport = 443 or dport = 6443 )' | tr -s ' ' | cut -d' ' -f4 | sort -u; }
replicas_dial_their_own_node() {
  local pids && pids=$(replicas)
  for pid in $pids; do prints "$(hostname -i):6443" api_servers_of "$pid"; done
}

one_replica_on_each_node() {
  kubectl -n kube-system get pods -l app.kubernetes.io/name=shoal -o json | jq -e '[.items[].spec.nodeName] | unique | length == 3'
}

lose_every_replica() {
  # Frozen, none can replace another before all are gone.
  kill -STOP $(replicas)
  kubectl -n kube-system delete pods -l app.kubernetes.io/name=shoal --force --wait=false
  kill -KILL $(replicas) || true
}

shoal_is_gone() {
  prints "" eval "kubectl get leases,pods,secrets,statefulsets,roles,clusterroles -A -o name | { grep shoal || true; }"
}

static_member_has_only_its_keys() { prints "ca.crt ca.key sa.key" eval "ls /proc/$(replicas shoal-cp)/root$KUBE/pki | xargs"; }

static_member_survives_without_kcm() {
  remove_kcm
  kill -KILL "$(replicas shoal-cp)"
  controllers_work
  restore_kcm
}

# ---- kube-controller-manager

kcm_flags() { tr '\0' '\n' <"/proc/$(pgrep -f ^kube-controller-manager)/cmdline" | jq -cRn '[inputs]'; }
kcm_pod_flags() { kubectl -n kube-system get pod kube-controller-manager-cp -o json | jq -c 'select(.status.containerStatuses[0].ready) | .spec.containers[0].command'; }
kcm_matches_its_manifest() {
  [[ -f $KCM_MANIFEST ]] || return 0
  local wanted && wanted=$(kubectl annotate --local -f $KCM_MANIFEST read=once -o json | jq -c '.spec.containers[0].command')
  within 180 prints "$wanted" kcm_flags
  within 180 prints "$wanted" kcm_pod_flags
}

remove_kcm() {
  mv $KCM_MANIFEST kcm.yaml
  within 120 eval '! pgrep -f ^kube-controller-manager'
}
restore_kcm() { mv kcm.yaml $KCM_MANIFEST && kcm_matches_its_manifest; }

kcm_keeps_control_across_a_restart() {
  local before && in_charge kcm && before=$(lease_holder)
  kill -KILL "$(pgrep -f ^kube-controller-manager)"
  within 180 eval '[[ $(lease_holder) =~ ^(cp_|shoal:) && $(lease_holder) != "$before" ]]'
  prints kcm manager
}

control_plane_is_upgraded() {
  local version && version=$(kubeadm version -o short)
  prints "$version" eval "kubectl version -o json | jq -r .serverVersion.gitVersion"
  within 120 prints "$version" kubectl get node cp -o 'jsonpath={.status.nodeInfo.kubeletVersion}'
  kubectl -n kube-system rollout status daemonset/kube-proxy --timeout=3m
  in_charge shoal
}

pods_trust() { # COUNT of CAs
  within 60 prints "$(<$KUBE/pki/ca.crt)" kubectl get configmap kube-root-ca.crt -o 'jsonpath={.data.ca\.crt}'
  prints "$1" grep -c 'BEGIN CERTIFICATE' $KUBE/pki/ca.crt
  ring_has 3
  in_charge shoal
}

# ---- Workloads

# A Job completes, and a new Deployment gets exactly one pod. Both are then collected as garbage.
controllers_work() {
  within 60 kubectl create job probe --image=localhost/busybox:1 -- true
  kubectl create deployment probe --image=localhost/pause:3.10.1
  kubectl wait --for=condition=Complete job/probe --timeout=3m
  kubectl wait --for=condition=Available deployment/probe --timeout=3m
  prints 2 eval "kubectl get pods -o name | grep -c probe"
  kubectl delete job,deployment probe --cascade=foreground --timeout=3m
}

allow_workloads_on_control_planes() { kubectl taint nodes --all node-role.kubernetes.io/control-plane-; }

start_app() {
  kubectl create namespace shop
  kubectl -n shop apply -f /repo/tests/cluster/app.yaml
  kubectl -n shop rollout status deployment/web --timeout=3m
}

roll_app() {
  kubectl -n shop rollout restart deployment/web
  kubectl -n shop rollout status deployment/web --timeout=3m
}

# What a change of manager must neither make, delete nor restart.
app_inventory() {
  kubectl -n shop get pods,replicasets,endpointslices -o custom-columns=:metadata.name,:metadata.uid,:status.containerStatuses[*].restartCount
}

start_traffic() {
  local url && url=http://$(kubectl -n shop get service web -o 'jsonpath={.spec.clusterIP}')/hostname
  within 60 timeout 2 busybox wget -qO- "$url"
  touch sending
  setsid -f bash -c "while [[ -f sending ]]; do
    timeout 10 busybox wget -qO /dev/null $url && echo ok || date +'failed at %T'; sleep 0.1; done" >traffic 2>&1 </dev/null
}

stop_traffic() {
  rm sending
  prints "" sed '/^ok$/d' traffic
  grep -c ok traffic
}

cause_of() { shoal status -n faults -o json | jq -r --arg name "$1" '.problems[] | select(any(.objects[]; .name == $name)) | .cause'; }
has_cause() { local cause && cause=$(cause_of "$1") && [[ $cause == *"$2"* ]] || { echo "$1: ${cause:-}" >&2 && return 1; }; }

# Prints the last status of each kind that the kubelet gave each Deployment's pods.
status_names_real_faults() {
  kubectl create namespace faults >&2
  kubectl -n faults get pods --watch -o json >pods.json &
  kubectl -n faults apply -f /repo/tests/cluster/faults.yaml >&2
  within 180 has_cause crash "container app to stop crashing: it exited with 3"
  within 180 has_cause exit-zero "it exited with 0 (Completed)"
  within 180 has_cause oom "it exited with 137 (OOMKilled)"
  within 180 has_cause init "init container migrate to stop crashing: it exited with 7"
  within 180 has_cause image "The image 127.0.0.1:1/missing:1 cannot be pulled"
  within 180 has_cause secret 'secret "lgoin" not found) (did you mean login?)'
  within 180 has_cause rejected "The kubelet on cp rejects pods (OutOfcpu"
  within 180 has_cause unready "readiness probes"
  within 180 has_cause volume "Secret faults/logn does not exist (did you mean login?)"
  within 60 prints 9 eval 'shoal status -n faults -o json | jq ".problems | length"'
  kill $!
  kubectl delete namespace faults >&2
  within 120 prints "Nothing is stuck." shoal status
  jq -s 'reduce .[] as {metadata: {labels: {$app}}, $status} ({};
    ($status | (.initContainerStatuses // .containerStatuses)[0].state // {} | .waiting.reason // keys[0] // $status.reason) as $state |
    if $state then .[$app][$state] = ($status | {phase, reason, message, conditions, containerStatuses, initContainerStatuses}) else . end) |
    walk(objects |= (del(.ContainerCreating, .PodInitializing, .volumeMounts, .user, .resources, .allocatedResources, .containerID,
      (.conditions[]? | select(.type != "Ready"))) | with_entries(select(.value != null))))' pods.json
}

drain() { kubectl drain "$1" --ignore-daemonsets --timeout=4m; }

drain_moves_the_replica() {
  drain "$1"
  ring_has 3
  prints "" kubectl -n kube-system get pods -l app.kubernetes.io/name=shoal --field-selector "spec.nodeName=$1" -o name
}

node_is() { kubectl wait "--for=condition=Ready=$2" "node/$1" --timeout=5m; }

app_pods_on() { kubectl -n shop get pods --field-selector "spec.nodeName=$1" -o name; }
serving_nodes() { kubectl -n shop get endpointslices -o json | jq -r '.items[].endpoints[] | select(.conditions.ready) | .nodeName'; }
app_leaves() {
  [[ $(app_pods_on "$1") ]]
  node_is "$1" Unknown
  within 120 prints 4 eval "serving_nodes | grep -cvx $1"
  prints "" eval "serving_nodes | sed -n '/^$1\$/p'"
}

node_returns() {
  node_is "$1" True
  within 120 prints "" app_pods_on "$1"
  within 60 prints "" kubectl get node "$1" -o 'jsonpath={.spec.taints}'
}

# ---- Failover. A canary is a ReplicaSet whose pods are never scheduled, so that only the controller is timed.

create_canaries() {
  for name in canary-{1..30}; do
    jq -n --arg name "$name" '{apiVersion: "apps/v1", kind: "ReplicaSet", metadata: {name: $name}, spec: {replicas: 0,
      selector: {matchLabels: {app: $name}}, template: {metadata: {labels: {app: $name}},
      spec: {schedulerName: "none", containers: [{name: "app", image: "none"}]}}}}'
  done | kubectl apply -f - >&2
  kubectl wait '--for=jsonpath={.status.replicas}=0' replicasets --all --timeout=1m >&2
}

canaries_millis() {
  local began && began=$(millis)
  within 60 kubectl scale replicasets --all --replicas=1 --request-timeout=5s
  within 60 prints 30 eval "kubectl get pods -o name --request-timeout=5s | grep -c canary"
  echo $(($(millis) - began))
}

failover_millis() { # REPLICA
  local name began pid
  ring_has 3
  create_canaries
  for name in canary-{1..30} none; do [[ $(shoal locate "rs/$name" -o json | jq -r .owner) != "$1" ]] || break; done
  pid=$(replicas "$1") && began=$(millis)
  kill -KILL "$pid"
  kubectl scale "rs/$name" --replicas=1 >&2
  kubectl wait '--for=jsonpath={.status.replicas}=1' "rs/$name" --timeout=1m >&2
  echo $(($(millis) - began))
  kubectl -n kube-system wait --for=condition=Ready "pod/$1" --timeout=1m >&2
}
