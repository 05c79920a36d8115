//! Loopback ports that parallel sandboxes cannot take from each other.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
    ops::Range,
};

use crate::{Result, error::ActionContext};

/// Below the ranges from which kernels serve outgoing connections and `bind` to port 0.
const RANGE: Range<u16> = 15_000..30_000;

/// A free TCP port on loopback. While this value lives, [`free_port`] gives it to no other caller in any
/// process, so a server can stop and come back on it.
#[derive(Debug)]
pub struct Port {
    addr: SocketAddr,
    /// The UDP port of the same number is the lock: it leaves TCP free and dies with its process.
    _claim: UdpSocket,
}

impl Port {
    /// `127.0.0.1` and the port, which is also how a `Port` is displayed.
    pub fn addr(&self) -> SocketAddr {
        self.addr
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.addr.fmt(f)
    }
}

/// Reserves a free loopback port. Keep the result for as long as the port is needed.
pub fn free_port() -> Result<Port> {
    let claim = || -> io::Result<Port> {
        let addr = SocketAddr::from((Ipv4Addr::LOCALHOST, rand::random_range(RANGE)));
        let _claim = UdpSocket::bind(addr)?;
        TcpListener::bind(addr)?;
        Ok(Port { addr, _claim })
    };
    (0..200).find_map(|_| claim().ok()).map_or_else(claim, Ok).during("find a free port on 127.0.0.1")
}
