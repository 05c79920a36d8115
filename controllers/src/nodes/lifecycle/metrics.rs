//! `node_collector_evictions_total`, which Kubernetes declares stable.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use shoal_actors::{Object, Setup};

use super::zones::zone;
use crate::views::node::Node;

/// Counts, for each zone, the unhealthy nodes that got their `NoExecute` taint.
#[derive(Clone, Default)]
pub struct EvictionCounter(Family<[(&'static str, String); 1], Counter>);

impl EvictionCounter {
    pub fn new(setup: &mut Setup) -> Self {
        let counter = Self::default();
        let help = "Unhealthy nodes that were tainted to evict their pods";
        setup.metrics().register("node_collector_evictions", help, counter.0.clone());
        // Every replica has every zone at zero, so that a rate sees the first step after a handover too.
        let zones = counter.clone();
        setup.tracks::<Node>(move |change| {
            if let Some(node) = change.new.filter(|_| change.alters(zone)) {
                zones.in_zone_of(node);
            }
        });
        counter
    }

    pub fn in_zone_of(&self, node: &Object<Node>) -> Counter {
        // KCM has a NUL between the two names, and existing queries match that.
        let label = match zone(node) {
            ("", "") => String::new(),
            (region, name) => format!("{region}:\0:{name}"),
        };
        self.0.get_or_create_owned(&[("zone", label)])
    }
}
