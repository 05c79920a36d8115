//! Relays the events of a watch, and can hold them back or end the watch.

use std::io;

use axum::body::{Body, Bytes};
use futures::stream;
use http_body_util::BodyExt;
use tokio::sync::watch;

const EXPIRED: &str = concat!(
    r#"{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","status":"Failure","#,
    r#""message":"too old resource version","reason":"Expired","code":410}}"#,
    "\n",
);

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
    /// How many cuts there have been, and the last.
    pub cuts: (u64, Option<WatchEnd>),
}

struct WatchRelay {
    path: String,
    upstream: kube::client::Body,
    watch_faults: watch::Receiver<WatchFaults>,
    cuts_before: u64,
    unsent: Vec<u8>,
}

pub(super) fn relay(
    path: String,
    upstream: kube::client::Body,
    watch_faults: watch::Receiver<WatchFaults>,
) -> Body {
    let cuts_before = watch_faults.borrow().cuts.0;
    let relay = WatchRelay { path, upstream, watch_faults, cuts_before, unsent: Vec::new() };
    Body::from_stream(stream::unfold(Some(relay), async |relay| {
        let mut relay = relay?;
        match relay.next().await {
            Ok(events) => Some((Ok(events?), Some(relay))),
            Err(WatchEnd::Expired) => Some((Ok(EXPIRED.into()), None)),
            Err(WatchEnd::Broken) => Some((Err(io::Error::from(io::ErrorKind::ConnectionReset)), None)),
        }
    }))
}

impl WatchRelay {
    /// The next whole events, so that an injected 410 never lands inside one. `None` when the watch has ended.
    async fn next(&mut self) -> Result<Option<Bytes>, WatchEnd> {
        loop {
            let WatchFaults { held, cuts } = self.watch_faults.borrow_and_update().clone();
            if let (true, Some(cut)) = (cuts.0 > self.cuts_before, cuts.1) {
                return Err(cut);
            }
            let flows = held.is_none_or(|end| !self.path.ends_with(&end));
            if let Some(last) = self.unsent.iter().rposition(|byte| *byte == b'\n').filter(|_| flows) {
                return Ok(Some(self.unsent.drain(..=last).collect::<Vec<_>>().into()));
            }
            tokio::select! {
                changed = self.watch_faults.changed() => changed.map_err(|_| WatchEnd::Broken)?,
                frame = self.upstream.frame(), if flows => match frame {
                    Some(frame) => self.unsent.extend(frame.map_err(|_| WatchEnd::Broken)?.into_data().unwrap_or_default()),
                    None => return Ok(None),
                },
            }
        }
    }
}
