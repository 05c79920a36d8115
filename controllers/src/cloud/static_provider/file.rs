//! The format of the `static` provider's file, and its checks.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use serde::Deserialize;

use crate::cloud::{Address, Machine, MachineState};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    machines: Option<Vec<MachineEntry>>,
    pools: Option<Vec<PoolEntry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct MachineEntry {
    name: String,
    #[serde(rename = "providerID")]
    provider_id: String,
    state: Option<String>,
    zone: Option<String>,
    region: Option<String>,
    instance_type: Option<String>,
    addresses: Option<Vec<AddressEntry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AddressEntry {
    #[serde(rename = "type")]
    kind: String,
    address: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PoolEntry {
    name: String,
    addresses: Vec<String>,
}

/// A file that has passed its checks.
#[derive(Debug, Default, PartialEq)]
pub(super) struct CloudConfig {
    pub machines: HashMap<String, Machine>,
    pub pools: Vec<IpNet>,
}

impl CloudConfig {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        last_line(text).ok_or("it is empty")?;
        let file: File = serde_saphyr::from_str(text).map_err(|error| error.without_snippet().to_string())?;
        if let Some(last) = file.machines.iter().flatten().last().filter(|it| it.may_be_truncated(text)) {
            return Err(format!(
                "it may be half-written, and would remove {:?}; end it with a line of three dots, `...`",
                last.name
            ));
        }
        let (mut config, mut ids, mut owners) = (Self::default(), HashSet::new(), HashMap::new());
        for entry in file.machines.unwrap_or_default() {
            let name = entry.name.clone();
            let machine = entry.check().map_err(|why| format!("machine {name:?}: {why}"))?;
            if !ids.insert(machine.provider_id.clone()) {
                return Err(format!("two machines have the providerID {:?}", machine.provider_id));
            }
            // The addresses of a removed machine are free for others.
            for address in machine.addresses.iter().filter(|_| machine.state != MachineState::Removed) {
                let other = address.ip().and_then(|ip| Some((ip, owners.insert(ip, name.clone())?)));
                // Machines behind one NAT share an external address.
                if let (Some((ip, other)), Address::InternalIp(_)) =
                    (other.filter(|it| it.1 != name), address)
                {
                    return Err(format!("the machines {other:?} and {name:?} both have the address {ip}"));
                }
            }
            if config.machines.insert(name.clone(), machine).is_some() {
                return Err(format!("two machines have the name {name:?}"));
            }
        }
        for PoolEntry { name, addresses } in file.pools.unwrap_or_default() {
            for text in addresses {
                let ranges = ranges(&text).ok_or_else(|| {
                    format!(
                        "pool {name:?}: {text:?} is not like 192.0.2.7, 192.0.2.16/28 or 192.0.2.7-192.0.2.9"
                    )
                })?;
                if let Some((ip, owner)) =
                    owners.iter().find(|(ip, _)| ranges.iter().any(|it| it.contains(*ip)))
                {
                    return Err(format!("pool {name:?} holds {ip}, an address of the machine {owner:?}"));
                }
                config.pools.extend(ranges);
            }
        }
        if config == Self::default() {
            return Err("it lists no machines and no pools".into());
        }
        Ok(config)
    }

    /// Both the name and the ID must match, so that a typo in one of them never selects another node's machine.
    pub fn machine(&self, node: &str, provider_id: Option<&str>) -> Option<&Machine> {
        self.machines.get(node).filter(|machine| provider_id.is_none_or(|id| id == machine.provider_id))
    }
}

/// The last line that is not blank, without its comment.
fn last_line(text: &str) -> Option<&str> {
    text.rsplit(['\n', '\r'])
        .filter_map(|line| line.split('#').next())
        .map(str::trim_end)
        .find(|it| !it.is_empty())
}

/// Whether it ends with YAML's end marker. Half of a YAML file is often valid YAML, so nothing else shows that it
/// is all there.
pub(super) fn has_end_marker(text: &str) -> bool {
    last_line(text) == Some("...")
}

impl MachineEntry {
    /// Whether this removal might come from a truncated file. The missing rest could extend its name or ID, or override
    /// a merged field.
    fn may_be_truncated(&self, text: &str) -> bool {
        let is_open = text.ends_with(&self.name) || text.ends_with(&self.provider_id) || text.contains("<<");
        self.state.as_deref() == Some("removed") && is_open && !has_end_marker(text)
    }

    fn check(self) -> Result<Machine, String> {
        if !is_word(&self.name, 253, ".-") || self.name.contains(char::is_uppercase) {
            return Err("the name must be its Node's: lower-case letters, digits, `.` and `-`".into());
        }
        if self.provider_id.is_empty() || self.provider_id.contains(char::is_whitespace) {
            return Err("the providerID must not be empty or hold spaces".into());
        }
        let labels = [&self.zone, &self.region, &self.instance_type];
        if let Some(value) = labels.into_iter().flatten().find(|value| !is_word(value, 63, "._-")) {
            return Err(format!(
                "{value:?} cannot be a label; use up to 63 letters, digits and inner `.`, `_` or `-`"
            ));
        }
        let state = match self.state.as_deref() {
            None | Some("running") => MachineState::Running,
            Some("shutdown") => MachineState::ShutDown,
            Some("removed") => MachineState::Removed,
            Some(other) => return Err(format!("the state {other:?} is not running, shutdown or removed")),
        };
        let mut addresses = Vec::new();
        for entry in self.addresses.unwrap_or_default() {
            let address = entry.check()?;
            if addresses.contains(&address) {
                return Err(format!("the address {:?} is listed twice", entry.address));
            }
            addresses.push(address);
        }
        let Self { provider_id, zone, region, instance_type, .. } = self;
        Ok(Machine { provider_id, state, zone, region, instance_type, addresses })
    }
}

impl AddressEntry {
    fn check(&self) -> Result<Address, String> {
        let Self { kind, address } = self;
        let name = || is_word(address, 253, ".-").then(|| address.clone());
        let checked = match kind.as_str() {
            "InternalIP" => ip(address).map(Address::InternalIp),
            "ExternalIP" => ip(address).map(Address::ExternalIp),
            "Hostname" => name().map(Address::Hostname),
            "InternalDNS" => name().map(Address::InternalDns),
            "ExternalDNS" => name().map(Address::ExternalDns),
            _ => {
                return Err(format!(
                    "the type {kind:?} is not InternalIP, ExternalIP, Hostname, InternalDNS or ExternalDNS"
                ));
            }
        };
        checked.ok_or_else(|| format!("{address:?} is not a valid {kind}"))
    }
}

fn is_word(text: &str, longest: usize, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    let ends = text.starts_with(plain) && text.ends_with(plain);
    ends && text.len() <= longest && text.chars().all(|c| plain(c) || inner.contains(c))
}

fn ip(text: &str) -> Option<IpAddr> {
    let ip = text.trim().parse::<IpAddr>().ok()?.to_canonical();
    (!ip.is_unspecified() && !ip.is_multicast()).then_some(ip)
}

fn ranges(text: &str) -> Option<Vec<IpNet>> {
    if let Ok(range) = text.trim().parse::<IpNet>() {
        // Host bits are more likely a mistake in the prefix than a wish for the whole range.
        return (ip(&range.addr().to_string()) == Some(range.network())).then(|| vec![range]);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (ip(first)?, ip(last)?) {
        (first, last) if first > last => None,
        (IpAddr::V4(first), IpAddr::V4(last)) => {
            Some(Ipv4Subnets::new(first, last, 0).map(IpNet::V4).collect())
        }
        (IpAddr::V6(first), IpAddr::V6(last)) => {
            Some(Ipv6Subnets::new(first, last, 0).map(IpNet::V6).collect())
        }
        _ => None,
    }
}
