//! `shoal routes`: programs on one node the routes that the route controller publishes.
//!
//! It only reads Nodes, and takes no part in the ring. Routes stay as they are when it stops or loses the API
//! server, so pods keep their traffic.

mod kernel;
mod plan;

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tracing::{info, warn};

use self::kernel::RoutingTable;
use self::plan::{Peer, Peers, Step};

use shoal_operator::internal::{ClusterFlags, init_logging, stop_requested};

/// How often the kernel's table is checked, as a link that goes down takes its routes along.
const REPAIR_INTERVAL: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(3);
/// Longer than the server keeps a watch, so only a dead connection reaches it.
const TIMEOUT: Duration = Duration::from_secs(330);

#[derive(clap::Args)]
#[command(mut_arg("ring", |arg| arg.hide(true)), mut_arg("ring_namespace", |arg| arg.hide(true)))]
pub struct Args {
    #[command(flatten)]
    target: ClusterFlags,
    /// The name of this machine's Node
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: String,
    /// The pods' ranges, with commas between; nothing outside them is routed
    #[arg(long, value_name = "RANGES", value_delimiter = ',', required = true)]
    cluster_cidr: Vec<IpNet>,
    /// The network namespace to program, as `ip netns` names it [default: the one that this runs in]
    #[arg(long, value_name = "NAME")]
    netns: Option<String>,
}

struct RouteAgent {
    api: Api<Node>,
    kernel: RoutingTable,
    node: String,
    cluster: Vec<IpNet>,
    /// The warnings of the previous round, which are not logged again.
    logged_warnings: BTreeSet<String>,
}

pub async fn run(args: Args) -> Result<()> {
    let stop = stop_requested()?;
    init_logging()?;
    let (api, kernel) = (Api::all(args.target.client().await?), RoutingTable { netns: args.netns });
    kernel.routes().await?;
    let agent = RouteAgent {
        api,
        kernel,
        node: args.node_name,
        cluster: args.cluster_cidr,
        logged_warnings: BTreeSet::new(),
    };
    tokio::select! {
        () = stop => Ok(()),
        result = agent.run() => result,
    }
}

impl RouteAgent {
    async fn run(mut self) -> Result<()> {
        let mut started = false;
        loop {
            let error = match self.list().await {
                Ok((mut peers, mut version)) => {
                    let known = started || peers.contains_key(&self.node);
                    ensure!(known, "there is no Node {:?}; pass this machine's with --node-name", self.node);
                    started = true;
                    loop {
                        let watch = timeout(TIMEOUT, self.watch(&mut peers, &mut version)).await;
                        if let Err(error) = watch.context("the watch fell silent").flatten() {
                            break error;
                        }
                        sleep(RETRY).await;
                    }
                }
                Err(error) => error,
            };
            warn!(cause = format!("{error:#}"), "cannot follow Nodes; keeping the routes, and retrying");
            sleep(RETRY).await;
        }
    }

    async fn list(&self) -> Result<(Peers, String)> {
        let (mut peers, mut params) = (Peers::new(), ListParams::default().limit(200));
        loop {
            let page = timeout(TIMEOUT, self.api.list(&params)).await??;
            peers.extend(page.items.iter().map(|node| (node.name_any(), Peer::of(node))));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok((peers, page.metadata.resource_version.unwrap_or_default()));
            }
        }
    }

    /// Follows one watch to its end.
    async fn watch(&mut self, peers: &mut Peers, version: &mut String) -> Result<()> {
        let mut events = pin!(self.api.watch(&WatchParams::default(), version).await?);
        let mut repair = interval(REPAIR_INTERVAL);
        repair.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let event = tokio::select! {
                event = events.next() => event.transpose()?,
                _ = repair.tick() => {
                    self.program(peers).await;
                    continue;
                }
            };
            let (changed, node) = match event {
                None => return Ok(()),
                Some(WatchEvent::Error(status)) => bail!("{}", status.message),
                Some(WatchEvent::Bookmark(mark)) => {
                    *version = mark.metadata.resource_version;
                    continue;
                }
                Some(WatchEvent::Deleted(node)) => (peers.remove(&node.name_any()).is_some(), node),
                Some(WatchEvent::Added(node) | WatchEvent::Modified(node)) => {
                    let peer = Peer::of(&node);
                    (peers.insert(node.name_any(), peer.clone()) != Some(peer), node)
                }
            };
            *version = node.resource_version().unwrap_or_default();
            if changed {
                repair.reset_immediately();
            }
        }
    }

    async fn program(&mut self, peers: &Peers) {
        let mut warnings = BTreeSet::new();
        let table = self.kernel.routes().await.map_err(|error| warnings.insert(format!("{error:#}")));
        for step in
            table.map(|table| plan::plan(peers, &self.node, &self.cluster, &table)).unwrap_or_default()
        {
            let (verb, range, via) = match step {
                Step::Add(range, via) => ("add", range, Some(via)),
                Step::Delete(range, via) => ("delete", range, via),
                Step::Skip(range, why) => {
                    warnings.insert(format!("{range} {why}"));
                    continue;
                }
            };
            match self.kernel.change(verb, range, via).await {
                Ok(()) => info!(verb, %range, via = via.map(tracing::field::display), "changed a route"),
                Err(error) => drop(warnings.insert(format!("{error:#}"))),
            }
        }
        warnings.difference(&self.logged_warnings).for_each(|cause| warn!(cause, "cannot program a route"));
        self.logged_warnings = warnings;
    }
}
