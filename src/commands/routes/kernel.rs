//! The main routing table, through iproute2.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde::Deserialize;
use tokio::process::Command;

/// The routing protocol number that marks a route as ours. Linux assigns it to no routing daemon.
const PROTOCOL: &str = "211";

#[derive(Debug)]
pub struct Route {
    pub range: IpNet,
    pub via: Option<IpAddr>,
    pub ours: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Row {
    dst: String,
    gateway: Option<IpAddr>,
    protocol: String,
}

pub struct RoutingTable {
    pub netns: Option<String>,
}

impl RoutingTable {
    /// All routes but the default ones.
    pub async fn routes(&self) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in ["-4", "-6"] {
            let json = self.ip(&[family, "-json", "-Numeric", "route", "show"]).await?;
            let rows: Vec<Row> =
                serde_json::from_slice(&json).context("cannot read the output of `ip route`")?;
            routes.extend(rows.into_iter().filter_map(|row| {
                let range =
                    row.dst.parse().ok().or_else(|| row.dst.parse::<IpAddr>().ok().map(IpNet::from))?;
                Some(Route { range, via: row.gateway, ours: row.protocol == PROTOCOL })
            }));
        }
        Ok(routes)
    }

    /// Adds or deletes a route. The kernel lets neither touch one of another protocol.
    pub async fn change(&self, verb: &str, range: IpNet, via: Option<IpAddr>) -> Result<()> {
        let (range, via) = (range.to_string(), via.map(|via| via.to_string()));
        let mut args = vec!["route", verb, &range, "proto", PROTOCOL];
        args.extend(via.iter().flat_map(|via| ["via", via]));
        self.ip(&args).await.map(drop)
    }

    async fn ip(&self, args: &[&str]) -> Result<Vec<u8>> {
        let mut command = Command::new("ip");
        command.args(self.netns.iter().flat_map(|name| ["-netns", name])).args(args).kill_on_drop(true);
        let output = command.output().await.context("cannot run `ip`; install iproute2")?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let hint = if stderr.contains("not permitted") { "; run as root or with CAP_NET_ADMIN" } else { "" };
        ensure!(output.status.success(), "`ip {}` failed: {}{hint}", args.join(" "), stderr.trim());
        Ok(output.stdout)
    }
}
