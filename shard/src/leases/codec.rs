//! Converts between [`LeaseContent`] and Lease objects. The content is JSON in one annotation.

use std::{sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::ResourceExt;
use serde::de::DeserializeOwned;

use super::kcm_lease::{HAND_BACK, HAND_OVER, HANDED_BACK, RECORD, holder_identity};
use super::{
    KcmLease, KcmLeaseHold, LeaseContent, LeaseKey, MemberLease, OwnershipTable, RingSettings, StoredLease,
};
use crate::ids::{KCM_DURATION, Revision, RingId};

const RING_LABEL: &str = "shoal.dev/ring";

impl LeaseKey {
    pub fn namespace(self, ring: &RingId) -> &str {
        if self == Self::Kcm { &ring.kcm.namespace } else { ring.namespace() }
    }

    pub fn name(self, ring: &RingId) -> String {
        match self {
            Self::Table => format!("{}-ring", ring.name()),
            Self::Slot(number) => format!("{}-member-{number}", ring.name()),
            Self::Kcm => ring.kcm.name.clone(),
        }
    }

    /// The table or slot that a Lease in the ring's namespace is, if any.
    pub fn of(ring: &RingId, lease: &Lease) -> Option<Self> {
        let name = lease.metadata.name.as_deref()?;
        let key = name.rsplit('-').next()?.parse().map_or(Self::Table, Self::Slot);
        (key.name(ring) == name).then_some(key)
    }
}

fn parse<T: DeserializeOwned>(lease: &Lease) -> Option<T> {
    serde_json::from_str(lease.annotations().get(RECORD)?).ok()
}

pub(crate) fn decode(ring: &RingId, key: LeaseKey, lease: Lease, revision: Revision) -> StoredLease {
    let content = match key {
        LeaseKey::Table => match parse::<RingSettings>(&lease) {
            Some(settings) if settings != RingSettings::OURS => Some(LeaseContent::OtherSettings(settings)),
            _ => parse(&lease)
                .filter(OwnershipTable::is_valid)
                .map(|table| LeaseContent::Table(Arc::new(table))),
        },
        LeaseKey::Slot(number) => parse::<MemberLease>(&lease)
            .filter(|member_lease| member_lease.slot.number == number)
            .map(|member_lease| LeaseContent::Member(member_lease.into())),
        LeaseKey::Kcm => Some(LeaseContent::Kcm(decode_kcm(ring, &lease))),
    };
    StoredLease { revision, content: content.unwrap_or(LeaseContent::Unreadable), lease: Arc::new(lease) }
}

fn decode_kcm(ring: &RingId, lease: &Lease) -> KcmLease {
    let spec = lease.spec.clone().unwrap_or_default();
    match spec.holder_identity.filter(|holder| !holder.is_empty()) {
        Some(holder) if holder == holder_identity(ring) => {
            KcmLease::Ours(parse(lease).unwrap_or(KcmLeaseHold { id: None, holders: Vec::new() }))
        }
        holder if lease.annotations().contains_key(HANDED_BACK) && holder.as_deref() != Some(HAND_OVER) => {
            KcmLease::Other { holder: holder.unwrap_or_else(|| HAND_BACK.into()), duration: Duration::MAX }
        }
        None => KcmLease::Free,
        Some(holder) => {
            let seconds = spec.lease_duration_seconds.and_then(|seconds| u64::try_from(seconds).ok());
            KcmLease::Other { holder, duration: seconds.map_or(KCM_DURATION, Duration::from_secs) }
        }
    }
}

/// `base` rewritten to say `content`. It keeps the base's UID and resourceVersion, which make the write a
/// compare-and-swap that cannot recreate a deleted Lease.
pub(crate) fn encode(
    ring: &RingId,
    key: LeaseKey,
    base: Option<&Lease>,
    content: &LeaseContent,
    mut now: Timestamp,
) -> serde_json::Result<Lease> {
    let (json, holder) = match content {
        LeaseContent::Table(table) => (Some(serde_json::to_string(table)?), None),
        LeaseContent::Member(member_lease) => {
            let holder = member_lease
                .member
                .as_ref()
                .map(|member| (member.identity.to_string(), member_lease.slot.duration()));
            (Some(serde_json::to_string(member_lease)?), holder)
        }
        LeaseContent::Kcm(KcmLease::Ours(kcm_hold)) => {
            (Some(serde_json::to_string(kcm_hold)?), Some((holder_identity(ring), ring.kcm.duration)))
        }
        LeaseContent::Kcm(_) | LeaseContent::OtherSettings(_) | LeaseContent::Unreadable => (None, None),
    };
    let mut lease = base.cloned().unwrap_or_default();
    lease.metadata.name = Some(key.name(ring));
    lease.metadata.namespace = Some(key.namespace(ring).into());
    match json {
        Some(json) => lease.annotations_mut().insert(RECORD.into(), json),
        None => lease.annotations_mut().remove(RECORD),
    };
    if key == LeaseKey::Kcm {
        lease.annotations_mut().remove(HANDED_BACK);
    } else {
        lease.labels_mut().insert(RING_LABEL.into(), ring.name().into());
    }
    let spec = lease.spec.get_or_insert_default();
    // KCM compares renewal times in whole seconds, and would take a second one for no renewal at all.
    if key == LeaseKey::Kcm
        && spec.renew_time.as_ref().is_some_and(|last| last.0.as_second() == now.as_second())
    {
        now = now.checked_add(SignedDuration::from_secs(1)).unwrap_or(now);
    }
    spec.renew_time = Some(MicroTime(now));
    let Some((holder, duration)) = holder else {
        spec.holder_identity = None;
        return Ok(lease);
    };
    if spec.holder_identity.as_ref() != Some(&holder) {
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
    }
    spec.holder_identity = Some(holder);
    spec.lease_duration_seconds = i32::try_from(duration.as_millis().div_ceil(1000)).ok();
    Ok(lease)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::placement::Partition;

    /// Leases in format 1. Every later version must open them.
    fn golden() -> [(LeaseKey, Lease); 4] {
        let [table, member, free, kcm] =
            serde_json::from_str::<[Lease; 4]>(include_str!("../../tests/golden/leases.json")).unwrap();
        [
            (LeaseKey::Table, table),
            (LeaseKey::Slot(0), member),
            (LeaseKey::Slot(1), free),
            (LeaseKey::Kcm, kcm),
        ]
    }

    fn open(key: LeaseKey, lease: &Lease) -> LeaseContent {
        decode(&RingId::default(), key, lease.clone(), Revision(1)).content
    }

    fn edited(mut lease: Lease, edit: impl FnOnce(&mut Value)) -> Lease {
        let mut content = parse(&lease).unwrap();
        edit(&mut content);
        lease.annotations_mut().insert(RECORD.into(), content.to_string());
        lease
    }

    #[test]
    fn golden_leases_open_and_are_written_back_alike() {
        let ring = RingId::default();
        for (key, lease) in golden() {
            assert_eq!(LeaseKey::of(&ring, &lease), Some(key).filter(|key| *key != LeaseKey::Kcm));
            let written = encode(&ring, key, None, &open(key, &lease), Timestamp::UNIX_EPOCH).unwrap();
            assert_eq!(written, lease);
        }
    }

    #[test]
    fn a_rewrite_keeps_unknown_fields_and_the_uid() {
        let [(key, lease), ..] = golden();
        let places = ["", "/seats/0", "/entries/0"];
        let mut lease = edited(lease, |table| {
            places.iter().for_each(|at| table.pointer_mut(at).unwrap()["new"] = json!([1]))
        });
        lease.metadata.uid = Some("uid".into());
        let LeaseContent::Table(mut table) = open(key, &lease) else { panic!("not a table") };
        Arc::make_mut(&mut table).release(Partition::all().next().unwrap(), true);
        let written =
            encode(&RingId::default(), key, Some(&lease), &LeaseContent::Table(table), Timestamp::UNIX_EPOCH)
                .unwrap();
        let content: Value = parse(&written).unwrap();
        assert!(places.iter().all(|at| content.pointer(at).unwrap()["new"] == json!([1])));
        assert_eq!(written.metadata.uid, lease.metadata.uid);
    }

    #[test]
    fn damaged_records_are_unreadable() {
        let [(key, table), (_, member), ..] = golden();
        let damages: [fn(&mut Value); 4] = [
            |table| table["entries"] = json!([]),
            |table| table["seats"] = json!([]),
            |table| table["id"] = json!("not hex"),
            |table| *table = json!(7),
        ];
        for damage in damages {
            assert_eq!(open(key, &edited(table.clone(), damage)), LeaseContent::Unreadable);
        }
        assert_eq!(open(LeaseKey::Slot(5), &member), LeaseContent::Unreadable);
        let resized = edited(table, |table| table["partitions"] = json!(512));
        assert_eq!(
            open(key, &resized),
            LeaseContent::OtherSettings(RingSettings { partitions: 512, ..RingSettings::OURS })
        );
    }

    #[test]
    fn other_leases_are_not_the_rings() {
        for name in ["shoal", "shoal-member-01", "shoal-member-", "shoal-2-ring", "shoal-member-1-member-0"] {
            let mut lease = Lease::default();
            lease.metadata.name = Some(name.into());
            assert_eq!(LeaseKey::of(&RingId::default(), &lease), None, "{name}");
        }
    }

    #[test]
    fn handover_revisions_never_outgrow_the_lease() {
        let [(key, lease), ..] = golden();
        let LeaseContent::Table(mut table) = open(key, &lease) else { panic!("not a table") };
        let revisions =
            |at: usize| serde_json::from_value(json!({format!("{at:0>60}.a.example"): u64::MAX})).unwrap();
        let taken = (0..2000)
            .take_while(|at| Arc::make_mut(&mut table).record_handover(&revisions(*at), None))
            .count();
        assert!((1500..2000).contains(&taken), "{taken}");
        assert!(Arc::make_mut(&mut table).record_handover(&revisions(0), None));
        let written =
            encode(&RingId::default(), key, None, &LeaseContent::Table(table), Timestamp::UNIX_EPOCH)
                .unwrap();
        assert!(written.annotations()[RECORD].len() < 200 << 10);
    }

    #[test]
    fn a_record_with_any_value_replaced_is_unreadable_or_survives_a_rewrite() {
        use rand::{RngExt, SeedableRng, rngs::StdRng};

        let strange = json!([null, -1, 0, 65_536, u64::MAX, 0.5, "", "é", true, [], [[]], {}, {"a": 1}]);
        let (mut rng, ring, mut readable) = (StdRng::seed_from_u64(1), RingId::default(), 0);
        for (key, lease) in golden().iter().cycle().take(400) {
            let damaged = edited(lease.clone(), |mut at| {
                loop {
                    let width =
                        at.as_array().map(Vec::len).or(at.as_object().map(|it| it.len())).unwrap_or(0);
                    if width == 0 || rng.random_bool(0.1) {
                        break *at = strange[rng.random_range(0..13)].clone();
                    }
                    let pick = rng.random_range(0..width);
                    at = match at {
                        Value::Object(fields) => fields.values_mut().nth(pick).unwrap(),
                        items => &mut items[pick],
                    };
                }
            });
            let content = open(*key, &damaged);
            if !matches!(content, LeaseContent::Unreadable | LeaseContent::OtherSettings(_)) {
                let written = encode(&ring, *key, None, &content, Timestamp::UNIX_EPOCH).unwrap();
                assert_eq!(open(*key, &written), content, "{damaged:?}");
                assert!(!matches!(&content, LeaseContent::Table(table) if !table.is_valid()), "{damaged:?}");
                readable += 1;
            }
        }
        assert!((1..400).contains(&readable));
    }
}
