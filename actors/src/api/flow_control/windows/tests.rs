use super::*;

const MS: Duration = Duration::from_millis(1);

fn pods(namespace: &str) -> FlowKey {
    FlowKey { namespace: namespace.into(), kind: "Pod".into(), method: Method::POST }
}

/// Windows that have seen a fast API server, and a virtual clock.
struct Simulation {
    windows: Windows,
    now: Instant,
}

impl Simulation {
    fn new() -> Self {
        let mut simulation = Self { windows: Windows::new(), now: Instant::now() };
        simulation.run(1, &[("a", 2)], Outcome::Other);
        simulation
    }

    /// In each round, one request of each namespace is sent at once, and takes that many milliseconds.
    fn run(&mut self, rounds: usize, requests: &[(&str, u32)], outcome: Outcome) {
        for _ in 0..rounds {
            let sent = self.now + 100 * MS;
            for &(namespace, millis) in requests {
                let (flow, now) = (pods(namespace), sent + millis * MS);
                let ticket = self.windows.enqueue(&flow, sent);
                assert!(self.windows.admit() == Some(ticket));
                self.windows.observe(&flow, sent, now, outcome);
                self.windows.release(&flow, ticket, now);
                self.now = self.now.max(now);
            }
        }
    }

    /// How many requests each namespace gets in flight, if each in turn sends all that it may.
    fn room<const N: usize>(&mut self, namespaces: [&str; N]) -> [usize; N] {
        let mut tickets = Vec::new();
        let admitted = namespaces.map(|namespace| {
            tickets.extend((0..100).map(|_| (namespace, self.windows.enqueue(&pods(namespace), self.now))));
            std::iter::from_fn(|| self.windows.admit()).count()
        });
        for (namespace, ticket) in tickets {
            self.windows.release(&pods(namespace), ticket, self.now);
        }
        assert!(self.windows.active.is_empty());
        admitted
    }
}

#[test]
fn the_window_follows_queueing_and_not_a_steady_delay() {
    let mut simulation = Simulation::new();
    for (rounds, millis, expected) in [(3000, 2, 64), (100, 500, 4), (3000, 500, 64)] {
        simulation.run(rounds, &[("a", millis)], Outcome::Stored);
        assert_eq!(simulation.room(["a"]), [expected], "{rounds} at {millis} ms");
    }
}

#[test]
fn one_flow_may_use_the_whole_window_and_still_leaves_room_for_others() {
    assert_eq!(Simulation::new().room(["a", "b", "c", "d", "e"]), [16, 12, 8, 4, 0]);
}

#[test]
fn only_a_busy_api_server_shrinks_the_window_of_everyone() {
    // The requests of each round, and then the room for namespace `a` and for a third one.
    let cases: [(&[(&str, u32)], _, _); 6] = [
        (&[("a", 3000)], Outcome::Stored, [4, 16]),
        (&[("a", 3000), ("b", 3000)], Outcome::Stored, [4, 4]),
        (&[("b", 2), ("a", 3000)], Outcome::Stored, [64, 18]),
        // The API server is busy, and yet is not what delays `a`.
        (&[("b", 300), ("a", 3000)], Outcome::Stored, [64, 16]),
        // A fast read may come from the API server's cache while etcd is overloaded.
        (&[("b", 2), ("a", 3000)], Outcome::Other, [4, 18]),
        (&[("a", 2)], Outcome::Throttled, [4, 4]),
    ];
    for (requests, outcome, expected) in cases {
        let mut simulation = Simulation::new();
        simulation.run(40, requests, outcome);
        assert_eq!([simulation.room(["a"])[0], simulation.room(["c"])[0]], expected, "{requests:?}");
    }
}

#[test]
fn a_delayed_flow_still_backs_off() {
    let cases = [
        (40, 3100, Outcome::Stored, 64),
        (1, 3000, Outcome::Throttled, 32),
        (60, 20_000, Outcome::Stored, 4),
        // The webhook is gone, so the flow shares the first window again.
        (1, 2, Outcome::Stored, 16),
    ];
    for (rounds, millis, outcome, expected) in cases {
        let mut simulation = Simulation::new();
        simulation.run(1, &[("b", 2), ("a", 3000)], Outcome::Stored);
        simulation.run(rounds, &[("a", millis)], outcome);
        assert_eq!(simulation.room(["a"]), [expected], "{rounds} at {millis} ms");
    }
}

#[test]
fn the_limits_of_a_flow_that_stays_idle_are_dropped() {
    let mut simulation = Simulation::new();
    simulation.run(1, &[("b", 2), ("deleted", 3000)], Outcome::Stored);
    assert!(simulation.windows.idle.contains(&pods("deleted")));
    simulation.now += IDLE_RETENTION;
    simulation.run(1, &[("a", 2)], Outcome::Other);
    assert!(!simulation.windows.idle.contains(&pods("deleted")));
}
