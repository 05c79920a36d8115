# The steps that run `examples/database`, whose program is in the image shoal:database.

install_the_operator() {
  kubectl create namespace database-system
  kubectl label namespace database-system pod-security.kubernetes.io/enforce=restricted
  within 60 kubectl get serviceaccount default
  kubectl run printer --image=$REPOSITORY:database --restart=Never -- manifests --image=$REPOSITORY:database
  kubectl wait '--for=jsonpath={.status.phase}=Succeeded' pod/printer --timeout=2m
  kubectl logs printer | kubectl apply -f -
  kubectl -n database-system rollout status deployment/database --timeout=3m
}

# In the old version, a creation takes all three webhooks.
create_database() { # NAME [FLAG...]
  kubectl create -f - "${@:2}" <<<"{\"apiVersion\": \"example.com/v1alpha1\", \"kind\": \"Database\",
    \"metadata\": {\"name\": \"$1\"}, \"spec\": {\"servers\": 0, \"disk\": \"1Gi\"}}"
}

operator_answers_through_a_rollout() {
  local old calls=0
  create_database before
  kubectl wait --for=condition=Ready database/before --timeout=1m
  old=$(kubectl -n database-system get pods -o name)
  kubectl -n database-system rollout restart deployment/database
  while [[ -n $(kubectl -n database-system get --ignore-not-found -o name $old) ]]; do
    prints mysql:8.4 create_database probe --dry-run=server -o 'jsonpath={.spec.image}'
    calls=$((calls + 1))
  done
  ((calls > 20))
  create_database after
  kubectl wait --for=condition=Ready database/after --timeout=1m
  kubectl delete databases --all --timeout=1m
}
