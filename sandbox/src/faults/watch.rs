//! Relays the events of a watch, and can hold them back, slow them down or end the watch.

use std::io;
use std::time::Duration;

use axum::body::{Body, Bytes};
use futures::stream;
use http::Response;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

const EXPIRED: &str = concat!(
    r#"{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","status":"Failure","#,
    r#""message":"too old resource version","reason":"Expired","code":410}}"#,
    "\n",
);

/// The same in protobuf: its length, the event, and in that the wrapped `Status`.
const EXPIRED_PROTOBUF: &[u8] =
    b"\0\0\0\x4e\x0a\x05ERROR\x12\x45\x0a\x43k8s\0\x0a\x0c\x0a\x02v1\x12\x06Status\
    \x12\x2f\x12\x07Failure\x1a\x18too old resource version\x22\x07Expired\x30\x9a\x03";

/// How open watches end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WatchEnd {
    /// The connection breaks.
    Broken,
    /// The server says 410.
    Expired,
}

#[derive(Clone, Default)]
pub(super) struct WatchFaults {
    /// Watches whose path has this suffix deliver nothing.
    pub held: Option<String>,
    /// Each watch whose path has this suffix delivers at most so many bytes a second.
    pub limited: Option<(String, u32)>,
    /// How many cuts there have been, and the last.
    pub cuts: (u64, Option<WatchEnd>),
}

struct WatchRelay {
    path: String,
    upstream: Body,
    watch_faults: watch::Receiver<WatchFaults>,
    cuts_before: u64,
    unsent: Vec<u8>,
    /// JSON has one event a line. Protobuf has each after its length.
    is_json: bool,
    /// When the bytes that were sent last have been paid for, under a limit.
    paid_at: Instant,
}

pub(super) fn relay(
    path: String,
    answer: Response<Body>,
    watch_faults: watch::Receiver<WatchFaults>,
) -> Response<Body> {
    let (head, upstream) = answer.into_parts();
    let is_json =
        head.headers.get(CONTENT_TYPE).is_none_or(|it| it.as_bytes().starts_with(b"application/json"));
    let cuts_before = watch_faults.borrow().cuts.0;
    let relay = WatchRelay {
        path,
        upstream,
        watch_faults,
        cuts_before,
        unsent: Vec::new(),
        is_json,
        paid_at: Instant::now(),
    };
    let body = Body::from_stream(stream::unfold(Some(relay), async |relay| {
        let mut relay = relay?;
        match relay.next().await {
            Ok(events) => Some((Ok(events?), Some(relay))),
            Err(WatchEnd::Expired) => {
                Some((Ok(if relay.is_json { EXPIRED.as_bytes() } else { EXPIRED_PROTOBUF }.into()), None))
            }
            Err(WatchEnd::Broken) => Some((Err(io::Error::from(io::ErrorKind::ConnectionReset)), None)),
        }
    }));
    Response::from_parts(head, body)
}

impl WatchRelay {
    /// Where the unsent event that begins at `start` ends, if all of it has come.
    fn end_of_event(&self, start: usize) -> Option<usize> {
        let rest = &self.unsent[start..];
        let length = match self.is_json {
            true => rest.iter().position(|byte| *byte == b'\n')? + 1,
            false => u32::from_be_bytes(*rest.first_chunk()?) as usize + 4,
        };
        (length <= rest.len()).then_some(start + length)
    }

    /// The next whole events, so that an injected 410 never lands inside one. `None` when the watch has ended.
    async fn next(&mut self) -> Result<Option<Bytes>, WatchEnd> {
        loop {
            let WatchFaults { held, limited, cuts } = self.watch_faults.borrow_and_update().clone();
            if let (true, Some(cut)) = (cuts.0 > self.cuts_before, cuts.1) {
                return Err(cut);
            }
            let flows = held.is_none_or(|end| !self.path.ends_with(&end));
            let rate = limited.filter(|(end, _)| self.path.ends_with(end)).map(|(_, rate)| rate.max(1));
            let ends = std::iter::successors(self.end_of_event(0), |end| self.end_of_event(*end));
            let end = ends.take(if rate.is_some() { 1 } else { usize::MAX }).last();
            let now = Instant::now();
            if let Some(end) = end.filter(|_| flows && (rate.is_none() || self.paid_at <= now)) {
                self.paid_at =
                    now + rate.map_or(Duration::ZERO, |rate| Duration::from_secs(end as u64) / rate);
                return Ok(Some(self.unsent.drain(..end).collect::<Vec<_>>().into()));
            }
            tokio::select! {
                changed = self.watch_faults.changed() => changed.map_err(|_| WatchEnd::Broken)?,
                () = sleep_until(self.paid_at), if flows && end.is_some() => {}
                frame = self.upstream.frame(), if flows && end.is_none() => match frame {
                    Some(frame) => self.unsent.extend(frame.map_err(|_| WatchEnd::Broken)?.into_data().unwrap_or_default()),
                    None => return Ok(None),
                },
            }
        }
    }
}
