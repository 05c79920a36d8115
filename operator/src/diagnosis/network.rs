//! Services, their endpoints, and the Ingresses that lead to them.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

use shoal_actors::inspect::InspectedObject;
use shoal_actors::{Key, Labels, Namespace, Selector};
use shoal_proto::v1::Health::{Held, Stuck, Unknown, Waiting};

use super::cluster::{GroupKind, POD, Presence, keys};
use super::fields::{IngressBackend, PortReference, ServicePort};
use super::{Cluster, Diagnosis, Examined, LONG_OVERDUE, count, near_miss};

const SERVICE: GroupKind = ("", "Service");
const SLICE: GroupKind = ("discovery.k8s.io", "EndpointSlice");
const SERVICE_NAME: &str = "kubernetes.io/service-name";
const NO_BACKEND: &str = "has no backend";
const WORKLOADS: [GroupKind; 5] = [
    ("apps", "Deployment"),
    ("apps", "StatefulSet"),
    ("apps", "DaemonSet"),
    ("apps", "ReplicaSet"),
    ("", "ReplicationController"),
];

/// The labels that the pods of a namespace have, or would have.
pub struct NamespaceLabels {
    /// Each workload, with the labels of its template.
    templates: Vec<(Key, Labels)>,
    all: Vec<Labels>,
}

