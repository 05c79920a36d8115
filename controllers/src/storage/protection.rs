//! Keeps a volume, a claim or a VolumeAttributesClass from being deleted while it is in use.
//!
//! The counterparts of KCM's `persistentvolume-`, `persistentvolumeclaim-` and
//! `volumeattributesclass-protection-controller`. Unlike KCM, shoal checks the users of a class live too.

use std::sync::Arc;

use futures::{StreamExt, stream};
use k8s_openapi::api::storage::v1 as storage;
use serde::Deserialize;
use shoal_actors::{
    Cache, Controller, Definition, Error, Key, Kind, Meta, Namespace, Object, Pass, Reader, RequestError,
    Resource, Whole, Writer,
};

use super::{key_of, set_finalizer};
use crate::views::claim::{IN_DELETION, PersistentVolumeClaim};
use crate::views::pod::Pod;
use crate::views::pod_claims::{USING_CLAIM, Volume};
use crate::views::volume::{PersistentVolume, VolumePhase, WITH_ATTRIBUTES};

const VOLUME_FINALIZER: &str = "kubernetes.io/pv-protection";
const CLAIM_FINALIZER: &str = "kubernetes.io/pvc-protection";
const CLASS_FINALIZER: &str = "kubernetes.io/vac-protection";
/// The deleted claims of a namespace are one key, so that they share a list of its pods.
const DELETED_CLAIMS: &str = "DeletedClaims";

/// The objects whose finalizer is to be added, or removed if they have it.
type Toggles<K> = Vec<Arc<Object<K>>>;

fn lacks(object: &Meta, finalizer: &str) -> bool {
    !object.is_terminating() && !object.has_finalizer(finalizer)
}

fn is_held(object: &Meta, finalizer: &str) -> bool {
    object.is_terminating() && object.has_finalizer(finalizer)
}

async fn toggle<K: Kind<Keep = Whole>>(
    objects: Toggles<K>,
    finalizer: &str,
    writer: &Writer,
) -> Result<(), Error> {
    let writes = stream::iter(&objects).map(|object| {
        writer.update(object, |json| {
            set_finalizer(json, &object.meta, finalizer, !object.meta.is_terminating())
        })
    });
    let outcomes = writes.buffer_unordered(16).map(|outcome| outcome.map(drop)).collect::<Vec<_>>().await;
    Ok(outcomes.into_iter().collect::<Result<(), _>>()?)
}

/// The objects that exist now and that `cache` does not show as they are.
async fn unseen<K: Kind>(
    cache: &Cache<K>,
    namespace: &Namespace,
    live: &Reader,
) -> Result<Cache<K>, RequestError> {
    let mut found = Vec::new();
    for meta in live.list(cache.resource(), namespace).await? {
        if cache.get(&meta.namespace, &meta.name).is_none_or(|cached| cached.meta.revision < meta.revision) {
            found.extend(live.get::<K>(&meta.namespace, &meta.name).await?);
        }
    }
    Ok(found.into_iter().collect())
}

pub fn volume_definition() -> Definition {
    Definition::new("persistentvolume-protection-controller", |setup| {
        setup.needs::<PersistentVolume>(&["update"]);
        Volumes(setup.reconciles())
    })
    .account("pv-protection-controller")
}

struct Volumes(Cache<PersistentVolume>);

impl Controller for Volumes {
    type Facts = ();
    type Plan = Toggles<PersistentVolume>;

    fn plan(&self, pass: &Pass, (): ()) -> Result<Self::Plan, Error> {
        Ok(Vec::from_iter(self.0.at(&pass.key).filter(|it| {
            lacks(&it.meta, VOLUME_FINALIZER)
                || (is_held(&it.meta, VOLUME_FINALIZER) && it.status.phase != VolumePhase::Bound)
        })))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        toggle(plan, VOLUME_FINALIZER, writer).await
    }
}

pub fn claim_definition() -> Definition {
    Definition::new("persistentvolumeclaim-protection-controller", |setup| {
        setup.needs::<PersistentVolumeClaim>(&["update"]);
        setup.needs::<Pod>(&["get", "list"]);
        let claims = setup.watches::<PersistentVolumeClaim>(|change, keys| {
            for claim in change.new.map(|claim| &claim.meta).into_iter() {
                keys.extend(lacks(claim, CLAIM_FINALIZER).then(|| claim.key()));
                keys.extend(
                    is_held(claim, CLAIM_FINALIZER).then(|| Key::synthetic(DELETED_CLAIMS, &claim.namespace)),
                );
            }
        });
        let pods = setup.watches::<Pod>(|change, keys| {
            let left = change.old.filter(|_| change.alters(|pod| pod.meta.grace_seconds));
            let left = left.filter(|pod| !pod.spec.volumes.is_empty());
            keys.extend(left.map(|pod| Key::synthetic(DELETED_CLAIMS, &pod.meta.namespace)));
        });
        Claims { claims, pods }
    })
    .account("pvc-protection-controller")
}

