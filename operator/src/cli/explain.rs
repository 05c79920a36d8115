//! `shoal explain`: how an object is doing, down to its children.

use anyhow::Result;
use shoal_proto::v1::{ExplainRequest, Explanation};

use super::connect::failure;
use super::object::ObjectArgs;
use super::{CommonArgs, warn_of_unreachable};
use crate::cli::output::plain;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    object: ObjectArgs,
    #[command(flatten)]
    common: CommonArgs,
}

pub async fn run(Args { object, common }: Args) -> Result<()> {
    let cluster = common.open().await?;
    let key = Some(object.key(&cluster.client).await?);
    let response =
        cluster.admin().await?.explain(ExplainRequest { key }).await.map_err(failure)?.into_inner();
    common.output.print(&response, |response| {
        let mut lines = vec![response.verdict.clone(), String::new()];
        lines.extend(response.object.iter().flat_map(tree));
        Vec::from_iter(lines.iter().map(|line| plain(line.trim_end()))).join("\n")
    })?;
    warn_of_unreachable(&response.unreachable);
    Ok(())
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
