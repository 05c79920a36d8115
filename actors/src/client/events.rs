//! Records Kubernetes Events, as client-go's `EventRecorder` does.
//!
//! Events are queued, counted when they repeat, and limited for each object. The queue is bounded and drops
//! what does not fit, so Events never hold up a reconcile. Each passes the write gate of the key that it came
//! from.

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
use tokio::time::timeout;
use tracing::debug;

use super::{ClientContext, HeldPartition, WorkGuard, WorkKind};
use crate::api::{Failure, Representation, Request, RequestError};
use crate::digest::Digest;
use crate::object::{Meta, Name, Namespace, Resource, Uid};
use crate::trace::SpanHandle;

const QUEUE_LENGTH: usize = 4096;
const HISTORY: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// KCM's allowance for each object and type of Event: a burst, then one for each refill.
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_secs(300);
/// During a backlog, `Normal` Events are sent this far apart, unless they have waited for `MAX_BACKLOG_DELAY` or the
/// queue is nearly full.
const BACKLOG_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKLOG_DELAY: Duration = Duration::from_mins(1);
/// An Event waits this long, so that the writes which follow from the reported one go first.
const SEND_DELAY: Duration = Duration::from_millis(30);

/// Something that a user should see in `kubectl describe`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    event_type: &'static str,
    reason: &'static str,
    message: String,
}

