//! The incidents that `shoal status` must find, each in a namespace of its own, and how each is mended.

use serde_json::{Value, json};
use shoal_harness::{daemon_set, deployment, pod_template, stateful_set};
use shoal_sandbox::annotations::{EXIT_CODE, READY};

use crate::policy::autoscaler::{autoscaler, cpu};

/// A ready node without a kubelet, whose pods are given the statuses that a real kubelet reported.
pub const REPLAY_NODE: &str = "replay";
pub const DEAD_NODE: &str = "dead";
pub const DRAINED_NODE: &str = "drained";
/// The labels, on pods of [`REPLAY_NODE`], that name a status in `kubelet-statuses.json`.
pub const REPLAYED: [&str; 2] = ["fault", "state"];

pub struct Incident {
    pub namespace: &'static str,
    pub objects: Vec<Value>,
    /// The arguments of `kubectl` commands that set it off, once the objects exist.
    pub triggers: Vec<String>,
    /// Parts of its cause.
    pub cause: Vec<&'static str>,
    /// What is listed under that, each as `Kind name`.
    pub listed: Vec<String>,
    /// The arguments of `kubectl` commands that mend it. It has none if a kubelet that comes back does that.
    pub cures: Vec<String>,
}

fn incident(
    namespace: &'static str,
    objects: &[Value],
    cause: &[&'static str],
    listed: &[&str],
    cures: &[&str],
) -> Incident {
    let owned = |texts: &[&str]| texts.iter().map(ToString::to_string).collect();
    let (objects, cause) = (objects.to_vec(), cause.to_vec());
    Incident { namespace, objects, triggers: Vec::new(), cause, listed: owned(listed), cures: owned(cures) }
}

pub fn object(api_version: &str, kind: &str, name: &str, mut json: Value) -> Value {
    (json["apiVersion"], json["kind"], json["metadata"]["name"]) =
        (api_version.into(), kind.into(), name.into());
    json
}

/// `object`, with `value` at a path of field names and indexes.
pub fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    let place = path.split(' ').fold(&mut object, |json, step| match step.parse::<usize>() {
        Ok(index) => &mut json[index],
        Err(_) => &mut json[step],
    });
    *place = value.into();
    object
}

fn web() -> Value {
    serving("web")
}

/// A Deployment of one pod, which has a port `http` and asks for 100m of CPU.
pub fn serving(name: &str) -> Value {
    let named = with(
        deployment(name, 1),
        "spec template spec containers 0 ports",
        json!([{"name": "http", "containerPort": 80}]),
    );
    with(named, "spec template spec containers 0 resources", json!({"requests": {"cpu": "100m"}}))
}

fn web_with(field: &str, value: impl Into<Value>) -> Value {
    with(web(), &format!("spec template spec {field}"), value)
}

pub fn service(name: &str, app: &str, port: &str) -> Value {
    object(
        "v1",
        "Service",
        name,
        json!({"spec": {"selector": {"app": app}, "ports": [{"port": 80, "targetPort": port}]}}),
    )
}

pub fn ingress(service: &str) -> Value {
    let backend = json!({"service": {"name": service, "port": {"number": 80}}});
    object("networking.k8s.io/v1", "Ingress", "front", json!({"spec": {"defaultBackend": backend}}))
}

pub fn job(name: &str) -> Value {
    let template = with(pod_template(name), "spec restartPolicy", "Never");
    object("batch/v1", "Job", name, json!({"spec": {"backoffLimit": 0, "template": template}}))
}

pub fn cron_job(name: &str, schedule: &str) -> Value {
    object(
        "batch/v1",
        "CronJob",
        name,
        json!({"spec": {"schedule": schedule, "jobTemplate": {"spec": job(name)["spec"]}}}),
    )
}

pub fn scaler(target: &str, most: u32) -> Value {
    let scaler =
        object("autoscaling/v2", "HorizontalPodAutoscaler", target, autoscaler(target, target, &[cpu(50)]));
    with(scaler, "spec maxReplicas", most)
}

pub fn budget(app: &str) -> Value {
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": app}}});
    object("policy/v1", "PodDisruptionBudget", app, json!({"spec": spec}))
}

pub fn claim(name: &str, class: &str) -> Value {
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    object("v1", "PersistentVolumeClaim", name, json!({"spec": spec}))
}

fn patch(object: &str, path: &str, value: impl Into<Value>) -> String {
    format!("patch {object} --type=merge -p={}", with(json!({}), path, value))
}

const WEB: &[&str] = &["Deployment web"];

