//! The first line of an explanation: how the object is doing, and the likeliest cause of any trouble.

use shoal_proto::v1::{Explanation, Health, Key};

use crate::admin::to_wire;
use crate::diagnosis::{Cluster, some_of};

/// What the caches say about the root of a tree. `shoal status` goes by the same, so the two name one cause.
pub struct CachedVerdict {
    health: Health,
    /// Completes "It".
    state: Option<String>,
    /// The object at the end of its waits, and what that waits for.
    cause: Option<(Key, String)>,
}

impl CachedVerdict {
    pub fn of(key: &shoal_actors::Key, cluster: &Cluster) -> Option<Self> {
        let assessment = cluster.assess(key)?;
        let cause = assessment.causes.first().map(|cause| (to_wire(&cause.object), cause.what.clone()));
        Some(Self { health: assessment.health, state: assessment.state.clone(), cause })
    }

    /// Its health, unless the live object shows that the caches are behind.
    fn agreed<'a>(this: Option<&'a Self>, root: &Explanation) -> Option<&'a Self> {
        this.filter(|it| match root.health() {
            own if own >= Health::Waiting => it.health >= own,
            own => it.health == own,
        })
    }
}

fn is(object: &Explanation, kind: &str) -> bool {
    object.key.as_ref().is_some_and(|key| key.kind == kind)
}

/// The worst health in a tree.
pub fn overall(object: &Explanation) -> Health {
    // Failed pods of a Job that has completed no longer matter.
    let is_done = is(object, "Job") && object.health() == Health::Healthy;
    let children = object.children.iter().filter(|_| !is_done).map(overall);
    children.filter(|it| *it >= Health::Waiting).fold(object.health(), Health::max)
}

/// The deepest object whose health is as bad as that of the whole tree.
fn deepest(object: &Explanation) -> &Explanation {
    let health = overall(object);
    object.children.iter().find(|child| overall(child) == health).map_or(object, deepest)
}

fn find<'a>(object: &'a Explanation, key: &Key) -> Option<&'a Explanation> {
    let below = || object.children.iter().find_map(|child| find(child, key));
    (object.key.as_ref() == Some(key)).then_some(object).or_else(below)
}

/// The health of the whole, and the line that says so.
pub fn verdict(root: &Explanation, cached: Option<&CachedVerdict>) -> (Health, String) {
    let key = |it: &Explanation| it.key.clone().unwrap_or_default();
    let (name, cached) = (key(root), CachedVerdict::agreed(cached, root));
    // The tree is cut to a size, and the cause may lie beyond it.
    let health = overall(root).max(cached.map_or(Health::Healthy, |it| it.health));
    let state = cached.and_then(|it| it.state.as_ref()).map(|it| format!(", and {it}")).unwrap_or_default();
    let first_seen = root.sees.first().map_or("", String::as_str);
    let standing = match health {
        Health::Healthy => return (health, format!("{name} is healthy{state}.")),
        Health::Absent => {
            return (
                health,
                format!("{name} {}", first_seen.strip_prefix("It ").unwrap_or("does not exist.")),
            );
        }
        Health::Unknown | Health::Unspecified => {
            return (health, format!("The health of {name} is unknown. {first_seen}"));
        }
        Health::Waiting => "has not settled",
        Health::Held => "is on hold",
        Health::Stuck => "is stuck",
    };
    let (blamed, what) = match cached.filter(|it| it.health == health).and_then(|it| it.cause.clone()) {
        Some((blamed, what)) => {
            // The tree has the same words, and adds what Events say.
            let detailed =
                find(root, &blamed).and_then(|it| it.waits_for.iter().find(|it| it.starts_with(&what)));
            (blamed, detailed.cloned().unwrap_or(what))
        }
        None => {
            (key(deepest(root)), deepest(root).waits_for.first().map_or("something".into(), Clone::clone))
        }
    };
    let what = what.trim_end_matches('.');
    let line = match root.health() {
        _ if blamed == name => format!("{name} {standing}{state}: it waits for {what}."),
        Health::Healthy if is(root, "Namespace") => {
            let troubled = root.children.iter().filter(|it| overall(it) == health).map(key);
            let names = some_of(&Vec::from_iter(troubled));
            format!("Something in {name} {standing}: {names}. {blamed} waits for {what}.")
        }
        Health::Healthy => format!("{name} is healthy{state}, but {blamed} {standing}: it waits for {what}."),
        _ => format!("{name} {standing}{state}: {blamed} waits for {what}."),
    };
    (health, line)
}

#[cfg(test)]
mod tests {
    use shoal_proto::v1::Health::*;

    use super::*;

    fn key(kind: &str) -> Key {
        Key::new("", kind, "shop", "web")
    }

    fn node(kind: &str, health: Health, children: Vec<Explanation>) -> Explanation {
        let waits_for = vec![format!("{kind}'s cure")];
        Explanation {
            key: Some(key(kind)),
            health: health.into(),
            waits_for,
            children,
            ..Explanation::default()
        }
    }

    #[test]
    fn without_the_caches_it_blames_the_deepest_of_the_worst() {
        let pod = |health| vec![node("Quota", Absent, vec![]), node("Pod", health, vec![])];
        for (tree, expected) in [
            (node("Set", Stuck, pod(Stuck)), "Set shop/web is stuck: Pod shop/web waits for Pod's cure."),
            (node("Set", Stuck, pod(Waiting)), "Set shop/web is stuck: it waits for Set's cure."),
            (
                node("Set", Healthy, pod(Held)),
                "Set shop/web is healthy, but Pod shop/web is on hold: it waits for Pod's cure.",
            ),
            (node("Set", Healthy, pod(Healthy)), "Set shop/web is healthy."),
            (node("Set", Unknown, pod(Healthy)), "The health of Set shop/web is unknown. "),
            (node("Job", Healthy, pod(Stuck)), "Job shop/web is healthy."),
            (node("Set", Absent, vec![]), "Set shop/web does not exist."),
        ] {
            assert_eq!(verdict(&tree, None).1, expected);
        }
    }

    #[test]
    fn the_caches_name_the_cause_unless_they_are_behind() {
        let cause = Some((key("Pod"), "Pod's".to_owned()));
        let cached = CachedVerdict { health: Stuck, state: Some("has no backend".into()), cause };
        for (tree, expected) in [
            (
                node("Set", Waiting, vec![node("Pod", Waiting, vec![])]),
                "Set shop/web is stuck, and has no backend: Pod shop/web waits for Pod's cure.",
            ),
            (node("Set", Healthy, vec![]), "Set shop/web is healthy."),
        ] {
            assert_eq!(verdict(&tree, Some(&cached)).1, expected);
        }
    }
}
