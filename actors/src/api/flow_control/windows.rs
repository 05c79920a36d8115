//! Decides which of a controller's requests may be in flight. It does no I/O, and time is an argument.
//!
//! The limit is a window, as in TCP. It grows while latency stays near the lowest seen, shrinks when requests
//! queue, and halves on a `429`. So a controller uses an idle API server fully, and backs off from a busy one.
//!
//! A slow admission webhook also raises latency, but only for the requests that it matches. So requests are
//! grouped into *flows* by namespace, kind and method, and three rules keep one flow from slowing the others:
//!
//! - For the others, a flow takes up at most a quarter of the window, however much of it the flow uses.
//! - Slow responses in a single namespace shrink only the windows of its own flows.
//! - If a slow request was overtaken by a fast write, then the API server is not busy, and the flow is
//!   *delayed*. Delayed flows share a second window of the largest size, until they are fast again.

use std::collections::{HashMap, VecDeque};
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use http::Method;
use lru::LruCache;

use crate::api::{REQUEST_TIMEOUT, Request};
use crate::object::{Namespace, Text};

const MIN_WINDOW: f64 = 4.0;
const FIRST_WINDOW: f64 = 16.0;
const MAX_WINDOW: f64 = 64.0;
/// Below this latency, even the smallest window allows KCM's 20 requests a second.
const MIN_DELAY: Duration = Duration::from_millis(200);
/// A write that is this many times faster than a slow request shows that the two did not wait for the same thing.
const OVERTAKING_FACTOR: u32 = 8;
/// Of the writes that are sent in each such interval, the fastest is noted.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// How long, and for how many idle flows, what was learned about them is kept.
const IDLE_RETENTION: Duration = Duration::from_secs(60);
const IDLE_FLOWS: NonZeroUsize = NonZeroUsize::new(256).unwrap();

/// What a webhook's rules select requests by.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct FlowKey {
    namespace: Namespace,
    kind: Text,
    method: Method,
}

impl FlowKey {
    pub fn of(request: &Request) -> Self {
        let target = request.target.as_ref().map(|it| (it.namespace.clone(), it.resource.kind().clone()));
        let (namespace, kind) = target.unwrap_or_default();
        Self { namespace, kind, method: request.method.clone() }
    }
}

/// Names one request. Earlier requests have lower tickets.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Ticket(u64);

/// How a request ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// A write succeeded, so its latency covers the API server's queues and etcd.
    Stored,
    Throttled,
    Other,
}

/// What sets a flow apart from the others.
#[derive(Clone, Copy, Default, PartialEq)]
struct FlowLimits {
    /// Its own window, if that is smaller than the one that it shares.
    window: Option<f64>,
    /// What its requests cost on an idle API server, if it is delayed.
    delay: Option<Duration>,
}

#[derive(Default)]
struct Flow {
    limits: FlowLimits,
    in_flight: usize,
    waiting: VecDeque<Ticket>,
}

pub(super) struct Windows {
    /// The window of the flows that are not delayed.
    shared: f64,
    /// Roughly the lowest recent latency: what a request costs when it does not queue.
    base_latency: Duration,
    /// The flows that have requests in flight or waiting.
    active: HashMap<FlowKey, Flow>,
    idle: LruCache<FlowKey, (FlowLimits, Instant)>,
    /// When recent writes were sent, in order, and how long each took.
    writes: VecDeque<(Instant, Duration)>,
    /// The last two namespaces that had a slow response, latest first, and when that came.
    slow_namespaces: [Option<(Namespace, Instant)>; 2],
    next_ticket: u64,
}

impl Windows {
    pub fn new() -> Self {
        Self {
            shared: FIRST_WINDOW,
            base_latency: Duration::from_secs(1),
            active: HashMap::new(),
            idle: LruCache::sparse(IDLE_FLOWS),
            writes: VecDeque::new(),
            slow_namespaces: [None, None],
            next_ticket: 0,
        }
    }

    /// Adds a request that waits until [`Windows::admit`] returns its ticket.
    pub fn enqueue(&mut self, key: &FlowKey, now: Instant) -> Ticket {
        let ticket = Ticket(self.next_ticket);
        self.next_ticket += 1;
        let flow = self.active.entry(key.clone()).or_insert_with(|| {
            let known = self.idle.pop(key).filter(|(_, since)| now - *since < IDLE_RETENTION);
            Flow { limits: known.map(|(limits, _)| limits).unwrap_or_default(), ..Flow::default() }
        });
        flow.waiting.push_back(ticket);
        ticket
    }

    /// The next request that there is room for. The flow with the fewest in flight goes first.
    pub fn admit(&mut self) -> Option<Ticket> {
        let windows = [self.shared as usize, MAX_WINDOW as usize];
        let class = |flow: &Flow| usize::from(flow.limits.delay.is_some());
        let counted = |flow: &Flow| flow.in_flight.min(windows[class(flow)].div_ceil(4));
        let mut used = [0; 2];
        self.active.values().for_each(|flow| used[class(flow)] += counted(flow));
        let has_room = |flow: &Flow| {
            used[class(flow)] - counted(flow) + flow.in_flight < windows[class(flow)]
                && flow.limits.window.is_none_or(|window| flow.in_flight < window as usize)
        };
        let ready = self.active.values_mut().filter(|flow| !flow.waiting.is_empty() && has_room(flow));
        let flow = ready.min_by_key(|flow| (flow.in_flight, flow.waiting.front().copied()))?;
        flow.in_flight += 1;
        flow.waiting.pop_front()
    }