struct Claims {
    claims: Cache<PersistentVolumeClaim>,
    pods: Cache<Pod>,
}

impl Claims {
    /// The deleted claims of the key's namespace that no cached pod holds.
    fn unused(&self, key: &Key) -> Toggles<PersistentVolumeClaim> {
        let mut claims = self.claims.find(&IN_DELETION, &key.name);
        claims.retain(|claim| is_held(&claim.meta, CLAIM_FINALIZER) && !in_use(&claim.meta, &self.pods));
        claims
    }
}

/// A pod holds a claim from its scheduling until it is gone; its own ephemeral one, until it has shut down.
fn in_use(claim: &Meta, pods: &Cache<Pod>) -> bool {
    pods.find(&USING_CLAIM, &(claim.namespace.clone(), claim.name.clone())).iter().any(|pod| {
        let shut_down = pod.meta.is_terminating() && pod.meta.grace_seconds == Some(0);
        let holds = |it: &Volume| it.uses(&pod.meta, claim) && (matches!(it, Volume::Claim(_)) || !shut_down);
        pod.spec.node_name.is_some() && pod.spec.volumes.iter().any(holds)
    })
}

impl Controller for Claims {
    /// The claims that seemed unused before the pods were read live, and the pods that were news.
    type Facts = (Toggles<PersistentVolumeClaim>, Cache<Pod>);
    type Plan = Toggles<PersistentVolumeClaim>;

    async fn observe(&self, pass: &Pass, live: &Reader) -> Result<Self::Facts, Error> {
        let unused = if pass.key.kind == DELETED_CLAIMS { self.unused(&pass.key) } else { Vec::new() };
        if unused.is_empty() {
            return Ok(Self::Facts::default());
        }
        Ok((unused, unseen(&self.pods, &pass.key.name.as_str().into(), live).await?))
    }

    fn plan(&self, pass: &Pass, (mut unused, news): Self::Facts) -> Result<Self::Plan, Error> {
        unused.retain(|claim| !in_use(&claim.meta, &news) && !in_use(&claim.meta, &self.pods));
        unused.extend(self.claims.at(&pass.key).filter(|claim| lacks(&claim.meta, CLAIM_FINALIZER)));
        Ok(unused)
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        toggle(plan, CLAIM_FINALIZER, writer).await
    }
}

#[derive(Debug, Deserialize)]
struct AttributesClass {}

impl Kind for AttributesClass {
    type Keep = Whole;

    fn resource() -> Resource {
        Resource::of::<storage::VolumeAttributesClass>()
    }
}

pub fn class_definition() -> Definition {
    const NAME: &str = "volumeattributesclass-protection-controller";
    Definition::new(NAME, |setup| {
        setup.needs::<AttributesClass>(&["update"]);
        let key = |class: &shoal_actors::Text| key_of::<AttributesClass>(&Namespace::default(), class);
        let volumes = setup.watches::<PersistentVolume>(move |change, keys| {
            keys.extend(change.old.iter().flat_map(|it| &it.spec.volume_attributes_class_name).map(key));
        });
        let claims = setup.watches::<PersistentVolumeClaim>(move |change, keys| {
            keys.extend(change.old.iter().flat_map(|claim| claim.attributes_classes()).map(key));
        });
        Classes { classes: setup.reconciles(), users: ClassUsers { volumes, claims } }
    })
}

struct Classes {
    classes: Cache<AttributesClass>,
    users: ClassUsers,
}

#[derive(Default)]
struct ClassUsers {
    volumes: Cache<PersistentVolume>,
    claims: Cache<PersistentVolumeClaim>,
}

impl ClassUsers {
    fn spare(&self, class: &Meta) -> bool {
        is_held(class, CLASS_FINALIZER)
            && self.volumes.find(&WITH_ATTRIBUTES, &class.name).is_empty()
            && self.claims.find(&WITH_ATTRIBUTES, &class.name).is_empty()
    }
}

impl Controller for Classes {
    /// The volumes and claims that were news, if they were read live.
    type Facts = Option<ClassUsers>;
    type Plan = Toggles<AttributesClass>;

