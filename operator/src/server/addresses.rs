//! Where a replica listens, and where it tells its peers to find it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::str::FromStr;

use anyhow::{Result, anyhow};
use tracing::warn;

/// The value of `--advertise-address`.
#[derive(Clone, Copy)]
pub struct AdvertiseAddress {
    ip: IpAddr,
    port: Option<u16>,
}

impl FromStr for AdvertiseAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let with_port =
            text.parse().map(|address: SocketAddr| Self { ip: address.ip(), port: Some(address.port()) });
        let parsed = with_port.or_else(|_| text.parse().map(|ip| Self { ip, port: None }));
        parsed
            .ok()
            .filter(|it| !it.ip.is_unspecified())
            .ok_or("expected the IP, or IP:PORT, that peers can dial")
    }
}

pub fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|cause| {
        anyhow!("cannot listen on {address}: {cause}; free that port, or choose another address with {flag}")
    })
}

pub fn advertised(given: Option<AdvertiseAddress>, bound: SocketAddr, api_server: &http::Uri) -> SocketAddr {
    match given {
        Some(AdvertiseAddress { ip, port }) => (ip, port.unwrap_or(bound.port())).into(),
        None if !bound.ip().is_unspecified() => bound,
        None => {
            let ip = source_towards(api_server).unwrap_or_else(|| {
                warn!(
                    "cannot tell this host's address, so handovers will be slower; pass --advertise-address"
                );
                Ipv4Addr::LOCALHOST.into()
            });
            (ip, bound.port()).into()
        }
    }
}

/// Connecting a UDP socket sends nothing; it only asks the routing table.
fn source_towards(url: &http::Uri) -> Option<IpAddr> {
    let host = url.host()?.trim_matches(['[', ']']);
    let server = (host, url.port_u16().unwrap_or(443)).to_socket_addrs().ok()?.next()?;
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(server).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_advertised_address_is_one_that_peers_can_dial() {
        let cases = [
            (None, "127.0.0.7:1", "127.0.0.7:1"),
            (None, "0.0.0.0:1", "127.0.0.1:1"),
            (Some("127.0.0.9"), "0.0.0.0:1", "127.0.0.9:1"),
            (Some("[::1]:2"), "0.0.0.0:1", "[::1]:2"),
        ];
        let server = "https://127.0.0.1:6443".parse().unwrap();
        for (given, bound, expected) in cases {
            let given = given.map(|text| text.parse().unwrap());
            assert_eq!(advertised(given, bound.parse().unwrap(), &server).to_string(), expected);
        }
        assert!("0.0.0.0".parse::<AdvertiseAddress>().is_err());
    }

    #[test]
    fn any_address_is_advertised_as_given_unless_nobody_could_dial_it() {
        let (mut rng, bound) = (StdRng::seed_from_u64(1), SocketAddr::from(([0, 0, 0, 0], 7)));
        let read = |text: String| Some(advertised(Some(text.parse().ok()?), bound, &http::Uri::default()));
        for _ in 0..2000 {
            let bits = rng.random::<u128>().checked_shr(rng.random_range(0..140)).unwrap_or(0);
            let ip = [Ipv4Addr::from(bits as u32).into(), IpAddr::V6(bits.into())][rng.random_range(0..2)];
            let (whole, dialable) = (SocketAddr::new(ip, rng.random()), !ip.is_unspecified());
            assert_eq!(read(whole.to_string()), dialable.then_some(whole));
            assert_eq!(read(ip.to_string()), dialable.then_some((ip, 7).into()));
            assert_eq!(read(format!("{whole}x")), None);
        }
    }
}