impl Event {
    /// An Event of type `Normal`.
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { event_type: "Normal", reason, message: message.into() }
    }

    /// An Event of type `Warning`.
    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { event_type: "Warning", ..Self::normal(reason, message) }
    }

    fn is_normal(&self) -> bool {
        self.event_type == "Normal"
    }

    /// How long to wait before it is sent, if it has waited so long already and so many wait behind it.
    fn pause(&self, waited: Duration, behind: usize, is_backlog: bool) -> Duration {
        let can_wait = self.is_normal() && waited < MAX_BACKLOG_DELAY && behind < QUEUE_LENGTH * 3 / 4;
        if is_backlog && can_wait { BACKLOG_INTERVAL } else { SEND_DELAY.saturating_sub(waited) }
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

pub(crate) struct QueuedEvent {
    work: WorkGuard,
    trace_span: SpanHandle,
    about: Meta,
    event: Event,
    time: Timestamp,
    queued_at: Instant,
}

/// A channel allocates room for 32 messages at a time, and most stay empty, so the messages are boxed.
type EventReceiver = mpsc::Receiver<Box<QueuedEvent>>;

/// One controller's Events that are yet to be sent. Warnings have a queue of their own, so that none waits behind the others.
pub(crate) struct EventQueue {
    normal: mpsc::Sender<Box<QueuedEvent>>,
    warnings: mpsc::Sender<Box<QueuedEvent>>,
    dropped: Counter,
}

impl EventQueue {
    pub fn new(dropped: Counter) -> (Self, [EventReceiver; 2]) {
        let [(normal, first), (warnings, second)] = [QUEUE_LENGTH; 2].map(mpsc::channel);
        (Self { normal, warnings, dropped }, [first, second])
    }

    pub fn push(&self, held: &Arc<HeldPartition>, trace_span: SpanHandle, about: &Meta, event: Event) {
        let queue = if event.is_normal() { &self.normal } else { &self.warnings };
        let (work, time, queued_at) = (held.begin(WorkKind::Event), Timestamp::now(), Instant::now());
        let queued = QueuedEvent { work, trace_span, about: about.clone(), event, time, queued_at };
        if queue.try_send(Box::new(queued)).is_err() {
            self.dropped.inc();
        }
    }
}

/// Sends a controller's Events, one of each queue at a time, for as long as the process runs.
pub(crate) async fn deliver_events(context: Arc<ClientContext>, [first, second]: [EventReceiver; 2]) {
    tokio::join!(deliver(context.clone(), first), deliver(context, second));
}

async fn deliver(context: Arc<ClientContext>, mut queue: EventReceiver) {
    let mut recorder =
        EventRecorder { context, spam_filter: SpamFilter::default(), series: LruCache::sparse(HISTORY) };
    while let Some(queued) = queue.recv().await {
        let held = queued.work.held();
        if !recorder.spam_filter.allow(&queued.about.uid, queued.event.event_type, Instant::now()) {
            continue;
        }
        let is_backlog = recorder.context.backlog.is_active(Instant::now());
        let pause = queued.event.pause(queued.queued_at.elapsed(), queue.len(), is_backlog);
        if !pause.is_zero() {
            let _ = timeout(pause, held.draining()).await;
        }
        // A request's future is large, and would otherwise be part of each idle recorder.
        let send = Box::pin(recorder.send(&queued));
        let sent = tokio::select! {
            sent = send => sent.inspect_err(|error| debug!(%error, "dropping an Event")).is_ok(),
            () = held.ended() => false,
        };
        if !sent {
            recorder.context.events.dropped.inc();
        }
    }
}

/// Sends queued Events, or raises the count of one that was sent before.
struct EventRecorder {
    context: Arc<ClientContext>,
    spam_filter: SpamFilter,
    /// For each object and message, the time of the stored Event, which gives its name, and its count.
    series: LruCache<Digest, (Timestamp, u32)>,
}

impl EventRecorder {
    async fn send(&mut self, queued: &QueuedEvent) -> Result<(), RequestError> {
        let QueuedEvent { work, trace_span, about, event, time, .. } = queued;
        let (events, client) = (Resource::of::<core::Event>(), &self.context.as_controller);
        let namespace =
            if about.namespace.is_empty() { Namespace::from("default") } else { about.namespace.clone() };
        let id = Digest::of(&(&about.uid, &about.name, event));
        if let Some((first, count)) = self.series.get_mut(&id) {
            *count = count.saturating_add(1);
            let patch = json!({"count": count, "lastTimestamp": Time(*time)});
            let name = event_name(about, *first);
            let request =
                Request::get(&events, &namespace, &name).patch("application/merge-patch+json", &patch);
            match client.send(work.held(), trace_span, &request).await {
                // Events expire.
                Err(error) if error.is(Failure::NotFound) => {}
                response => return response.map(drop),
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
            "type": event.event_type, "reason": event.reason, "message": event.message, "count": 1,
            "firstTimestamp": Time(*time), "lastTimestamp": Time(*time),
            "source": {"component": self.context.event_source}, "reportingComponent": self.context.event_source,
        });
        // The response is not read, and protobuf costs the API server least.
        let request = Request::list(&events, &namespace).create(&body).accepting(Representation::Protobuf);
        client.send(work.held(), trace_span, &request).await?;
        self.series.put(id, (*time, 1));
        Ok(())
    }
}

fn event_name(about: &Meta, time: Timestamp) -> Name {
    let stem: String = about.name.chars().take(230).collect();
    format!("{}.{:x}", stem.trim_end_matches(['-', '.']), time.as_nanosecond()).into()
}

/// A token bucket for each object and type of Event, kept as the time when it will be full again.
struct SpamFilter(LruCache<Digest, Instant>);

impl Default for SpamFilter {
    fn default() -> Self {
        Self(LruCache::sparse(HISTORY))
    }
}

impl SpamFilter {
    fn allow(&mut self, object: &Uid, event_type: &'static str, now: Instant) -> bool {
        let full_at = self.0.get_or_insert_mut(Digest::of(&(object, event_type)), || now);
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
    fn only_normal_events_wait_for_a_backlog_and_only_within_limits() {
        let (normal, warning, zero) = (Event::normal("A", ""), Event::warning("A", ""), Duration::ZERO);
        assert_eq!(normal.pause(zero, 0, false), SEND_DELAY);
        assert_eq!(normal.pause(zero, 0, true), BACKLOG_INTERVAL);
        assert_eq!(warning.pause(zero, 0, true), SEND_DELAY);
        assert_eq!(normal.pause(MAX_BACKLOG_DELAY, 0, true), zero);
        assert_eq!(normal.pause(SEND_DELAY, QUEUE_LENGTH - 1, true), zero);
    }

    #[test]
    fn a_noisy_object_gets_a_burst_and_then_one_event_for_each_refill() {
        let (mut spam_filter, now) = (SpamFilter::default(), Instant::now());
        let mut sent = |uid: &str, event_type, at| {
            (0..100).filter(|_| spam_filter.allow(&uid.into(), event_type, at)).count()
        };
        assert_eq!(sent("a", "Normal", now), 25);
        assert_eq!(sent("a", "Warning", now), 25);
        assert_eq!(sent("b", "Normal", now), 25);
        assert_eq!(sent("a", "Normal", now + REFILL * 2), 2);
    }
}
