//! Pod ranges and load balancer addresses, whose allocators keep records in Leases that each version must read.
//!
//! An allocator goes on from the last value in its record. The first value is freed at the start, so a version that
//! cannot read the other's record gives that one out again.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Service};
use serde_json::{Value, json};
use shoal_harness::Cluster;

const NS: &str = "balancers";
const RANGE: &str = "/spec/podCIDR";
const ADDRESS: &str = "/status/loadBalancer/ingress/0/ip";

/// Writes the cloud's configuration, and returns the flags that turn both allocators on.
pub fn flags(cluster: &Cluster) -> Result<Vec<String>> {
    let config = cluster.dir().join("machines.yaml");
    std::fs::write(
        &config,
        "machines: []\npools: [{name: all, addresses: [198.51.100.1-198.51.100.99]}]\n...\n",
    )?;
    let flags = [
        "--controllers=*,-cloud-node-controller,-cloud-node-lifecycle-controller,-route",
        "--allocate-node-cidrs",
        "--cluster-cidr=10.244.0.0/16",
        "--cloud-provider=static",
        &format!("--cloud-config={}", config.display()),
        // The nodes that ask for ranges have no kubelets.
        "--node-startup-grace-period=1h",
    ];
    Ok(flags.map(String::from).into())
}

/// Numbered pairs of a Node and a LoadBalancer Service.
pub struct Allocations<'a> {
    cluster: &'a Cluster,
    /// The number of the next pair.
    next: usize,
}

impl<'a> Allocations<'a> {
    /// Makes two pairs, and deletes the first.
    pub async fn start(cluster: &'a Cluster) -> Result<Self> {
        cluster.namespace(NS).await?;
        let mut allocations = Self { cluster, next: 0 };
        allocations.add().await?;
        allocations.add().await?;
        cluster.delete::<Node>("", &name(0)).await?;
        cluster.delete::<Service>(NS, &name(0)).await?;
        cluster.wait_gone::<Service>(NS, &name(0)).await?;
        Ok(allocations)
    }

    /// Makes one more pair, and checks that it gets the next range and address, and that the records say so.
    pub async fn add(&mut self) -> Result<()> {
        let (cluster, number) = (self.cluster, self.next);
        self.next += 1;
        let (name, range, address) = (name(number), self.range(number), address(number));
        // The taint keeps DaemonSets off the node.
        let spec = json!({"taints": [{"key": "unused", "effect": "NoSchedule"}]});
        cluster.create::<Node>("", &json!({"metadata": {"name": name}, "spec": spec})).await?;
        let spec = json!({"type": "LoadBalancer", "ports": [{"port": 80}]});
        cluster.create::<Service>(NS, &json!({"metadata": {"name": name}, "spec": spec})).await?;
        let node = cluster.wait_for::<Node>("", &name, RANGE, &*range).await?;
        let service = cluster.wait_for::<Service>(NS, &name, ADDRESS, &*address).await?;

        // A reservation stays in its record until the next allocation.
        let uid = |object: &Value| object["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
        let record = self.record("pod-ranges").await?;
        let is_whole = record["last"] == json!([range]) && record["reserved"][uid(&node)] == json!([range]);
        ensure!(is_whole, "after {range} was given out, the record is {record}");
        let record = self.record("load-balancers").await?;
        let reserved = &record["reserved"][uid(&service)];
        let is_whole = record["last"] == json!({"IPv4": address})
            && reserved["addresses"] == json!([address])
            && reserved["revision"].is_u64();
        ensure!(is_whole, "after {address} was given out, the record is {record}");
        Ok(())
    }

    /// Checks that every pair still has what it was given.
    pub async fn check(&self) -> Result<()> {
        for number in 1..self.next {
            let node = self.cluster.get::<Node>("", &name(number)).await?;
            ensure!(node.pointer(RANGE) == Some(&self.range(number).into()), "{node}");
            let service = self.cluster.get::<Service>(NS, &name(number)).await?;
            ensure!(service.pointer(ADDRESS) == Some(&address(number).into()), "{service}");
        }
        Ok(())
    }

    /// The sandbox's own nodes have the first ranges.
    fn range(&self, number: usize) -> String {
        format!("10.244.{}.0/24", self.cluster.nodes().names().len() + number)
    }

    async fn record(&self, name: &str) -> Result<Value> {
        let lease = self.cluster.get::<Lease>("kube-system", &format!("shoal-record-{name}")).await?;
        let text = lease["metadata"]["annotations"]["shoal.dev/record"].as_str();
        Ok(serde_json::from_str(text.with_context(|| format!("no record in {lease}"))?)?)
    }
}

fn name(number: usize) -> String {
    format!("pair-{number}")
}

fn address(number: usize) -> String {
    format!("198.51.100.{}", number + 1)
}