    async fn observe(&self, pass: &Pass, live: &Reader) -> Result<Self::Facts, Error> {
        if !self.classes.at(&pass.key).is_some_and(|class| self.users.spare(&class.meta)) {
            return Ok(None);
        }
        let everywhere = Namespace::default();
        let volumes = unseen(&self.users.volumes, &everywhere, live).await?;
        Ok(Some(ClassUsers { volumes, claims: unseen(&self.users.claims, &everywhere, live).await? }))
    }

    fn plan(&self, pass: &Pass, news: Self::Facts) -> Result<Self::Plan, Error> {
        let spare =
            |class: &Meta| self.users.spare(class) && news.as_ref().is_some_and(|news| news.spare(class));
        Ok(Vec::from_iter(
            self.classes.at(&pass.key).filter(|it| lacks(&it.meta, CLASS_FINALIZER) || spare(&it.meta)),
        ))
    }

    async fn execute(&self, plan: Self::Plan, writer: &Writer) -> Result<(), Error> {
        toggle(plan, CLASS_FINALIZER, writer).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::storage::fixtures::*;
    use crate::testing::time;

    fn held(object: Value, finalizer: &str) -> Value {
        deleted(with(object, json!({"metadata": {"finalizers": [finalizer]}})))
    }

    #[test]
    fn a_volume_is_held_while_it_is_bound() {
        let cases = [
            (bound_volume(), 1),
            (deleted(bound_volume()), 0),
            (held(bound_volume(), VOLUME_FINALIZER), 0),
            (held(phase(bound_volume(), "Released"), VOLUME_FINALIZER), 1),
        ];
        let pass = Pass::new(key_of::<PersistentVolume>(&Namespace::default(), "v"), time(0));
        for (volume, writes) in cases {
            assert_eq!(Volumes(cache([volume.clone()])).plan(&pass, ()).unwrap().len(), writes, "{volume}");
        }
    }

    #[test]
    fn a_claim_is_held_by_a_scheduled_pod_whether_or_not_the_cache_shows_it() {
        let shut_down = |pod| deleted(with(pod, json!({"metadata": {"deletionGracePeriodSeconds": 0}})));
        let ephemeral = || spec(pod("p", Some("a")), json!({"volumes": [{"name": "data", "ephemeral": {}}]}));
        let cases = [
            (claim("c", "1"), pod("p", Some("a")), 0),
            (claim("c", "1"), phase(pod("p", Some("a")), "Succeeded"), 0),
            (claim("c", "1"), shut_down(pod("p", Some("a"))), 0),
            (claim("c", "1"), pod("p", None), 1),
            (claim("other", "1"), pod("p", Some("a")), 1),
            (owned(claim("p-data", "1"), "p"), ephemeral(), 0),
            (owned(claim("p-data", "1"), "p"), shut_down(ephemeral()), 1),
            (claim("p-data", "1"), ephemeral(), 1),
        ];
        let pass = Pass::new(Key::synthetic(DELETED_CLAIMS, "shop"), time(0));
        for (claim, pod, writes) in cases {
            for [cached, news] in [[Some(pod.clone()), None], [None, Some(pod.clone())]] {
                let claims =
                    Claims { claims: cache([held(claim.clone(), CLAIM_FINALIZER)]), pods: cache(cached) };
                let plan = claims.plan(&pass, (claims.unused(&pass.key), cache(news))).unwrap();
                assert_eq!(plan.len(), writes, "{claim} {pod}");
            }
        }
    }

    #[test]
    fn a_class_goes_only_once_a_live_read_finds_no_user() {
        let user = with(claim("c", "1"), json!({"status": {"currentVolumeAttributesClassName": "gold"}}));
        let users =
            |claim: Option<&Value>| ClassUsers { claims: cache(claim.cloned()), ..ClassUsers::default() };
        let cases = [
            (None, Some(None), 1),
            (None, None, 0),
            (Some(&user), Some(None), 0),
            (None, Some(Some(&user)), 0),
        ];
        let pass = Pass::new(key_of::<AttributesClass>(&Namespace::default(), "gold"), time(0));
        for (cached, news, writes) in cases {
            let classes = cache([held(json!({"metadata": {"name": "gold"}}), CLASS_FINALIZER)]);
            let plan = Classes { classes, users: users(cached) }.plan(&pass, news.map(users)).unwrap();
            assert_eq!(plan.len(), writes, "{cached:?} {news:?}");
        }
    }
}
