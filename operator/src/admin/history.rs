//! The history's entries as users and peers get them.

use std::time::SystemTime;

use jiff::Timestamp;
use shoal_actors::inspect::{Author, HistoryEntry, TraceId};
use shoal_proto::v1::{self, GetHistoryResponse, RecordedEntry, Unreachable};
use shoal_shard::RingView;

use super::{AdminService, from_wire, to_wire};

const MAX_ENTRIES: usize = 2000;

pub async fn get(admin: &AdminService, view: &RingView, key: &v1::Key) -> GetHistoryResponse {
    let entries = admin.runtime.history(&from_wire(key)).await;
    let omitted = entries.len().saturating_sub(MAX_ENTRIES);
    let watched = admin.watched_peers.lock();
    let silent =
        view.members.iter().filter(|it| !admin.peering.is_self(it) && !watched.contains(&it.incarnation));
    let reason = "it is down, out of reach or of an older release, so its deletions look like someone else's";
    GetHistoryResponse {
        entries: entries[omitted..].iter().map(|entry| shown(entry)).collect(),
        omitted_entries: omitted as u32,
        unreachable: silent
            .map(|it| Unreachable { identity: it.identity.to_string(), reason: reason.into() })
            .collect(),
    }
}

fn shown(entry: &HistoryEntry) -> v1::HistoryEntry {
    let author = |part: fn(&Author) -> String| entry.author.as_ref().map(part).unwrap_or_default();
    v1::HistoryEntry {
        time: Some(SystemTime::from(entry.time).into()),
        verb: entry.verb.to_string(),
        object: Some(to_wire(&entry.object)),
        subresource: entry.subresource.to_string(),
        controller: author(|it| it.controller.to_string()),
        replica: author(|it| it.replica.to_string()),
        reason: entry.reason.to_string(),
        trace_id: author(|it| it.trace_id.to_string()),
    }
}

pub fn encode(entry: &HistoryEntry) -> RecordedEntry {
    RecordedEntry {
        entry: Some(shown(entry)),
        id: entry.id,
        deleted_uid: entry.deleted.as_deref().unwrap_or_default().into(),
        owners: entry.owners.iter().map(to_wire).collect(),
        reconciled: entry.author.as_ref().map(|author| to_wire(&author.key)),
        destructive: entry.is_destructive,
    }
}

pub fn decode(recorded: RecordedEntry) -> Option<HistoryEntry> {
    let entry = recorded.entry?;
    Some(HistoryEntry {
        id: recorded.id,
        time: Timestamp::try_from(SystemTime::try_from(entry.time?).ok()?).ok()?,
        verb: entry.verb.into(),
        object: from_wire(&entry.object?),
        deleted: (!recorded.deleted_uid.is_empty()).then(|| recorded.deleted_uid.into()),
        subresource: entry.subresource.into(),
        owners: recorded.owners.iter().map(from_wire).collect(),
        reason: entry.reason.into(),
        is_destructive: recorded.destructive,
        author: recorded.reconciled.map(|key| Author {
            controller: entry.controller.into(),
            replica: entry.replica.into(),
            key: from_wire(&key),
            trace_id: TraceId::from_hex(&entry.trace_id).unwrap_or(TraceId::INVALID),
        }),
    })
}
