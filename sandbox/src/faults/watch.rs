//! Passes on the events of a watch, late or not at all.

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
pub enum Cut {
    /// The connection breaks.
    Broken,
    /// The server says 410.
    Expired,
}

#[derive(Clone, Default)]
pub(super) struct Weather {
    /// The watches whose path ends so deliver nothing.
    pub held: Option<String>,
    /// How many cuts there have been, and the last.
    pub cuts: (u64, Option<Cut>),
}

struct Relay {
    path: String,
    upstream: kube::client::Body,
    weather: watch::Receiver<Weather>,
    cuts_before: u64,
    unsent: Vec<u8>,
}

pub(super) fn relay(path: String, upstream: kube::client::Body, weather: watch::Receiver<Weather>) -> Body {
    let cuts_before = weather.borrow().cuts.0;
    let relay = Relay { path, upstream, weather, cuts_before, unsent: Vec::new() };
    Body::from_stream(stream::unfold(Some(relay), async |relay| {
        let mut relay = relay?;
        match relay.next().await {
            Ok(events) => Some((Ok(events?), Some(relay))),
            Err(Cut::Expired) => Some((Ok(EXPIRED.into()), None)),
            Err(Cut::Broken) => Some((Err(io::Error::from(io::ErrorKind::ConnectionReset)), None)),
        }
    }))
}

impl Relay {
    /// Whole events only, so that a 410 does not land inside one. `None` at the end.
    async fn next(&mut self) -> Result<Option<Bytes>, Cut> {
        loop {
            let Weather { held, cuts } = self.weather.borrow_and_update().clone();
            if let (true, Some(cut)) = (cuts.0 > self.cuts_before, cuts.1) {
                return Err(cut);
            }
            let flows = held.is_none_or(|end| !self.path.ends_with(&end));
            if let Some(last) = self.unsent.iter().rposition(|byte| *byte == b'\n').filter(|_| flows) {
                return Ok(Some(self.unsent.drain(..=last).collect::<Vec<_>>().into()));
            }
            tokio::select! {
                changed = self.weather.changed() => changed.map_err(|_| Cut::Broken)?,
                frame = self.upstream.frame(), if flows => match frame {
                    Some(frame) => self.unsent.extend(frame.map_err(|_| Cut::Broken)?.into_data().unwrap_or_default()),
                    None => return Ok(None),
                },
            }
        }
    }
}
