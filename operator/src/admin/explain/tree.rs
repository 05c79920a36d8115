//! Follows an object down to its children.

use std::cmp::Reverse;
use std::collections::HashSet;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use shoal_proto::v1::{
    ExamineRequest, ExamineResponse, ExplainResponse, Explanation, Health, Key, Unreachable,
};
use shoal_shard::RingView;
use tonic::Status;

use super::examine;
use super::verdict::{CachedVerdict, overall, verdict};
use crate::admin::members::LONG_TIMEOUT;
use crate::admin::{AdminService, from_wire, location, partition};

const MAX_OBJECTS: usize = 60;
const MAX_DEPTH: usize = 7;

struct TreeWalk<'a> {
    admin: &'a AdminService,
    view: &'a RingView,
    /// Owner references can form a circle.
    seen: Mutex<HashSet<Key>>,
    unreachable: Mutex<Vec<Unreachable>>,
}

pub async fn walk(admin: &AdminService, view: &RingView, key: Key) -> Result<ExplainResponse, Status> {
    let walk =
        TreeWalk { admin, view, seen: Mutex::new([key.clone()].into()), unreachable: Mutex::default() };
    let from_caches = async {
        let ((failing, _), key) = (admin.failing_keys(view, &key.namespace).await, from_wire(&key));
        admin.diagnose(failing, move |cluster| CachedVerdict::of(&key, cluster)).await
    };
    let (object, cached) = tokio::join!(walk.descend(key.clone(), 1), from_caches);
    let (health, verdict) = verdict(&object, cached?.as_ref());
    Ok(ExplainResponse {
        verdict,
        health: health.into(),
        object: Some(object),
        unreachable: walk.unreachable.into_inner(),
    })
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
            object.children.sort_by_cached_key(|child| Reverse(overall(child)));
            object
        }
        .boxed()
    }

    async fn examine_here(&self, key: &Key) -> ExamineResponse {
        examine(self.admin, key.clone()).await.unwrap_or_else(|status| {
            let (key, sees) =
                (Some(key.clone()), vec![format!("It cannot be examined: {}.", status.message())]);
            let object = Explanation { key, health: Health::Unknown.into(), sees, ..Explanation::default() };
            ExamineResponse { object: Some(object), children: Vec::new() }
        })
    }

    /// Asks the key's owner, as only that knows what its controllers have tried. If it does not answer, this
    /// replica examines the object itself.
    async fn examine(&self, key: &Key) -> ExamineResponse {
        let Some(owner) = self.view.owner(partition(key)).map(|it| it.member) else {
            return self.examine_here(key).await;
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
        let mut response = self.examine_here(key).await;
        response
            .object
            .iter_mut()
            .for_each(|it| it.next = vec![format!("Unknown, as {} did not answer.", owner.identity)]);
        response
    }
}