pub fn service(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (kind, meta) = (object.spec.r#type.as_str(), object.meta());
    diagnosis.note(format!("Its type is {kind}."));
    match object.plain_selector() {
        _ if kind == "ExternalName" || object.is_terminating() => return,
        Some(selector) => selected_backends(object, &selector, cluster, diagnosis),
        None if meta.namespace == "default" && meta.name == "kubernetes" => {
            diagnosis.note("It leads to the API server.")
        }
        None => {
            match has_ready_endpoint(object, cluster) {
                Some(true) => diagnosis.note("It has no selector, and someone else gives it endpoints."),
                Some(false) => {
                    diagnosis.set_state(NO_BACKEND);
                    diagnosis.wait(Stuck, "a selector, or an EndpointSlice with a ready address; without either it has no backend");
                }
                None => diagnosis.unknown("It has no selector, and this ring cannot see its EndpointSlices."),
            }
        }
    }
    if kind == "LoadBalancer" && object.status.load_balancer.ingress.is_empty() {
        let class = Some(&object.spec.load_balancer_class).filter(|it| !it.is_empty());
        let balancer =
            class.map_or("load balancer".into(), |class| format!("load balancer of class {class}"));
        diagnosis
            .wait(
                cluster.health_after(meta.created, LONG_OVERDUE),
                format!("a {balancer} to give it an address"),
            )
            .shared(format!("No {balancer} gives Services an address"))
            .detailed_by(&["SyncLoadBalancerFailed", "AllocationFailed"]);
    }
}

fn selected_backends(service: &Examined, selector: &Selector, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let (namespace, labels) = (&service.meta().namespace, describe(selector.required()));
    let Some(pods) = cluster.select(POD, namespace, selector) else {
        return diagnosis.unknown(format!(
            "This ring cannot see pods, so it cannot tell whether any has the labels {labels}."
        ));
    };
    diagnosis.note(format!("Its selector {labels} matches {}.", count(pods.len(), "pod")));
    // Decoding is most of the cost, so this stops at the first pods that serve every port.
    let (mut unserved, mut unknown) =
        (Vec::from_iter(&service.spec.ports), Vec::from_iter(&service.spec.ports));
    let (mut unready, mut port_names, mut has_backend) = (Vec::new(), BTreeSet::new(), false);
    for pod in pods.iter().filter(|it| !it.meta().is_terminating()).cloned().map(Examined::from) {
        if !pod.has_fields {
            return diagnosis.unknown(
                "This ring sees only the metadata of pods, so it cannot tell whether any is ready.",
            );
        }
        if ["Succeeded", "Failed"].contains(&pod.status.phase.as_str()) {
            continue;
        }
        unknown.retain(|port| !has_port(&pod, port));
        port_names.extend(pod.ports().map(|port| port.name.clone()));
        if pod.is_ready() || service.spec.publish_not_ready_addresses && pod.status.phase == "Running" {
            has_backend = true;
            unserved.retain(|port| !has_port(&pod, port));
        } else {
            unready.push(pod.key());
        }
        if has_backend && unserved.is_empty() {
            if has_ready_endpoint(service, cluster) == Some(false) {
                diagnosis.wait(Waiting, "its EndpointSlices to show its ready pods");
            }
            return;
        }
    }
    let has_some = has_backend && unserved.len() < service.spec.ports.len();
    let numbers = Vec::from_iter(unserved.iter().map(|it| it.port.to_string())).join(", ");
    diagnosis.set_state(if has_some { format!("{NO_BACKEND} on port {numbers}") } else { NO_BACKEND.into() });
    if !has_backend && unready.is_empty() {
        return missing_pods(service, selector, &pods, cluster, diagnosis);
    }
    for ServicePort { port, target_port, protocol, .. } in &unknown {
        let PortReference::Name(name) = target_port else { continue };
        let hint = near_miss::hint(near_miss::nearest(name, port_names.iter().map(String::as_str)));
        let what = format!(
            "a pod with a {protocol} port named {name}{hint}; until then its port {port} has no backend"
        );
        diagnosis.wait(Stuck, what);
    }
    if !has_backend || unserved.len() > unknown.len() {
        diagnosis.wait(Waiting, "one of its pods to be ready").on(unready);
    }
}

fn has_port(pod: &Examined, port: &ServicePort) -> bool {
    // A container can listen on a number that it does not declare.
    let PortReference::Name(name) = &port.target_port else { return true };
    pod.ports().any(|it| it.name == *name && it.protocol == port.protocol)
}

/// A Service whose selector matches no pod but those that have `ended` or are ending.
fn missing_pods(
    service: &Examined,
    selector: &Selector,
    ended: &[InspectedObject],
    cluster: &Cluster,
    diagnosis: &mut Diagnosis,
) {
    let (namespace, labels) = (&service.meta().namespace, describe(selector.required()));
    let known = namespace_labels(namespace, cluster);
    let makers = known.templates.iter().filter(|(_, labels)| selector.matches(labels));
    let makers = Vec::from_iter(makers.map(|(key, _)| key.clone()));
    makers.iter().for_each(|key| diagnosis.relate(key.clone()));
    let is_at_zero = |key: &Key| match cluster.get(key) {
        Presence::Found(it) if key.kind == "DaemonSet" => it.status.desired_number_scheduled == 0,
        Presence::Found(it) => it.spec.replicas == 0,
        _ => false,
    };
    match makers.first() {
        Some(first) if makers.iter().all(is_at_zero) => {
            diagnosis.wait(Held, format!("{first} to want a pod"))
        }
        Some(first) => diagnosis.wait(Waiting, format!("a pod of {first}")).on(makers),
        None if ended.is_empty() => {
            let hint = selector_hint(selector, namespace, cluster);
            diagnosis.wait(
                Stuck,
                format!("a pod with the labels {labels}{hint}; there is none, so it has no backend"),
            )
        }
        None => diagnosis
            .wait(Stuck, format!("a pod with the labels {labels}; all have ended, so it has no backend"))
            .on(keys(ended.iter().filter(|it| !it.meta().is_terminating()))),
    };
}

/// Offers the selector that differs from this one by a slip in one label, and matches some pod or template.
pub fn selector_hint(selector: &Selector, namespace: &Namespace, cluster: &Cluster) -> String {
    let known = namespace_labels(namespace, cluster);
    let corrected = known.all.iter().find_map(|labels| {
        let mut unmatched = selector.required().filter(|(key, value)| labels.get(key) != Some(value));
        let (key, value) = unmatched.next().filter(|_| unmatched.next().is_none())?;
        let meant = match labels.get(key) {
            Some(actual) => (key, near_miss::nearest(value, [actual])?),
            None => {
                (near_miss::nearest(key, labels.iter().filter(|it| it.1 == value).map(|it| it.0))?, value)
            }
        };
        Some(describe(selector.required().map(|pair| if pair.0 == key { meant } else { pair })))
    });
    near_miss::hint(corrected)
}

fn namespace_labels(namespace: &Namespace, cluster: &Cluster) -> Rc<NamespaceLabels> {
    let collect = || {
        let workloads = WORKLOADS.into_iter().flat_map(|kind| cluster.list(kind, namespace));
        let is_part_of_deployment =
            |it: &InspectedObject| it.meta().controller().is_some_and(|owner| owner.kind == "Deployment");
        let workloads = workloads.filter(|it| !is_part_of_deployment(it)).map(Examined::from);
        let templates =
            Vec::from_iter(workloads.map(|it| (it.key(), it.spec.template.metadata.labels.clone())));
        let of_pods = cluster.list(POD, namespace).into_iter().map(|pod| pod.meta().labels.clone());
        let (mut seen, all) = (HashSet::new(), templates.iter().map(|it| it.1.clone()).chain(of_pods));
        let all = all.filter(|labels| seen.insert(labels.clone())).collect();
        Rc::new(NamespaceLabels { templates, all })
    };
    cluster.labels.borrow_mut().entry(namespace.clone()).or_insert_with(collect).clone()
}

fn describe<'a>(labels: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    Vec::from_iter(labels.map(|(key, value)| format!("{key}={value}"))).join(",")
}

