//! `shoal keys`: what the controllers are doing with each key.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use jiff::Timestamp;
use shoal_proto::v1::{KeyState, KeyStatus, ListKeysRequest, ListKeysResponse};

use super::connect::AdminSession;
use super::object::SYNTHETIC;
use super::watch::{Query, WatchFlag};
use super::{CommonArgs, warn_of_unreachable};
use crate::cli::output::table;
use crate::diagnosis::human_duration;

const STATES: [&str; 5] = ["idle", "queued", "running", "scheduled", "failing"];
/// The JSON has all of an error.
const ERROR_WIDTH: usize = 240;

#[derive(clap::Args)]
pub struct Args {
    /// Only the keys whose last reconcile failed, or whose present one hangs
    #[arg(long, conflicts_with = "state")]
    failing: bool,
    /// Only the keys in these states
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = STATES)]
    state: Vec<String>,
    /// Only this controller's keys
    #[arg(long, value_name = "NAME")]
    controller: Option<String>,
    /// Only the keys in this namespace
    #[arg(short, long, value_name = "NAMESPACE")]
    namespace: Option<String>,
    /// The keys in all namespaces and in the cluster scope, which is the default
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// List at most this many; 0 for all
    #[arg(long, value_name = "COUNT", default_value_t = 1000)]
    limit: u32,
    #[command(flatten)]
    watch: WatchFlag,
    #[command(flatten)]
    common: CommonArgs,
}

struct KeysQuery<'a> {
    admin: AdminSession<'a>,
    request: ListKeysRequest,
    limit: u32,
    is_only_failing: bool,
}

pub async fn run(args: Args, aliases: &[(&str, &str)]) -> Result<()> {
    let cluster = args.common.open().await?;
    let named = args
        .state
        .iter()
        .filter_map(|it| KeyState::from_str_name(&format!("KEY_STATE_{}", it.to_uppercase())));
    let query = KeysQuery {
        admin: AdminSession::start(&args.common, &cluster).await?,
        request: ListKeysRequest {
            controller: cluster.controller(args.controller.as_deref(), aliases),
            namespace: args.namespace.filter(|_| !args.all_namespaces).unwrap_or_default(),
            states: named.chain(args.failing.then_some(KeyState::Failing)).map(Into::into).collect(),
            ..ListKeysRequest::default()
        },
        limit: if args.limit == 0 { u32::MAX } else { args.limit },
        is_only_failing: args.failing,
    };
    args.watch.print(query, args.common.output).await
}

impl Query for KeysQuery<'_> {
    type Answer = ListKeysResponse;

    const POLL: Duration = Duration::from_secs(2);

    async fn ask(&mut self) -> Result<ListKeysResponse> {
        let mut all = ListKeysResponse::default();
        loop {
            let request = ListKeysRequest {
                page_size: self.limit - all.keys.len() as u32,
                page_token: all.next_page_token,
                ..self.request.clone()
            };
            let page = self.admin.call(async |clients| clients.admin.list_keys(request).await).await?;
            all.keys.extend(page.keys);
            for missing in page.unreachable {
                if all.unreachable.iter().all(|it| it.identity != missing.identity) {
                    all.unreachable.push(missing);
                }
            }
            (all.total, all.next_page_token) = (page.total, page.next_page_token);
            if all.next_page_token.is_empty() || all.keys.len() >= self.limit as usize {
                return Ok(all);
            }
        }
    }

    fn text(&self, all: &ListKeysResponse) -> String {
        match all.keys.is_empty() {
            true if self.is_only_failing => "No key is failing.".into(),
            true => "No key matches.".into(),
            false => table(
                ["KIND", "OBJECT", "CONTROLLER", "OWNER", "STATE", "FAILURES", "NEXT", "ERROR"],
                all.keys.iter().map(row),
            ),
        }
    }

    fn warn(&self, all: &ListKeysResponse) {
        if !all.next_page_token.is_empty() {
            eprintln!("These are the first {} of {}; --limit=0 lists all.", all.keys.len(), all.total);
        }
        warn_of_unreachable(&all.unreachable);
    }
}

fn row(status: &KeyStatus) -> [String; 8] {
    let key = status.key.clone().unwrap_or_default();
    let next = status.next_run.and_then(|at| Timestamp::try_from(SystemTime::try_from(at).ok()?).ok());
    let mut error = status.last.as_ref().map(|last| last.error.clone()).unwrap_or_default();
    if let Some((at, _)) = error.char_indices().nth(ERROR_WIDTH) {
        error.replace_range(at.., "…");
    }
    [
        if key.group == SYNTHETIC { format!("{}.{SYNTHETIC}", key.kind) } else { key.kind.clone() },
        key.path(),
        status.controller.clone(),
        status.owner.clone(),
        status.state().word(),
        status.failures.to_string(),
        next.map_or("-".into(), |at| format!("in {}", human_duration(at.duration_since(Timestamp::now())))),
        error,
    ]
}
