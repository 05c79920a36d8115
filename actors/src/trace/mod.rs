//! A span for each reconcile and each of its requests. A [`SpanSink`] decides which are kept, and where they go.

mod conventions;
mod roots;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::SystemTime;

use http::HeaderValue;
use opentelemetry::trace::{SpanKind, Status};
use opentelemetry::{KeyValue, SpanId, TraceId};
use shoal_shard::Identity;

pub(crate) use self::conventions::object_attributes;
use self::roots::{TraceRoot, TraceRoots};
use crate::cache::{Informers, UntypedChange};
use crate::object::{Key, Meta};

/// A span that has ended.
pub struct FinishedSpan {
    /// Its trace.
    pub trace: TraceId,
    /// Its own ID.
    pub id: SpanId,
    /// Its parent's, which is invalid for the root of a trace.
    pub parent: SpanId,
    /// Its name.
    pub name: Cow<'static, str>,
    /// `Client` for a request.
    pub kind: SpanKind,
    /// When it began.
    pub began: SystemTime,
    /// What it was about.
    pub attributes: Vec<KeyValue>,
    /// How it ended.
    pub status: Status,
}

/// Takes spans. Neither method may block.
pub trait SpanSink: Send + Sync {
    /// Whether to keep a trace. The result must depend on the ID alone, so that all replicas agree.
    fn samples(&self, trace: TraceId) -> bool;

    /// Takes a span of a sampled trace at the moment when it ends.
    fn export(&self, span: FinishedSpan);
}

pub(crate) struct Tracer {
    replica: KeyValue,
    sink: Option<Arc<dyn SpanSink>>,
    roots: TraceRoots,
}

/// A span that has begun.
#[derive(Clone)]
pub(crate) struct SpanHandle {
    pub trace: TraceId,
    id: SpanId,
    parent: SpanId,
    began: SystemTime,
    /// Set if the trace is sampled.
    sink: Option<Arc<dyn SpanSink>>,
}

impl Tracer {
    pub fn new(identity: &Identity, sink: Option<Arc<dyn SpanSink>>, informers: Arc<Informers>) -> Self {
        let replica = KeyValue::new("shoal.replica", Arc::<str>::from(identity.to_string()));
        Self { replica, sink, roots: TraceRoots::new(informers) }
    }

    pub fn replica(&self) -> KeyValue {
        self.replica.clone()
    }

    /// Notes a change of an object that is a key. If a trace begins with it, the key's owner exports the root
    /// span.
    pub fn note(&self, change: &UntypedChange, is_owner: bool) {
        let Some((root, object, verb)) = self.roots.begin(change).filter(|_| is_owner) else { return };
        let span = SpanHandle { id: root.span(), ..self.begin_span(root.trace(), SpanId::INVALID) };
        span.end(SpanKind::Internal, || {
            let mut attributes = key_attributes(&object.key());
            attributes.extend([KeyValue::new("shoal.generation", object.generation), self.replica()]);
            (format!("{} {verb}", object.resource.kind()).into(), attributes, Status::Unset)
        });
    }

    /// Begins a reconcile's span, in the running trace of the first of `objects` that has one, or else in a
    /// new trace.
    pub fn begin<'a>(&self, objects: impl IntoIterator<Item = &'a Meta>) -> SpanHandle {
        let root: Option<TraceRoot> = objects.into_iter().find_map(|object| self.roots.of(object));
        match root {
            Some(root) => self.begin_span(root.trace(), root.span()),
            None => self.begin_span(rand::random_range(1..=u128::MAX).into(), SpanId::INVALID),
        }
    }

    fn begin_span(&self, trace: TraceId, parent: SpanId) -> SpanHandle {
        let sink = self.sink.as_ref().filter(|sink| sink.samples(trace)).cloned();
        SpanHandle { trace, id: new_span_id(), parent, began: SystemTime::now(), sink }
    }
}

/// The attributes that say which key a span is about.
pub(crate) fn key_attributes(key: &Key) -> Vec<KeyValue> {
    let mut attributes = object_attributes(&key.group, &key.kind, &key.namespace, &key.name);
    attributes.push(KeyValue::new("shoal.key", key.to_string()));
    attributes
}

fn new_span_id() -> SpanId {
    rand::random_range(1..=u64::MAX).into()
}

impl SpanHandle {
    /// For work that belongs to no trace.
    pub fn none() -> Self {
        let (id, parent) = (SpanId::INVALID, SpanId::INVALID);
        Self { trace: TraceId::INVALID, id, parent, began: SystemTime::UNIX_EPOCH, sink: None }
    }

    /// Begins a child span, if the trace is sampled.
    pub fn child(&self) -> Option<Self> {
        let sink = Some(self.sink.clone()?);
        Some(Self { trace: self.trace, id: new_span_id(), parent: self.id, began: SystemTime::now(), sink })
    }

    /// The W3C header by which a traced API server adds its own spans.
    pub fn traceparent(&self) -> Option<HeaderValue> {
        format!("00-{}-{}-01", self.trace, self.id).try_into().ok()
    }

    /// `describe` gives the name, attributes and status, and is called only if the trace is sampled.
    pub fn end(&self, kind: SpanKind, describe: impl FnOnce() -> (Cow<'static, str>, Vec<KeyValue>, Status)) {
        if let Some(sink) = &self.sink {
            let (name, attributes, status) = describe();
            let Self { trace, id, parent, began, .. } = *self;
            sink.export(FinishedSpan { trace, id, parent, name, kind, began, attributes, status });
        }
    }
}
