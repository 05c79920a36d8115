//! `shoal status`: all that is stuck, grouped by root cause.

use std::time::Duration;

use anyhow::{Context, Result};
use shoal_actors::Selector;
use shoal_proto::v1::{ListProblemsRequest, ListProblemsResponse, Problem};

use super::connect::AdminSession;
use super::object::Kinds;
use super::output::plain;
use super::watch::{Query, WatchFlag};
use super::{CommonArgs, warn_of_unreachable};
use crate::diagnosis::count;

/// How many objects of each problem are printed for people.
const SHOWN_OBJECTS: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Only objects of this kind, as kubectl takes it: deployment, svc, widgets.example.com
    kind: Option<String>,
    /// Only the objects in this namespace
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// The objects in all namespaces and in the cluster scope, which is the default
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Only the objects whose labels match, as in kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    /// Name every object of each problem, as JSON and YAML do
    #[arg(long)]
    all_objects: bool,
    #[command(flatten)]
    watch: WatchFlag,
    #[command(flatten)]
    common: CommonArgs,
}

struct StatusQuery<'a> {
    admin: AdminSession<'a>,
    request: ListProblemsRequest,
    shown_objects: usize,
}

pub async fn run(args: Args) -> Result<()> {
    let label_selector = args.selector.unwrap_or_default();
    if !label_selector.trim().is_empty() {
        Selector::parse(&label_selector).map_err(anyhow::Error::msg).context("in -l")?;
    }
    let cluster = args.common.open().await?;
    let namespace = args.namespace.filter(|_| !args.all_namespaces).unwrap_or_default();
    let mut request = ListProblemsRequest { namespace, label_selector, ..Default::default() };
    if let Some(wanted) = &args.kind {
        let found = Kinds::discover(&cluster.client).await?.find(wanted)?;
        (request.group, request.kind) = (found.group, found.kind);
    }
    let admin = AdminSession::start(&args.common, &cluster).await?;
    let shown_objects = if args.all_objects { usize::MAX } else { SHOWN_OBJECTS };
    args.watch.print(StatusQuery { admin, request, shown_objects }, args.common.output).await
}

impl Query for StatusQuery<'_> {
    type Answer = ListProblemsResponse;

    const POLL: Duration = Duration::from_secs(2);

    async fn ask(&mut self) -> Result<Self::Answer> {
        let request = self.request.clone();
        self.admin.call(async |clients| clients.diagnostics.list_problems(request).await).await
    }

    fn text(&self, response: &Self::Answer) -> String {
        let paragraph = |Problem { cause, objects, omitted_objects }: &Problem| {
            let total = objects.len() + *omitted_objects as usize;
            let mut lines = vec![plain(cause)];
            lines.extend(objects.iter().take(self.shown_objects).map(|key| plain(&format!("    {key}"))));
            let more = total - (lines.len() - 1);
            lines.extend((more > 0).then(|| format!("    and {more} more, {total} in all")));
            lines.join("\n")
        };
        let mut paragraphs = Vec::from_iter(response.problems.iter().map(paragraph));
        match (paragraphs.len(), response.omitted_problems) {
            (0, _) if response.unexamined.is_empty() => paragraphs.push("Nothing is stuck.".into()),
            (0, _) => paragraphs.push("Of what could be examined, nothing is stuck.".into()),
            (_, 0) => {}
            (_, more) => {
                paragraphs.push(format!("And {}; narrow the list with -n.", count(more, "more problem")))
            }
        }
        paragraphs.join("\n\n")
    }

    fn warn(&self, response: &Self::Answer) {
        warn_of_unreachable(&response.unreachable);
        if !response.unexamined.is_empty() {
            let kinds = plain(&response.unexamined.join(", "));
            eprintln!(
                "warning: this lacks {kinds}, of which the replica has no current cache, or only the metadata; ask `explain`"
            );
        }
    }
}