/// `None` if its EndpointSlices cannot be seen.
fn has_ready_endpoint(service: &Examined, cluster: &Cluster) -> Option<bool> {
    let selector = Labels::from_iter([(SERVICE_NAME, service.meta().name.as_str())]).into();
    for slice in cluster.select(SLICE, &service.meta().namespace, &selector)?.into_iter().map(Examined::from)
    {
        if !slice.has_fields || slice.ready_addresses() > 0 {
            return slice.has_fields.then_some(true);
        }
    }
    Some(false)
}

/// An Endpoints object, or one EndpointSlice.
pub fn endpoints(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let meta = object.meta();
    let is_slice = meta.resource.kind() == SLICE.1;
    let name = if is_slice { meta.labels.get(SERVICE_NAME).unwrap_or_default() } else { &meta.name };
    let service = object.sibling(SERVICE, name);
    if object.ready_addresses() > 0 {
        return diagnosis.note(format!("It has {}.", count(object.ready_addresses(), "ready endpoint")));
    }
    match cluster.assess(&service) {
        Some(it) if is_slice && it.health < Waiting => {
            diagnosis.note(format!("It has no ready endpoint, which {service} does not depend on."))
        }
        Some(_) => {
            diagnosis.set_state(NO_BACKEND);
            diagnosis.wait(Waiting, format!("{service} to have a backend")).on([service.clone()]);
            diagnosis.relate(service);
        }
        None => diagnosis.unknown("It has no ready endpoint, and no Service is known to use it."),
    }
}

pub fn ingress(object: &Examined, cluster: &Cluster, diagnosis: &mut Diagnosis) {
    let paths = object.spec.rules.iter().flat_map(|rule| {
        rule.http.paths.iter().map(|path| (format!("{}{}", rule.host, path.path), &path.backend))
    });
    let routes =
        object.spec.default_backend.iter().map(|it| ("its default route".to_owned(), it)).chain(paths);
    let mut seen = HashSet::new();
    for (route, backend) in routes
        .filter(|(_, it)| seen.insert((&it.service.name, &it.service.port.name, it.service.port.number)))
    {
        let waits_before = diagnosis.waits.len();
        route_backend(object, &route, backend, cluster, diagnosis);
        if diagnosis.waits.len() > waits_before && diagnosis.state.is_none() {
            diagnosis.set_state(format!("{NO_BACKEND} for {route}"));
        }
    }
    if object.status.load_balancer.ingress.is_empty() {
        diagnosis.note("No ingress controller has given it an address.");
    }
}

fn route_backend(
    ingress: &Examined,
    route: &str,
    backend: &IngressBackend,
    cluster: &Cluster,
    diagnosis: &mut Diagnosis,
) {
    let (key, wanted) = (ingress.sibling(SERVICE, &backend.service.name), &backend.service.port);
    let service = match cluster.get(&key) {
        Presence::Missing if !key.name.is_empty() => {
            let hint = cluster.namesake_hint(&key);
            diagnosis
                .wait(Stuck, format!("{key}, which does not exist{hint}; without it {route} has no backend"));
            return;
        }
        Presence::Found(service) if service.has_fields => service,
        _ => return diagnosis.unknown(format!("This ring cannot see the backend of {route}.")),
    };
    diagnosis.note(format!("It sends {route} to {key}."));
    diagnosis.relate(key.clone());
    let ports = &service.spec.ports;
    let is_wanted = |it: &ServicePort| {
        if wanted.name.is_empty() { it.port == wanted.number } else { it.name == wanted.name }
    };
    let Some(port) = ports.iter().find(|it| is_wanted(it)) else {
        let name = if wanted.name.is_empty() { wanted.number.to_string() } else { wanted.name.clone() };
        let offered =
            Vec::from_iter(ports.iter().map(|it| format!("{} {}", it.port, it.name).trim().to_owned()));
        // What an ExternalName Service says about ports binds nobody.
        if service.spec.r#type != "ExternalName" {
            let what = format!(
                "a port {name} in {key}, which has only {}; without it {route} has no backend",
                offered.join(", ")
            );
            diagnosis.wait(Stuck, what);
        }
        return;
    };
    let Some(assessment) = cluster.assess(&key) else { return };
    let lacking = assessment.state.as_deref().and_then(|state| state.strip_prefix(NO_BACKEND));
    if lacking.is_some_and(|ports| {
        ports.is_empty() || ports.split([' ', ',']).any(|it| it == port.port.to_string())
    }) {
        diagnosis.wait(Waiting, format!("{key} to have a backend")).on([key]);
    } else if assessment.health == Unknown {
        diagnosis.unknown(format!("Whether {key} has a backend is unknown."));
    }
}
