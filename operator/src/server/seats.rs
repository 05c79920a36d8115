//! Bounds the connections on one port. When it is full the oldest goes, so that holding connections open
//! keeps nobody out; and strangers displace only strangers.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// For strangers, and as many again for known callers.
const SEATS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Stranger,
    Known,
    Peer,
    Gone,
}

#[derive(Clone, Default)]
pub struct Room(Arc<Mutex<Register>>);

#[derive(Default)]
struct Register {
    entered: u64,
    seats: BTreeMap<u64, watch::Sender<Standing>>,
}

impl Register {
    fn make_room(&mut self, among: Standing) {
        let mut taken = self.seats.iter().filter(|(_, it)| *it.borrow() == among).map(|(number, _)| *number);
        if let Some(oldest) = taken.next().filter(|_| taken.count() + 1 >= SEATS) {
            self.vacate(oldest);
        }
    }

    fn vacate(&mut self, number: u64) {
        self.seats.remove(&number).map(|seat| seat.send_replace(Standing::Gone));
    }
}

impl Room {
    pub fn enter(&self) -> Seat {
        let mut register = self.0.lock();
        register.make_room(Standing::Stranger);
        register.entered += 1;
        let (number, standing) = (register.entered, watch::Sender::new(Standing::Stranger));
        register.seats.insert(number, standing.clone());
        Seat { room: self.clone(), number, standing, since: Instant::now() }
    }
}

/// One connection's place.
#[derive(Clone)]
pub struct Seat {
    room: Room,
    number: u64,
    standing: watch::Sender<Standing>,
    since: Instant,
}

impl Seat {
    /// A request on this connection was allowed.
    pub fn know(&self) {
        self.promote(Standing::Known);
    }

    /// The connection is from a member of the ring, and is never displaced.
    pub fn reserve(&self) {
        self.promote(Standing::Peer);
    }

    fn promote(&self, to: Standing) {
        let mut register = self.room.0.lock();
        if self.standing() == Standing::Stranger {
            if to == Standing::Known {
                register.make_room(to);
            }
            self.standing.send_replace(to);
        }
    }

    fn standing(&self) -> Standing {
        *self.standing.borrow()
    }

    pub(super) fn leave(&self) {
        self.room.0.lock().vacate(self.number);
    }

    pub(super) async fn lost(&self) {
        self.standing.subscribe().wait_for(|it| *it == Standing::Gone).await.ok();
    }

    /// Completes if the connection is still a stranger's when it is `age` old.
    pub(super) async fn overstays(&self, age: Duration) {
        sleep_until(self.since + age).await;
        if self.standing() != Standing::Stranger {
            pending().await
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_displaces_only_the_oldest_of_its_own_kind() {
        let room = Room::default();
        let (peer, known, stranger) = (room.enter(), room.enter(), room.enter());
        peer.reserve();
        known.know();
        let crowd: Vec<_> = (0..SEATS).map(|_| room.enter()).collect();
        let standings = || [&peer, &known, &stranger, &crowd[0]].map(Seat::standing);
        assert_eq!(standings(), [Standing::Peer, Standing::Known, Standing::Gone, Standing::Stranger]);

        crowd.iter().chain([&stranger]).for_each(Seat::know);
        assert_eq!(standings(), [Standing::Peer, Standing::Gone, Standing::Gone, Standing::Known]);
        crowd.iter().for_each(Seat::leave);
        assert_eq!(room.0.lock().seats.len(), 1);
    }
}
