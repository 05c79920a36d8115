//! `shoal explain`: how an object is doing, down to its children.

use std::time::Duration;

use anyhow::Result;
use shoal_proto::v1::{ExplainRequest, ExplainResponse, Explanation};

use super::object::PerObject;
use super::object_session::ObjectSession;
use super::watch::Query;
use super::{ObjectQueryArgs, warn_of_unreachable};
use crate::cli::output::plain;

struct ExplainQuery<'a>(ObjectSession<'a>);

pub async fn run(ObjectQueryArgs { objects, watch, common }: ObjectQueryArgs) -> Result<()> {
    watch.print(ExplainQuery(ObjectSession::start(&objects, &common).await?), common.output).await
}

impl Query for ExplainQuery<'_> {
    type Answer = PerObject<ExplainResponse>;

    const POLL: Duration = Duration::from_secs(2);

    async fn ask(&mut self) -> Result<Self::Answer> {
        self.0.ask(async |clients, key| clients.admin.explain(ExplainRequest { key }).await).await
    }

    fn text(&self, responses: &Self::Answer) -> String {
        let text = |response: &ExplainResponse| {
            let mut lines = vec![response.verdict.clone(), String::new()];
            lines.extend(response.object.iter().flat_map(tree));
            Vec::from_iter(lines.iter().map(|line| plain(line.trim_end()))).join("\n")
        };
        Vec::from_iter(responses.items.iter().map(text)).join("\n\n")
    }

    fn warn(&self, responses: &Self::Answer) {
        warn_of_unreachable(responses.items.iter().flat_map(|it| &it.unreachable));
    }
}

fn tree(object: &Explanation) -> Vec<String> {
    let (key, place) = (object.key.clone().unwrap_or_default(), object.location.clone().unwrap_or_default());
    let owner = if place.owner.is_empty() { "no owner" } else { &place.owner };
    let mut branches: Vec<_> = object.children.iter().map(tree).collect();
    let rest =
        [(object.omitted_children, "no worse than these"), (object.unexamined_children, "not examined")];
    branches.extend(
        rest.iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| vec![format!("{count} more, {what}")]),
    );

    let mut lines = vec![format!("{key}: {} ({owner})", object.health().word())];
    let stem = if branches.is_empty() { ' ' } else { '│' };
    let failed =
        object.controllers.iter().filter_map(|it| it.last.as_ref()).filter(|it| !it.error.is_empty());
    let traces: Vec<_> = failed.map(|it| it.trace_id.clone()).filter(|it| !it.is_empty()).collect();
    for (label, facts) in
        [("sees", &object.sees), ("waits for", &object.waits_for), ("next", &object.next), ("trace", &traces)]
    {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        lines.extend(labels.zip(facts).map(|(label, fact)| format!("{stem}  {label:<9}  {fact}")));
    }
    for (index, branch) in branches.iter().enumerate() {
        let (first, later) =
            if index + 1 == branches.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        let prefixes = [first].into_iter().chain(std::iter::repeat(later));
        lines.extend(prefixes.zip(branch).map(|(prefix, line)| format!("{prefix}{line}")));
    }
    lines
}
