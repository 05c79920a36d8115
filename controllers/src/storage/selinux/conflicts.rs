//! Finds the conflicts, and describes them in KCM's words.

use std::collections::BTreeMap;

use shoal_actors::{Event, Meta, Object};

use super::mounts::Mounts;
use crate::views::pod_claims::Volume;
use crate::views::selinux::SeLinuxLabel;

/// The most settings that a pod is compared with, which keeps the work linear.
const MAX_SETTINGS: usize = 16;

/// The volumes that one pod mounts under several labels.
pub fn within(pod: &Object<Mounts>) -> impl Iterator<Item = (&Meta, Event)> {
    pod.mounts.iter().filter(|mount| mount.labels.len() > 1).map(|mount| {
        let message =
            format!("Volume {:?} is mounted twice with different SELinux labels inside this pod", mount.name);
        (&pod.meta, Event::warning("MultipleSELinuxLabels", message))
    })
}

/// The conflicts over the one disk that `is_it` picks out of a pod's volumes.
pub fn between<'a>(
    pods: &[&'a Object<Mounts>],
    is_it: impl Fn(&Meta, &Volume) -> bool,
) -> Vec<(&'a Meta, Event)> {
    // The pods by their policy, and by the label of their mount option if they have one.
    let mut settings = BTreeMap::<(&str, Option<&SeLinuxLabel>), Vec<&Meta>>::new();
    for pod in pods {
        let mount = pod.mounts.iter().find(|mount| mount.source.iter().any(|it| is_it(&pod.meta, it)));
        if let Some(mount) = mount.filter(|mount| mount.labels.len() <= 1) {
            let label = mount.labels.first().filter(|label| !pod.is_recursive && !label.is_empty());
            let policy = if pod.is_recursive { "Recursive" } else { "MountOption" };
            settings.entry((policy, label)).or_default().push(&pod.meta);
        }
    }
    let text = |label: Option<&SeLinuxLabel>| label.map(SeLinuxLabel::to_string).unwrap_or_default();
    let (none, mut events) = (SeLinuxLabel::default(), Vec::new());
    for (&(policy, own), pods) in &settings {
        for (&(other_policy, other), others) in settings.iter().take(MAX_SETTINGS) {
            for &pod in pods {
                let mut add_event = |reason, property, values: [&str; 2]| {
                    events.push((pod, Event::normal(reason, message(property, values, [pod, others[0]]))));
                };
                if policy != other_policy {
                    add_event("SELinuxChangePolicyConflict", "SELinuxChangePolicy", [policy, other_policy]);
                }
                if own.unwrap_or(&none).conflicts_with(other.unwrap_or(&none)) {
                    add_event("SELinuxLabelConflict", "SELinuxLabel", [&text(own), &text(other)]);
                }
            }
        }
    }
    events
}

fn message(property: &str, [own, other]: [&str; 2], [pod, other_pod]: [&Meta; 2]) -> String {
    // The message reveals nothing about a pod in another namespace.
    let (who, how) = match pod.namespace == other_pod.namespace {
        true => (format!("pod {}", other_pod.name), format!("{property} \"{other}\"")),
        false => ("another pod".into(), format!("a different {property}")),
    };
    format!(
        "{property} \"{own}\" conflicts with {who} that uses the same volume as this pod with {how}. \
         If both pods land on the same node, only one of them may access the volume."
    )
}
