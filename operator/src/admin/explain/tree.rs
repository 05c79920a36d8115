//! Follows an object down to its children, and names the likeliest cause of any trouble.

use std::cmp::Reverse;
use std::collections::HashSet;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use shoal_proto::v1::{
    ExamineRequest, ExamineResponse, ExplainResponse, Explanation, Health, Key, Unreachable,
};
use shoal_shard::RingView;

use super::examine;
use crate::admin::members::LONG_TIMEOUT;
use crate::admin::{AdminService, location, partition};

const MAX_OBJECTS: usize = 60;
const MAX_DEPTH: usize = 7;

struct TreeWalk<'a> {
    admin: &'a AdminService,
    view: &'a RingView,
    /// Owner references can form a circle.
    seen: Mutex<HashSet<Key>>,
    unreachable: Mutex<Vec<Unreachable>>,
}

pub async fn walk(admin: &AdminService, view: &RingView, key: Key) -> ExplainResponse {
    let walk =
        TreeWalk { admin, view, seen: Mutex::new([key.clone()].into()), unreachable: Mutex::default() };
    let object = walk.descend(key, 1).await;
    ExplainResponse {
        verdict: verdict(&object),
        health: overall(&object).into(),
        object: Some(object),
        unreachable: walk.unreachable.into_inner(),
    }
}

impl TreeWalk<'_> {
    fn descend(&self, key: Key, level: usize) -> BoxFuture<'_, Explanation> {
        async move {
            let ExamineResponse { object, mut children } = self.examine(&key).await;
            let (mut object, place) = (object.unwrap_or_default(), location(self.view, &key));
            object.controllers.iter_mut().for_each(|it| it.owner.clone_from(&place.owner));
            if place.owner.is_empty() {
                object.next = vec![format!(
                    "Nothing, until a replica takes partition {}; see `shards`.",
                    place.partition
                )];
            }
            object.location = Some(place);
            children.retain(|child| {
                let mut seen = self.seen.lock();
                let fits = level < MAX_DEPTH && seen.len() < MAX_OBJECTS;
                object.unexamined_children += u32::from(!fits && !seen.contains(child));
                fits && seen.insert(child.clone())
            });
            object.children =
                join_all(children.into_iter().map(|child| self.descend(child, level + 1))).await;
            // A pod's node is of interest only as a cause.
            object
                .children
                .retain(|it| key.kind != "Pod" || !is(it, "Node") || it.health() > Health::Healthy);
            object.children.sort_by_cached_key(|child| Reverse(overall(child)));
            object
        }
        .boxed()
    }

    /// Asks the key's owner, as only that knows what its controllers have tried. If it does not answer, this
    /// replica examines the object itself.
    async fn examine(&self, key: &Key) -> ExamineResponse {
        let Some(owner) = self.view.owner(partition(key)).map(|it| it.member) else {
            return examine(self.admin, key.clone()).await;
        };
        let is_missing = || self.unreachable.lock().iter().any(|it| it.identity == owner.identity.as_str());
        if !is_missing() {
            let request = ExamineRequest { key: Some(key.clone()) };
            match self
                .admin
                .ask(
                    self.view,
                    owner,
                    LONG_TIMEOUT,
                    |mut client| async move { client.examine(request).await },
                )
                .await
            {
                Ok(response) => return response,
                Err(missing) if !is_missing() => self.unreachable.lock().push(missing),
                Err(_) => {}
            }
        }
        let mut response = examine(self.admin, key.clone()).await;
        response
            .object
            .iter_mut()
            .for_each(|it| it.next = vec![format!("Unknown, as {} did not answer.", owner.identity)]);
        response
    }
}

fn is(object: &Explanation, kind: &str) -> bool {
    object.key.as_ref().is_some_and(|key| key.kind == kind)
}

fn overall(object: &Explanation) -> Health {
    // Failed pods of a Job that has completed no longer matter.
    let is_done = is(object, "Job") && object.health() == Health::Healthy;
    let children = object.children.iter().filter(|_| !is_done).map(overall);
    children.filter(|it| *it >= Health::Waiting).fold(object.health(), Health::max)
}

/// The deepest object whose health is as bad as that of the whole tree.
fn root_cause(object: &Explanation) -> &Explanation {
    let health = overall(object);
    object.children.iter().find(|child| overall(child) == health).map_or(object, root_cause)
}

pub(super) fn verdict(root: &Explanation) -> String {
    let name = |it: &Explanation| it.key.clone().unwrap_or_default().to_string();
    let state = match overall(root) {
        Health::Healthy => return format!("{} is healthy.", name(root)),
        Health::Absent => return format!("{} does not exist.", name(root)),
        Health::Unknown | Health::Unspecified => {
            return format!("{} cannot be examined. {}", name(root), root.sees.join(" "));
        }
        Health::Waiting => "has not settled",
        Health::Held => "is on hold",
        Health::Stuck => "is stuck",
    };
    let root_cause = root_cause(root);
    let what = root_cause.waits_for.first().map_or("something", |it| it.trim_end_matches('.'));
    match root.health() {
        _ if root_cause.key == root.key => format!("{} {state}: it waits for {what}.", name(root)),
        Health::Healthy => {
            format!("{} is healthy, but {} {state}: it waits for {what}.", name(root), name(root_cause))
        }
        _ => format!("{} {state}: {} waits for {what}.", name(root), name(root_cause)),
    }
}