/// The API server refuses their pods, for what the test has set up in their namespaces beforehand.
fn refusals() -> Vec<Incident> {
    let mut guarded = Vec::from_iter((0..37).map(|index| deployment(&format!("app-{index}"), 1)));
    guarded.extend([stateful_set("db", 1), daemon_set("agent"), job("once")]);
    let name =
        |it: &Value| format!("{} {}", it["kind"].as_str().unwrap_or_default(), shoal_harness::name(it));
    let webhook =
        ["webhook pods.policy.example of ValidatingWebhookConfiguration policy cannot be called", "refused"];
    let builder = object("v1", "ServiceAccount", "builder", json!({}));
    vec![
        Incident {
            listed: guarded.iter().map(name).collect(),
            ..incident("webhook", &guarded, &webhook, &[], &["delete validatingwebhookconfiguration policy"])
        },
        incident(
            "quota",
            &[web(), service("web", "web", "http")],
            &["ResourceQuota quota/compute has no room", "pods=0"],
            &["Deployment web", "Service web"],
            &["delete quota compute"],
        ),
        incident(
            "limits",
            &[web()],
            &["ResourceQuota limits/compute", "must specify limits.cpu"],
            WEB,
            &["delete quota compute"],
        ),
        incident(
            "security",
            &[web()],
            &["violates PodSecurity"],
            WEB,
            &["label ns security pod-security.kubernetes.io/enforce-"],
        ),
        incident(
            "account",
            &[builder, web_with("serviceAccountName", "biulder")],
            &[r#""biulder" not found (did you mean builder?)"#],
            WEB,
            &["create serviceaccount biulder"],
        ),
    ]
}

fn network() -> Vec<Incident> {
    let select = patch("service web", "spec selector app", "web");
    let manual = with(service("web", "", "http"), "spec selector", Value::Null);
    let retarget = patch("service web", "spec ports", json!([{"port": 80, "targetPort": "http"}]));
    let reroute = patch("ingress front", "spec defaultBackend service name", "web");
    vec![
        incident(
            "port",
            &[web(), service("web", "web", "htpp")],
            &["htpp (did you mean http?)", "no backend"],
            &["Service web"],
            &[&retarget],
        ),
        incident(
            "selector",
            &[web(), service("web", "wbe", "http"), ingress("web")],
            &["app=wbe (did you mean app=web?)", "no backend"],
            &["Ingress front", "Service web"],
            &[&select],
        ),
        incident(
            "manual",
            &[web(), manual],
            &["a selector, or an EndpointSlice", "no backend"],
            &["Service web"],
            &[&select],
        ),
        incident(
            "route",
            &[web(), service("web", "web", "http"), ingress("wbe")],
            &["Service route/wbe, which does not exist (did you mean web?)"],
            &["Ingress front"],
            &[&reroute],
        ),
    ]
}

fn batch_and_scaling() -> Vec<Incident> {
    let (cron, hpa) = (&["CronJob report"], &["HorizontalPodAutoscaler web"]);
    let hasty = with(cron_job("report", "0 3 1 1 *"), "spec startingDeadlineSeconds", 0);
    let failing = with(job("once"), "spec template metadata annotations", json!({EXIT_CODE: "3"}));
    let reschedule = patch("cronjob report", "spec schedule", "0 0 28 2 *");
    let allow_time = patch("cronjob report", "spec startingDeadlineSeconds", 60);
    vec![
        incident(
            "never",
            &[cron_job("report", "0 0 30 2 *")],
            &["can never start", "0 0 30 2 *"],
            cron,
            &[&reschedule],
        ),
        incident("hasty", &[hasty], &["can never start", "startingDeadlineSeconds"], cron, &[&allow_time]),
        incident(
            "failed",
            &[failing],
            &["why it failed: container app exited with 3"],
            &["Job once"],
            &["delete job once"],
        ),
        incident(
            "busy",
            &[web(), scaler("web", 1)],
            &["at its maximum of 1"],
            hpa,
            &[&patch("hpa web", "spec maxReplicas", 2)],
        ),
        incident(
            "blind",
            &[deployment("web", 1), scaler("web", 3)],
            &["missing request for cpu in container app"],
            hpa,
            &["set resources deploy web --requests=cpu=100m"],
        ),
        incident(
            "aimless",
            &[web(), scaler("wbe", 3)],
            &["Deployment aimless/wbe", "did you mean web?"],
            &["HorizontalPodAutoscaler wbe"],
            &["delete hpa wbe"],
        ),
    ]
}

fn placement() -> Vec<Incident> {
    let template = json!([{"metadata": {"name": "data"}, "spec": claim("", "fsat")["spec"]}]);
    let mounting =
        web_with("volumes", json!([{"name": "data", "persistentVolumeClaim": {"claimName": "dtaa"}}]));
    let unready = with(web(), "spec template metadata annotations", json!({READY: "false"}));
    let remove = |field: &str| patch("deploy web", &format!("spec template {field}"), Value::Null);
    vec![
        incident(
            "class",
            &[with(stateful_set("db", 1), "spec volumeClaimTemplates", template)],
            &["StorageClass fsat does not exist (did you mean fast?)"],
            &["PersistentVolumeClaim data-db-0", "StatefulSet db"],
            &["delete statefulset db", "delete pvc data-db-0 --wait=false"],
        ),
        incident(
            "claim",
            &[claim("data", "fast"), mounting],
            &["claim/dtaa does not exist (did you mean data?)"],
            WEB,
            &[&remove("spec volumes")],
        ),
        incident(
            "nowhere",
            &[web_with("nodeSelector", json!({"gpu": "yes"}))],
            &["No node fits", "selector"],
            WEB,
            &[&remove("spec nodeSelector")],
        ),
        incident(
            "deadline",
            &[with(unready, "spec progressDeadlineSeconds", 1)],
            &["deadline/web waits for its readiness"],
            WEB,
            &[&remove("metadata annotations")],
        ),
        incident(
            "outage",
            &[web_with("nodeName", DEAD_NODE)],
            &["Node dead is not ready", "disk is gone"],
            &["Deployment web", "Node dead"],
            &[],
        ),
        Incident {
            triggers: vec![format!("cordon {DRAINED_NODE}")],
            ..incident(
                "drain",
                &[web_with("nodeName", DRAINED_NODE), budget("web")],
                &[
                    "PodDisruptionBudget drain/web blocks a drain",
                    "needs 1 healthy pod, and has 1",
                    "it keeps web-",
                ],
                &["Node drained"],
                &[&patch("pdb web", "spec minAvailable", 0)],
            )
        },
    ]
}

fn deletions() -> Vec<Incident> {
    let kept = |finalizer: &str| {
        [object("v1", "ConfigMap", "kept", json!({"metadata": {"finalizers": [finalizer]}}))]
    };
    let release = patch("configmap kept", "metadata finalizers", Value::Null);
    vec![
        Incident {
            triggers: vec!["delete configmap kept --wait=false".into()],
            ..incident(
                "finalizer",
                &kept("a.example/keep"),
                &["finalizer a.example/keep"],
                &["ConfigMap kept"],
                &[&release],
            )
        },
        Incident {
            triggers: vec!["delete namespace ending --wait=false".into()],
            ..incident(
                "ending",
                &kept("b.example/keep"),
                &["finalizer b.example/keep"],
                &["ConfigMap kept", "Namespace ending"],
                &[&release],
            )
        },
    ]
}

fn containers() -> Vec<Incident> {
    let faults = [
        (
            "crashing",
            "crash",
            "CrashLoopBackOff",
            "crashing/web waits for container app to stop crashing: it exited with 3",
        ),
        (
            "crashed",
            "crash",
            "terminated",
            "crashed/web waits for container app to stop crashing: it exited with 3",
        ),
        ("ends", "exit-zero", "terminated", "it exited with 0 (Completed)"),
        ("oom", "oom", "terminated", "it exited with 137 (OOMKilled)"),
        ("init", "init", "terminated", "init container migrate to stop crashing: it exited with 7"),
        ("image", "image", "ImagePullBackOff", "The image 127.0.0.1:1/missing:1 cannot be pulled"),
        (
            "secret",
            "secret",
            "CreateContainerConfigError",
            r#"secret "lgoin" not found) (did you mean login?)"#,
        ),
        ("rejected", "rejected", "OutOfcpu", "The kubelet on replay rejects pods (OutOfcpu"),
        ("unready", "unready", "running", "unready/web waits for its readiness probes"),
    ];
    let replayed = faults.into_iter().map(|(namespace, fault, state, cause)| {
        let labels = json!({"app": "web", REPLAYED[0]: fault, REPLAYED[1]: state});
        let mut web = with(web_with("nodeName", REPLAY_NODE), "spec template metadata labels", labels);
        if fault == "init" {
            web = with(
                web,
                "spec template spec initContainers",
                json!([{"name": "migrate", "image": "a.example/a:1"}]),
            );
        }
        // A simulated kubelet does not take over a pod in these states.
        incident(
            namespace,
            &[object("v1", "Secret", "login", json!({})), web],
            &[cause],
            WEB,
            &["rollout restart deploy web"],
        )
    });
    replayed.collect()
}

pub fn all() -> Vec<Incident> {
    [refusals, network, batch_and_scaling, placement, deletions, containers]
        .iter()
        .flat_map(|list| list())
        .collect()
}
