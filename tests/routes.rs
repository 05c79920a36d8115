//! Sends traffic between the pod ranges of two network namespaces, over routes that `shoal routes` made.
//!
//! Run it as root with `cargo test --workspace --test routes`. The program is also its own two pods.

use std::io::Read;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use serde_json::json;
use shoal_harness::{Cluster, shoal, until};
use shoal_sandbox::{Output, Process, Signal};

const RANGES: &str = "--cluster-cidr=10.244.0.0/16,fd00:244::/56";
const PORT: u16 = 8080;

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().context("this test needs iproute2")?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

/// A network namespace, which is deleted on drop.
struct Netns(String);

impl Netns {
    fn new(node: &str) -> Result<Self> {
        let name = format!("shoal-test-{}-{node}", std::process::id());
        output(Command::new("ip").args(["netns", "add", &name]))
            .context("this test needs root and iproute2")?;
        Ok(Self(name))
    }

    fn ip(&self, line: &str) -> Result<String> {
        output(Command::new("ip").args(["-netns", &self.0]).args(line.split(' ')))
    }

    fn pod(&self, args: &[&str]) -> Result<Command> {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.0]).arg(env::current_exe()?).args(args);
        Ok(command)
    }

    async fn wait_for_route(&self, range: &str, present: bool) -> Result<()> {
        until(&format!("the route to {range} to come or go"), async || {
            let routes = self.ip("route show")?;
            ensure!(routes.contains(range) == present, "{routes}");
            Ok(())
        })
        .await
    }
}

impl Drop for Netns {
    fn drop(&mut self) {
        if let Err(error) = output(Command::new("ip").args(["netns", "delete", &self.0])) {
            eprintln!("{error:#}");
        }
    }
}

fn main() -> Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    match Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["serve"] => {
            let listener = TcpListener::bind(("::", PORT))?;
            loop {
                let (mut stream, client) = listener.accept()?;
                std::io::Write::write_all(&mut stream, client.ip().to_canonical().to_string().as_bytes())?;
            }
        }
        ["call", ip] => {
            let (server, mut answer) = (SocketAddr::new(ip.parse::<IpAddr>()?, PORT), String::new());
            TcpStream::connect_timeout(&server, Duration::from_secs(5))?.read_to_string(&mut answer)?;
            print!("{answer}");
        }
        _ => {
            tokio::runtime::Runtime::new()?.block_on(pods_reach_each_other())?;
            println!("test pods_reach_each_other ... ok");
        }
    }
    Ok(())
}

async fn pods_reach_each_other() -> Result<()> {
    let (one, two) = (Netns::new("1")?, Netns::new("2")?);
    one.ip(&format!("link add name eth0 type veth peer name eth0 netns {}", two.0))?;
    for (n, netns) in [(1, &one), (2, &two)] {
        netns.ip("link set dev lo up")?;
        netns.ip("link set dev eth0 up")?;
        netns.ip(&format!("address add 192.0.2.{n}/24 dev eth0"))?;
        netns.ip(&format!("address add 2001:db8::{n}/64 dev eth0 nodad"))?;
        netns.ip(&format!("address add 10.244.{n}.1/32 dev lo"))?;
        netns.ip(&format!("address add fd00:244:0:{n}::1/128 dev lo"))?;
    }
    one.ip("route add 10.244.3.0/24 via 192.0.2.99")?;
    let foreign = one.ip("route show 10.244.3.0/24")?;

    let cluster = Cluster::bare(Cluster::sandbox().nodes(0)).await?;
    let log = |name: &str| Output::Log(cluster.dir().join(format!("{name}.log")));
    let mut machines = Vec::new();
    for n in 1..=3 {
        let addresses = [format!("192.0.2.{n}"), format!("2001:db8::{n}")];
        let addresses = addresses.map(|address| json!({"type": "InternalIP", "address": address}));
        machines.push(
            json!({"name": format!("n{n}"), "providerID": format!("static://{n}"), "addresses": addresses}),
        );
        let ranges = [format!("10.244.{n}.0/24"), format!("fd00:244:0:{n}::/64")];
        let node = json!({"metadata": {"name": format!("n{n}")}, "spec": {"podCIDRs": ranges}});
        cluster.create::<Node>("", &node).await?;
    }
    let file = cluster.dir().join("machines.yaml");
    fs::write(&file, format!("machines: {}\n...\n", json!(machines)))?;
    let config = format!("--cloud-config={}", file.display());
    cluster
        .start_ring(1, &["--controllers=route,serviceaccount", "--cloud-provider=static", &config])
        .await?;

    let _servers = [
        Process::spawn(one.pod(&["serve"])?, log("pod-1"))?,
        Process::spawn(two.pod(&["serve"])?, log("pod-2"))?,
    ];
    let call = |from: &Netns, ip| output(&mut from.pod(&["call", ip])?);
    ensure!(call(&one, "10.244.2.1").is_err(), "there is a route before any agent runs");

    let agent = |node, netns: &Netns| {
        let mut command = shoal();
        command.args(["routes", RANGES, "--node-name", node, "--netns", &netns.0, "--kubeconfig"]);
        command.arg(cluster.controller_manager().kubeconfig());
        Process::spawn(command, log(node))
    };
    let mistyped = agent("nl", &one)?;
    ensure!(!mistyped.wait().await?.success() && mistyped.log().contains("no Node"), "{}", mistyped.log());
    let (first, second) = (agent("n1", &one)?, agent("n2", &two)?);
    let pods =
        [(&one, "10.244.2.1"), (&one, "fd00:244:0:2::1"), (&two, "10.244.1.1"), (&two, "fd00:244:0:1::1")];
    for (from, ip) in pods {
        let caller =
            until(&format!("an answer from {ip}"), async || call(from, ip).with_context(|| first.log()))
                .await?;
        caller.parse::<IpAddr>()?;
    }

    one.ip("route delete 10.244.2.0/24")?;
    one.wait_for_route("10.244.2.0/24", true).await?;
    ensure!(second.stop(Signal::Term).await?.success());
    call(&two, "10.244.1.1").context("the routes went with their agent")?;

    for node in ["n3", "n2"] {
        cluster.delete::<Node>("", node).await?;
    }
    one.wait_for_route("10.244.2.0/24", false).await?;
    ensure!(call(&one, "10.244.2.1").is_err(), "a deleted node is still reached");
    ensure!(one.ip("route show 10.244.3.0/24")? == foreign, "a foreign route was touched");
    Ok(())
}
