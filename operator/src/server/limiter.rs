//! Bounds the connections on one port.
//!
//! At the limit the oldest connection is evicted, so holding connections open keeps nobody out. Unauthorized
//! connections evict only each other, and the ring's peers are never evicted.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// The limit for unauthorized connections, and again for authorized ones.
const MAX_CONNECTIONS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionClass {
    Unauthorized,
    Authorized,
    Peer,
    Closed,
}

#[derive(Clone, Default)]
pub struct ConnectionLimiter(Arc<Mutex<OpenConnections>>);

#[derive(Default)]
struct OpenConnections {
    accepted: u64,
    classes: BTreeMap<u64, watch::Sender<ConnectionClass>>,
}

impl OpenConnections {
    fn evict_if_full(&mut self, among: ConnectionClass) {
        let mut taken =
            self.classes.iter().filter(|(_, it)| *it.borrow() == among).map(|(number, _)| *number);
        if let Some(oldest) = taken.next().filter(|_| taken.count() + 1 >= MAX_CONNECTIONS) {
            self.close(oldest);
        }
    }

    fn close(&mut self, number: u64) {
        self.classes.remove(&number).map(|permit| permit.send_replace(ConnectionClass::Closed));
    }
}

impl ConnectionLimiter {
    pub fn admit(&self) -> ConnectionPermit {
        let mut open = self.0.lock();
        open.evict_if_full(ConnectionClass::Unauthorized);
        open.accepted += 1;
        let (number, class) = (open.accepted, watch::Sender::new(ConnectionClass::Unauthorized));
        open.classes.insert(number, class.clone());
        ConnectionPermit { limiter: self.clone(), number, class, since: Instant::now() }
    }
}

/// One connection's entry in its [`ConnectionLimiter`].
#[derive(Clone)]
pub struct ConnectionPermit {
    limiter: ConnectionLimiter,
    number: u64,
    class: watch::Sender<ConnectionClass>,
    since: Instant,
}

impl ConnectionPermit {
    /// A request on this connection was allowed.
    pub fn mark_authorized(&self) {
        self.promote(ConnectionClass::Authorized);
    }

    /// The connection is from a member of the ring, and is never evicted.
    pub fn mark_peer(&self) {
        self.promote(ConnectionClass::Peer);
    }

    fn promote(&self, to: ConnectionClass) {
        let mut open = self.limiter.0.lock();
        if self.class() == ConnectionClass::Unauthorized {
            if to == ConnectionClass::Authorized {
                open.evict_if_full(to);
            }
            self.class.send_replace(to);
        }
    }

    fn class(&self) -> ConnectionClass {
        *self.class.borrow()
    }

    pub(super) fn release(&self) {
        self.limiter.0.lock().close(self.number);
    }

    pub(super) async fn evicted(&self) {
        self.class.subscribe().wait_for(|it| *it == ConnectionClass::Closed).await.ok();
    }

    /// Completes if no request on the connection has been allowed when it is `age` old.
    pub(super) async fn unauthorized_for(&self, age: Duration) {
        sleep_until(self.since + age).await;
        if self.class() != ConnectionClass::Unauthorized {
            pending().await
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_evicts_only_the_oldest_of_its_own_class() {
        let limiter = ConnectionLimiter::default();
        let (peer, authorized, unauthorized) = (limiter.admit(), limiter.admit(), limiter.admit());
        peer.mark_peer();
        authorized.mark_authorized();
        let flood: Vec<_> = (0..MAX_CONNECTIONS).map(|_| limiter.admit()).collect();
        let classes = || [&peer, &authorized, &unauthorized, &flood[0]].map(ConnectionPermit::class);
        assert_eq!(
            classes(),
            [
                ConnectionClass::Peer,
                ConnectionClass::Authorized,
                ConnectionClass::Closed,
                ConnectionClass::Unauthorized
            ]
        );

        flood.iter().chain([&unauthorized]).for_each(ConnectionPermit::mark_authorized);
        assert_eq!(
            classes(),
            [
                ConnectionClass::Peer,
                ConnectionClass::Closed,
                ConnectionClass::Closed,
                ConnectionClass::Authorized
            ]
        );
        flood.iter().for_each(ConnectionPermit::release);
        assert_eq!(limiter.0.lock().classes.len(), 1);
    }
}
