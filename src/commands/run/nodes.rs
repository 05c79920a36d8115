//! The flags of the node controllers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ArgAction;
use ipnet::IpNet;
use shoal_controllers::parse_range;
use shoal_controllers::{NodeSettings, PodRanges};

use shoal_operator::internal::duration;

use super::shared_flags::SharedFlags;

#[derive(clap::Args)]
#[group(id = "nodes")]
pub struct Flags {
    /// How long a node is unhealthy before its eviction may begin, so that nodes which fail together are
    /// counted together
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration)]
    node_monitor_period: Duration,
    /// How long a node may be silent before it is marked Unknown; several of a kubelet's heartbeats
    #[arg(long, value_name = "DURATION", default_value = "50s", value_parser = positive_duration)]
    node_monitor_grace_period: Duration,
    /// The same for a node that has never posted its status
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = positive_duration)]
    node_startup_grace_period: Duration,
    /// Unhealthy nodes a second whose eviction begins, in each zone and for all replicas together
    #[arg(long, value_name = "RATE", default_value_t = NodeSettings::default().eviction_rate)]
    #[arg(value_parser = not_negative, allow_negative_numbers = true)]
    node_eviction_rate: f32,
    /// The same in an unhealthy zone that is large; in a small one no eviction begins
    #[arg(long, value_name = "RATE", default_value_t = NodeSettings::default().secondary_eviction_rate)]
    #[arg(value_parser = not_negative, allow_negative_numbers = true)]
    secondary_node_eviction_rate: f32,
    /// The share of a zone's nodes, three at least, whose failure makes it unhealthy
    #[arg(long, value_name = "FRACTION", default_value_t = NodeSettings::default().unhealthy_zone_threshold)]
    #[arg(value_parser = not_negative, allow_negative_numbers = true)]
    unhealthy_zone_threshold: f32,
    /// A zone with more nodes than this is large
    #[arg(long, value_name = "COUNT", default_value_t = NodeSettings::default().large_zone_threshold)]
    large_cluster_size_threshold: usize,
    /// How many ended pods may exist before the oldest are deleted; 0 or less means any number
    #[arg(long, value_name = "COUNT", default_value_t = 12_500, allow_negative_numbers = true)]
    terminated_pod_gc_threshold: i32,
    /// Give each node its pod ranges, from --cluster-cidr
    #[arg(long, value_name = "BOOL", default_value_t = false, default_missing_value = "true")]
    #[arg(num_args = 0..=1, action = ArgAction::Set, value_parser = clap::builder::BoolishValueParser::new())]
    pub(super) allocate_node_cidrs: bool,
    /// The pods' range, or an IPv4 and an IPv6 range with a comma between; no effect without
    /// --allocate-node-cidrs
    #[arg(long, value_name = "RANGES", default_value = "", hide_default_value = true)]
    cluster_cidr: String,
    /// The Services' ranges, which no node is given; no effect without --allocate-node-cidrs
    #[arg(long, value_name = "RANGES", default_value = "", hide_default_value = true)]
    service_cluster_ip_range: String,
    /// The prefix length of a node's range in a single-stack cluster [default: 24 for IPv4, 64 for IPv6]
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size: Option<u8>,
    /// The prefix length of a node's IPv4 range [default: 24]
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size_ipv4: Option<u8>,
    /// The prefix length of a node's IPv6 range [default: 64]
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size_ipv6: Option<u8>,
    /// How pod ranges are chosen
    #[arg(long, value_name = "TYPE", value_parser = ["RangeAllocator"])]
    cidr_allocator_type: Option<String>,
}

impl Flags {
    pub fn resolve(&self) -> Result<NodeSettings> {
        let mut settings = NodeSettings::default();
        settings.monitor_period = self.node_monitor_period;
        settings.monitor_grace = self.node_monitor_grace_period;
        settings.startup_grace = self.node_startup_grace_period;
        settings.eviction_rate = self.node_eviction_rate;
        settings.secondary_eviction_rate = self.secondary_node_eviction_rate;
        settings.unhealthy_zone_threshold = self.unhealthy_zone_threshold;
        settings.large_zone_threshold = self.large_cluster_size_threshold;
        settings.ended_pod_threshold = self.terminated_pod_gc_threshold.try_into().unwrap_or(0);
        settings.pod_ranges = self.allocate_node_cidrs.then(|| self.pod_ranges()).transpose()?;
        Ok(settings)
    }

    /// The flags that decide which ranges nodes get.
    pub fn shared(&self) -> Result<SharedFlags> {
        if !self.allocate_node_cidrs {
            return Ok(SharedFlags::new());
        }
        let (pods, masks): (Vec<_>, Vec<_>) = self.masked_ranges()?.into_iter().unzip();
        let flags = [
            ("--cluster-cidr", format!("{pods:?}")),
            ("--node-cidr-mask-size", format!("{masks:?}")),
            ("--service-cluster-ip-range", format!("{:?}", self.service_ranges()?)),
        ];
        Ok(flags.map(|(flag, value)| (flag.into(), value)).into())
    }

