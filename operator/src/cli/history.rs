//! `shoal history`: what happened to an object and its children, and why.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use jiff::Timestamp;
use shoal_proto::v1::{GetHistoryRequest, GetHistoryResponse, HistoryEntry, Key};

use super::object::PerObject;
use super::object_session::ObjectSession;
use super::output::plain;
use super::watch::Query;
use super::{ObjectQueryArgs, warn_of_unreachable};

struct HistoryQuery<'a>(ObjectSession<'a>);

pub async fn run(ObjectQueryArgs { objects, watch, common }: ObjectQueryArgs) -> Result<()> {
    watch.print(HistoryQuery(ObjectSession::start(&objects, &common).await?), common.output).await
}

impl Query for HistoryQuery<'_> {
    type Answer = PerObject<GetHistoryResponse>;

    const POLL: Duration = Duration::from_secs(2);

    async fn ask(&mut self) -> Result<Self::Answer> {
        self.0
            .ask(async |clients, key| clients.diagnostics.get_history(GetHistoryRequest { key }).await)
            .await
    }

    fn text(&self, responses: &Self::Answer) -> String {
        let text = |(key, response): (&Key, &GetHistoryResponse)| {
            let mut lines = Vec::from_iter(response.entries.iter().map(line));
            match (lines.len(), response.omitted_entries) {
                (0, _) => lines.push(format!("The ring remembers no write to {key} or its children.")),
                (_, 0) => {}
                (_, earlier) => lines.insert(0, format!("{earlier} earlier entries are left out.")),
            }
            Vec::from_iter(lines.iter().map(|line| plain(line))).join("\n")
        };
        Vec::from_iter(self.0.keys.items.iter().zip(&responses.items).map(text)).join("\n\n")
    }

    fn warn(&self, responses: &Self::Answer) {
        warn_of_unreachable(responses.items.iter().take(1).flat_map(|it| &it.unreachable));
    }
}

fn line(entry: &HistoryEntry) -> String {
    let HistoryEntry { controller, replica, reason, trace_id, .. } = entry;
    let time = entry
        .time
        .and_then(|it| Timestamp::try_from(SystemTime::try_from(it).ok()?).ok())
        .unwrap_or_default();
    let done = match (entry.verb.as_str(), entry.subresource.as_str()) {
        ("create", _) => "created",
        ("delete", _) => "deleted",
        (_, "scale") => "scaled",
        _ => "changed",
    };
    let start = format!("{time:.0}  {} {done} by", entry.object.clone().unwrap_or_default());
    match controller.is_empty() {
        true => format!("{start} someone else: {reason}"),
        false => format!("{start} {controller} on {replica}, as {reason} (trace {trace_id})"),
    }
}
