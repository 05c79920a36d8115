//! An API server that is tried before the configuration's own address, which usually leads to a balancer.

use std::net::Ipv6Addr;
use std::str::FromStr;

use http::Uri;

/// A `kube::Config` has no field for it, so it is kept among its user's unknown fields, under this key.
const KEY: &str = "shoal.dev/preferred-server";

/// The address of one of the cluster's API servers.
#[derive(Clone, Debug, PartialEq)]
pub struct PreferredServer(pub(crate) Uri);

impl PreferredServer {
    /// Makes each [`Connection`](crate::Connection) with this configuration try this server first.
    pub fn apply_to(&self, config: &mut kube::Config) {
        config.auth_info.other.insert(KEY.into(), self.0.to_string().into());
    }

    pub(crate) fn of(config: &kube::Config) -> Option<Self> {
        config.auth_info.other.get(KEY)?.as_str()?.parse().ok().map(Self)
    }
}

/// An IPv6 address needs no brackets, as a pod's `$(HOST_IP):6443` cannot have them.
impl FromStr for PreferredServer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, port) = text.rsplit_once(':')?;
            let host = host.parse::<Ipv6Addr>().map_or(host.into(), |address| format!("[{address}]"));
            let uri: Uri = format!("https://{host}:{}", port.parse::<u16>().ok()?).parse().ok()?;
            (!host.is_empty() && uri.host() == Some(&host)).then_some(Self(uri))
        };
        parse().ok_or("expected a host and a port, such as 10.0.0.1:6443")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_host_and_a_port_make_an_address() {
        let parse = |text: &str| text.parse::<PreferredServer>().map(|server| server.0.to_string());
        assert_eq!(parse("10.0.0.1:6443").unwrap(), "https://10.0.0.1:6443/");
        assert_eq!(parse("fd00::1:6443").unwrap(), "https://[fd00::1]:6443/");
        assert_eq!(parse("[fd00::1]:6443"), parse("fd00::1:6443"));
        for text in ["", "10.0.0.1", ":6443", "a:port", "https://a:6443", "user@a:6443", "a/b:6443"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
