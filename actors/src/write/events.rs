//! Kubernetes Events: queued behind real work, counted when they repeat, and limited per object.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use lru::LruCache;
use prometheus_client::metrics::counter::Counter;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::debug;

use crate::api::{Failure, Request, RequestError};
use crate::run::{Site, Tenure, Work, WorkKind};
use crate::trace::Trail;
use crate::{Meta, Name, Namespace, Resource, Uid};

const QUEUE: usize = 4096;
const HISTORY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// KCM's allowance for each object and type of Event: a burst, then one for each refill.
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(300);
/// Under backlog Events trickle at this pace, so that they are late but not absent.
const TRICKLE: Duration = Duration::from_millis(200);
/// The writes that follow from the one that an Event tells of get this long to go first.
const RIGHT_OF_WAY: Duration = Duration::from_millis(30);

/// Something that a user should see in `kubectl describe`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    severity: &'static str,
    reason: &'static str,
    message: String,
}

impl Event {
    /// An Event of type `Normal`.
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { severity: "Normal", reason, message: message.into() }
    }

    /// An Event of type `Warning`.
    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { severity: "Warning", ..Self::normal(reason, message) }
    }

    /// Its reason, in UpperCamelCase.
    pub fn reason(&self) -> &str {
        self.reason
    }

    /// Its message.
    pub fn message(&self) -> &str {
        &self.message
    }
}

pub(crate) struct Letter {
    work: Work,
    trail: Trail,
    about: Meta,
    event: Event,
    time: Timestamp,
    due: Instant,
}

/// One controller's Events on their way out.
pub(crate) struct Outbox {
    letters: mpsc::Sender<Letter>,
    dropped: Counter,
}

impl Outbox {
    pub fn new(dropped: Counter) -> (Self, mpsc::Receiver<Letter>) {
        let (letters, receiver) = mpsc::channel(QUEUE);
        (Self { letters, dropped }, receiver)
    }

    pub fn post(&self, tenure: &Arc<Tenure>, trail: Trail, about: &Meta, event: Event) {
        let (work, due) = (tenure.begin(WorkKind::Event), Instant::now() + RIGHT_OF_WAY);
        if self
            .letters
            .try_send(Letter { work, trail, about: about.clone(), event, time: Timestamp::now(), due })
            .is_err()
        {
            self.dropped.inc();
        }
    }
}

/// Sends a controller's Events, one at a time, for as long as the process runs.
pub(crate) async fn deliver_events(site: Arc<Site>, mut letters: mpsc::Receiver<Letter>) {
    let mut courier = Courier { site, allowances: Allowances::default(), series: LruCache::sparse(HISTORY) };
    while let Some(letter) = letters.recv().await {
        let tenure = letter.work.tenure();
        if !courier.allowances.spend(&letter.about.uid, letter.event.severity, Instant::now()) {
            continue;
        }
        let pause = match courier.site.load.is_backlog() {
            true => TRICKLE,
            false => letter.due.saturating_duration_since(Instant::now()),
        };
        if tenure.is_active() && !pause.is_zero() {
            sleep(pause).await;
        }
        let sent = tokio::select! {
            sent = courier.send(&letter) => sent.inspect_err(|error| debug!(%error, "dropping an Event")).is_ok(),
            () = tenure.ended() => false,
        };
        if !sent {
            courier.site.outbox.dropped.inc();
        }
    }
}

struct Courier {
    site: Arc<Site>,
    allowances: Allowances,
    /// The stored Event and its count, for each thing said of an object.
    series: LruCache<(Uid, Event), (Name, u32)>,
}

impl Courier {
    async fn send(&mut self, letter: &Letter) -> Result<(), RequestError> {
        let Letter { work, trail, about, event, time, .. } = letter;
        let (events, channel) = (Resource::of::<core::Event>(), &self.site.channel);
        let namespace =
            if about.namespace.is_empty() { Namespace::from("default") } else { about.namespace.clone() };
        let id = (about.uid.clone(), event.clone());
        if let Some((name, count)) = self.series.get_mut(&id) {
            *count = count.saturating_add(1);
            let patch = json!({"count": count, "lastTimestamp": Time(*time)});
            let request =
                Request::get(&events, &namespace, name).patch("application/merge-patch+json", &patch);
            match channel.send(work.tenure(), trail, &request).await {
                // Events expire.
                Err(error) if error.is(Failure::NotFound) => {}
                answer => return answer.map(drop),
            }
        }
        let name = event_name(about, *time);
        let body = json!({
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": about.resource.api_version(), "kind": about.resource.kind(),
                "namespace": about.namespace, "name": about.name,
                "uid": about.uid, "resourceVersion": about.revision.0.to_string(),
            },
            "type": event.severity, "reason": event.reason, "message": event.message, "count": 1,
            "firstTimestamp": Time(*time), "lastTimestamp": Time(*time),
            "source": {"component": self.site.event_source}, "reportingComponent": self.site.event_source,
        });
        channel.send(work.tenure(), trail, &Request::list(&events, &namespace).create(&body)).await?;
        self.series.put(id, (name, 1));
        Ok(())
    }
}

fn event_name(about: &Meta, time: Timestamp) -> Name {
    let stem: String = about.name.chars().take(230).collect();
    format!("{}.{:x}", stem.trim_end_matches(['-', '.']), time.as_nanosecond()).into()
}

/// For each object and type, when its allowance will be full again.
struct Allowances(LruCache<(Uid, &'static str), Instant>);

impl Default for Allowances {
    fn default() -> Self {
        Self(LruCache::sparse(HISTORY))
    }
}

impl Allowances {
    fn spend(&mut self, object: &Uid, severity: &'static str, now: Instant) -> bool {
        let full_at = self.0.get_or_insert_mut((object.clone(), severity), || now);
        let after = now.max(*full_at) + REFILL;
        let allowed = after <= now + REFILL * BURST;
        if allowed {
            *full_at = after;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_noisy_object_gets_a_burst_and_then_a_trickle() {
        let (mut allowances, now) = (Allowances::default(), Instant::now());
        let mut sent = |uid: &str, severity, at| {
            (0..100).filter(|_| allowances.spend(&uid.into(), severity, at)).count()
        };
        assert_eq!(sent("a", "Normal", now), 25);
        assert_eq!(sent("a", "Warning", now), 25);
        assert_eq!(sent("b", "Normal", now), 25);
        assert_eq!(sent("a", "Normal", now + REFILL * 2), 2);
    }
}
