use serde_json::{Value, json};

use super::*;
use crate::testing::object;

fn pod(namespace: &str, name: &str, context: Value) -> Arc<Object<Mounts>> {
    object(json!({
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "securityContext": context,
            "containers": [{"volumeMounts": [{"name": "data", "mountPath": "/"}]}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}],
        },
    }))
}

fn level(level: &str) -> Value {
    json!({"seLinuxOptions": {"level": level}})
}

#[test]
fn a_pod_learns_nothing_of_another_namespace() {
    let pods = [pod("a", "mine", level("s0:c1")), pod("b", "theirs", level("s0:c2"))];
    let events = conflicts::between(&[&pods[0], &pods[1]], |_, _| true);
    let messages: Vec<_> =
        events.iter().filter(|(pod, _)| pod.name == "mine").map(|(_, it)| it.message()).collect();
    let [message] = messages[..] else { panic!("{events:?}") };
    assert!(
        message.contains("s0:c1") && !message.contains("theirs") && !message.contains("s0:c2"),
        "{message}"
    );
}

#[test]
fn many_pods_with_many_labels_get_a_bounded_number_of_events() {
    let pods: Vec<_> =
        (0..1000).map(|at| pod("a", &format!("p-{at}"), level(&format!("s0:c{at}")))).collect();
    let events = conflicts::between(&Vec::from_iter(pods.iter().map(Arc::as_ref)), |_, _| true);
    assert_eq!(events.len(), 1000 * 16 - 16);
}
