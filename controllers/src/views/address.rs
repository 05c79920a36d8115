//! IP addresses and their families.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// A family of addresses, as in a Service's `ipFamilies` and an EndpointSlice's `addressType`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum IpFamily {
    /// IPv4.
    IPv4,
    /// IPv6.
    IPv6,
    /// Anything else, such as `FQDN`.
    #[default]
    #[serde(other)]
    Other,
}

impl IpFamily {
    /// The family of `ip`.
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::IPv4 } else { Self::IPv6 }
    }
}

impl fmt::Display for IpFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Parses an address as the API server does: leading zeros are decimal, and `::ffff:1.2.3.4` is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    let padded = || {
        text.bytes().all(|it| it.is_ascii_digit() || it == b'.').then_some(())?;
        let octets: Option<Vec<u8>> = text.split('.').map(|octet| octet.parse().ok()).collect();
        Some(IpAddr::from(<[u8; 4]>::try_from(octets?).ok()?))
    };
    text.parse().ok().or_else(padded).map(|ip: IpAddr| ip.to_canonical())
}

/// Parses a range such as `10.0.0.0/24`, and drops the bits past its prefix.
pub fn parse_range(text: &str) -> Option<IpNet> {
    let (ip, prefix) = text.split_once('/').filter(|_| !text.contains('+'))?;
    Some(IpNet::new(parse_ip(ip)?, prefix.parse().ok()?).ok()?.trunc())
}

/// A pod's addresses: at most one of each family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Option<Vec<Entry>>")]
pub struct PodIps(Option<Ipv4Addr>, Option<Ipv6Addr>);

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    ip: String,
}

impl From<Option<Vec<Entry>>> for PodIps {
    fn from(entries: Option<Vec<Entry>>) -> Self {
        let ips = entries.into_iter().flatten().filter_map(|entry| parse_ip(&entry.ip));
        ips.fold(Self::default(), |Self(v4, v6), ip| match ip {
            IpAddr::V4(ip) => Self(v4.or(Some(ip)), v6),
            IpAddr::V6(ip) => Self(v4, v6.or(Some(ip))),
        })
    }
}

impl PodIps {
    /// The address of that family.
    pub fn of(&self, family: IpFamily) -> Option<IpAddr> {
        match family {
            IpFamily::IPv4 => self.0.map(Into::into),
            IpFamily::IPv6 => self.1.map(Into::into),
            IpFamily::Other => None,
        }
    }

    /// Whether the pod has no address.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn irregular_addresses_are_made_canonical() {
        let cases = [
            ("10.0.0.1", Some("10.0.0.1")),
            ("010.000.0.01", Some("10.0.0.1")),
            ("::ffff:10.0.0.1", Some("10.0.0.1")),
            ("FD00:0::1", Some("fd00::1")),
            ("10.0.0", None),
            ("10.0.0.256", None),
            ("", None),
        ];
        for (text, expected) in cases {
            assert_eq!(parse_ip(text).map(|ip| ip.to_string()).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn whatever_is_read_as_a_range_has_one_canonical_spelling() {
        let texts = ["010.1.2.3/24", "fd00::1:2/112", "::ffff:1.2.3.4/8"]
            .map(|it| crate::testing::mutations(it, 2000));
        let read: Vec<_> =
            texts.into_iter().flatten().filter_map(|it| Some((parse_range(&it)?, it))).collect();
        assert!(read.len() > 500);
        for (range, text) in read {
            assert!(text.chars().all(|it| it.is_ascii_hexdigit() || ".:/".contains(it)), "{text:?}");
            assert_eq!(
                (parse_range(&range.to_string()), range.addr()),
                (Some(range), range.network()),
                "{text:?}"
            );
        }
    }
}
