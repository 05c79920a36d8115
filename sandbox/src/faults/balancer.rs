//! A TCP load balancer for API servers. Like most in production, it never closes a connection to a failed server.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::control_plane::answers;
use crate::error::ActionContext;
use crate::{Result, Sandbox};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);

/// Gives new connections to its servers in turn, until it is dropped.
pub struct Balancer {
    address: SocketAddr,
    state: Arc<Mutex<BalancerState>>,
    tasks: JoinSet<()>,
}

#[derive(Default)]
struct BalancerState {
    servers: Vec<SocketAddr>,
    unready: HashSet<SocketAddr>,
    turn: usize,
    open: HashMap<SocketAddr, usize>,
    most_open: usize,
    closings: watch::Sender<()>,
}

impl Balancer {
    /// Listens on a free port, without a health check.
    pub async fn start(servers: &[SocketAddr]) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.during("listen for a balancer")?;
        let address = listener.local_addr().during("listen for a balancer")?;
        let state = Arc::new(Mutex::new(BalancerState { servers: servers.into(), ..Default::default() }));
        let (mut tasks, shared) = (JoinSet::new(), state.clone());
        tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                let Some(server) = shared.lock().assign() else { continue };
                let (state, mut closings) = (shared.clone(), shared.lock().closings.subscribe());
                connections.spawn(async move {
                    tokio::select! {
                        _ = closings.changed() => {}
                        _ = forward(near, server) => {}
                    }
                    state.lock().open.entry(server).and_modify(|open| *open -= 1);
                });
            }
        });
        Ok(Self { address, state, tasks })
    }

    /// From now on, gives a server no new connection while its `/readyz` fails, unless that of every server does.
    pub fn check_health(&mut self, sandbox: &Sandbox, server: SocketAddr) -> Result<()> {
        let client = kube::Client::try_from(sandbox.admin().config_at(server)).during("build a client")?;
        let state = self.state.clone();
        self.tasks.spawn(async move {
            loop {
                match timeout(CHECK_TIMEOUT, answers(&client, "/readyz")).await {
                    Ok(true) => state.lock().unready.remove(&server),
                    _ => state.lock().unready.insert(server),
                };
                sleep(CHECK_INTERVAL).await;
            }
        });
        Ok(())
    }

    /// Its URL, for shoal's `--server` and KCM's `--master`.
    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// Changes the servers that get new connections. Open connections stay where they are.
    pub fn set_servers(&self, servers: &[SocketAddr]) {
        self.state.lock().servers = servers.into();
    }

    /// Closes the connections that are open, as a restart of the balancer would.
    pub fn close_connections(&self) {
        self.state.lock().closings.send_replace(());
    }

    /// How many connections to a server are open.
    pub fn connections(&self, server: SocketAddr) -> usize {
        self.state.lock().open.get(&server).copied().unwrap_or(0)
    }

    /// The most connections that were ever open at once, to all servers together.
    pub fn most_connections(&self) -> usize {
        self.state.lock().most_open
    }
}

impl BalancerState {
    /// Chooses the server of a new connection, and counts that connection.
    fn assign(&mut self) -> Option<SocketAddr> {
        let ready = Vec::from_iter(self.servers.iter().copied().filter(|it| !self.unready.contains(it)));
        let candidates = if ready.is_empty() { &self.servers } else { &ready };
        let server = candidates[self.turn.checked_rem(candidates.len())?];
        self.turn += 1;
        *self.open.entry(server).or_default() += 1;
        self.most_open = self.most_open.max(self.open.values().sum());
        Some(server)
    }
}

async fn forward(mut near: TcpStream, server: SocketAddr) -> io::Result<()> {
    let mut far = TcpStream::connect(server).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    copy_bidirectional(&mut near, &mut far).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_connections_go_to_the_ready_servers_in_turn() {
        let [a, b] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let cases = [(vec![], [a, b, a]), (vec![a], [b, b, b]), (vec![a, b], [a, b, a])];
        for (unready, expected) in cases {
            let unready = HashSet::from_iter(unready);
            let mut state = BalancerState { servers: vec![a, b], unready, ..Default::default() };
            assert_eq!([(); 3].map(|()| state.assign()), expected.map(Some));
            assert_eq!(state.most_open, 3);
        }
        assert_eq!(BalancerState::default().assign(), None);
    }
}