    /// Removes a request, whether it is in flight or still waits.
    pub fn release(&mut self, key: &FlowKey, ticket: Ticket, now: Instant) {
        let Some(flow) = self.active.get_mut(key) else { return };
        match flow.waiting.binary_search(&ticket) {
            Ok(position) => _ = flow.waiting.remove(position),
            Err(_) => flow.in_flight -= 1,
        }
        if flow.in_flight == 0 && flow.waiting.is_empty() {
            if flow.limits != FlowLimits::default() {
                self.idle.put(key.clone(), (flow.limits, now));
            }
            self.active.remove(key);
            while self.idle.peek_lru().is_some_and(|(_, (_, since))| now - *since >= IDLE_RETENTION) {
                self.idle.pop_lru();
            }
        }
    }

    /// Adapts to the response to a request that has not been released yet.
    pub fn observe(&mut self, key: &FlowKey, sent: Instant, now: Instant, outcome: Outcome) {
        let Some(&Flow { mut limits, in_flight, .. }) = self.active.get(key) else { return };
        let latency = now - sent;
        if limits.delay.is_none() {
            // The base latency creeps up, so that an API server that is always slow is not taken for a busy one.
            self.base_latency = latency.min(self.base_latency.mul_f64(1.01) + Duration::from_micros(10));
        }
        if outcome == Outcome::Stored {
            self.note_write(sent, latency);
        }
        if outcome == Outcome::Throttled {
            limits.window = Some(scaled(self.window_of(limits), 0.5));
            self.shared = scaled(self.shared, 0.5);
        } else if latency <= self.fast_latency() {
            self.shared = grown(self.shared);
            limits = FlowLimits { window: limits.window.map(grown), delay: None };
        } else if (limits.delay.is_none() || in_flight == 1) && self.was_overtaken(sent, latency) {
            // A delayed flow is measured anew only by a request that did not queue behind its own.
            limits = FlowLimits { window: None, delay: Some(latency) };
        } else if let Some(delay) = limits.delay {
            let window = self.window_of(limits);
            limits.window = Some(if latency > delay * 2 { scaled(window, 0.95) } else { grown(window) });
            limits.delay = Some(latency.min(delay.mul_f64(1.01)));
        } else if self.note_slow_response(&key.namespace, sent, now) {
            self.shared = scaled(self.shared, 0.95);
        } else {
            limits.window = Some(scaled(self.window_of(limits), 0.95));
        }
        limits.window =
            limits.window.filter(|own| *own < self.window_of(FlowLimits { window: None, ..limits }));
        self.active.get_mut(key).into_iter().for_each(|flow| flow.limits = limits);
    }

    fn window_of(&self, limits: FlowLimits) -> f64 {
        let shared = if limits.delay.is_some() { MAX_WINDOW } else { self.shared };
        limits.window.map_or(shared, |own| own.min(shared))
    }

    /// The highest latency that shows no queueing.
    fn fast_latency(&self) -> Duration {
        self.base_latency * 4 + Duration::from_millis(50)
    }

    fn note_write(&mut self, sent: Instant, latency: Duration) {
        match self.writes.back_mut() {
            Some(last) if sent < last.0 + SAMPLE_INTERVAL => {
                if sent >= last.0 && latency < last.1 {
                    *last = (sent, latency);
                }
            }
            _ => self.writes.push_back((sent, latency)),
        }
        let outdated = self.writes.partition_point(|(at, _)| *at + REQUEST_TIMEOUT < sent);
        self.writes.drain(..outdated);
    }

    /// Whether a fast write began in the first half of a slow request. One that began later may only show that a
    /// stall of the whole API server had ended.
    fn was_overtaken(&self, sent: Instant, latency: Duration) -> bool {
        let fast = self.fast_latency().max(latency / OVERTAKING_FACTOR);
        let later = self.writes.range(self.writes.partition_point(|(at, _)| *at < sent)..);
        latency >= MIN_DELAY
            && later.take_while(|(at, _)| *at < sent + latency / 2).any(|(_, took)| *took <= fast)
    }

    /// Returns whether another namespace had a slow response too, while this request was in flight.
    fn note_slow_response(&mut self, namespace: &Namespace, sent: Instant, now: Instant) -> bool {
        let [latest, other] = &mut self.slow_namespaces;
        if let Some(earlier) = latest.replace((namespace.clone(), now)).filter(|it| it.0 != *namespace) {
            *other = Some(earlier);
        }
        other.as_ref().is_some_and(|(_, at)| *at >= sent)
    }
}

fn scaled(window: f64, factor: f64) -> f64 {
    (window * factor).max(MIN_WINDOW)
}

fn grown(window: f64) -> f64 {
    (window + window.recip()).min(MAX_WINDOW)
}

#[cfg(test)]
mod tests;