    fn pod_ranges(&self) -> Result<PodRanges> {
        PodRanges::new(&self.masked_ranges()?, &self.service_ranges()?).context("cannot use --cluster-cidr")
    }

    fn service_ranges(&self) -> Result<Vec<IpNet>> {
        ranges(&self.service_cluster_ip_range, "--service-cluster-ip-range")
    }

    /// Each of the pods' ranges, with the prefix length of a node's part of it.
    fn masked_ranges(&self) -> Result<Vec<(IpNet, u8)>> {
        let pods = ranges(&self.cluster_cidr, "--cluster-cidr")?;
        // To kube-controller-manager, 0 means unset.
        let [any, v4, v6] =
            [self.node_cidr_mask_size, self.node_cidr_mask_size_ipv4, self.node_cidr_mask_size_ipv6]
                .map(|mask| mask.filter(|mask| *mask > 0));
        ensure!(!pods.is_empty(), "--allocate-node-cidrs needs --cluster-cidr");
        ensure!(
            any.is_none() || (pods.len() == 1 && v4.or(v6).is_none()),
            "--node-cidr-mask-size is for a single range, and stands alone; use --node-cidr-mask-size-ipv4 and -ipv6"
        );
        for (mask, version) in [(v4, 4), (v6, 6)] {
            let has_range = pods.iter().any(|range| range.addr().is_ipv4() == (version == 4));
            ensure!(
                mask.is_none() || has_range,
                "--node-cidr-mask-size-ipv{version} needs an IPv{version} range in --cluster-cidr"
            );
        }
        let masked = |range: IpNet| match range {
            IpNet::V4(_) => (range, any.or(v4).unwrap_or(24)),
            IpNet::V6(_) => (range, any.or(v6).unwrap_or(64)),
        };
        Ok(pods.into_iter().map(masked).collect())
    }
}

fn ranges(list: &str, flag: &str) -> Result<Vec<IpNet>> {
    let parse = |text| {
        parse_range(text).with_context(|| format!("{flag}: {text:?} is not a range such as 10.244.0.0/16"))
    };
    list.split(',').map(str::trim).filter(|text| !text.is_empty()).map(parse).collect()
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|it| !it.is_zero()).ok_or_else(|| "every node would count as silent".into())
}

fn not_negative(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|it: &f32| it.is_finite() && *it >= 0.0).ok_or("expected a number, 0 or more")
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn resolve(line: &str) -> Result<NodeSettings> {
        let command = Flags::augment_args(clap::Command::new("run").no_binary_name(true));
        Flags::from_arg_matches(&command.try_get_matches_from(line.split_whitespace())?)?.resolve()
    }

    #[test]
    fn the_defaults_are_the_librarys_and_ranges_need_their_switch() {
        let settings = resolve("--cluster-cidr=nonsense").unwrap();
        assert_eq!(format!("{settings:?}"), format!("{:?}", NodeSettings::default()));
        let dual = "--allocate-node-cidrs --cluster-cidr=fd00::/56,10.0.0.0/16 --node-cidr-mask-size-ipv4=26";
        let expected = [("fd00::/56".parse().unwrap(), 64), ("10.0.0.0/16".parse().unwrap(), 26)];
        assert_eq!(resolve(dual).unwrap().pod_ranges, PodRanges::new(&expected, &[]).ok());
    }

    #[test]
    fn flags_that_cannot_be_honoured_are_named() {
        let cases = [
            ("", "needs --cluster-cidr"),
            ("--cluster-cidr=10.0.0.0", "\"10.0.0.0\" is not a range"),
            ("--cluster-cidr=10.0.0.0/25", "must be from 25 to 32"),
            ("--cluster-cidr=10.0.0.0/16,10.1.0.0/16", "one IPv4 and one IPv6"),
            ("--cluster-cidr=10.0.0.0/16,fd00::/56 --node-cidr-mask-size=24", "for a single range"),
            ("--cluster-cidr=10.0.0.0/16 --node-cidr-mask-size-ipv6=64", "needs an IPv6 range"),
            ("--cidr-allocator-type=CloudAllocator", "RangeAllocator"),
            ("--node-eviction-rate=NaN", "0 or more"),
            ("--node-monitor-grace-period=0", "count as silent"),
        ];
        for (line, expected) in cases {
            let message = format!("{:#}", resolve(&format!("--allocate-node-cidrs {line}")).unwrap_err());
            assert!(message.contains(expected), "{line}: {message}");
        }
    }
}
