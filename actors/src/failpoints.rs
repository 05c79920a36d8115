//! Failpoints that switch safeguards off or break the runtime, so that tests can show that this is noticed.
//!
//! Only a build with the feature `testing` has them. In any other they are always off.

/// What a test can ask for, as a word in `SHOAL_FAILPOINTS`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Failpoint {
    /// Each request's User-Agent tells when it passed the gate.
    Stamp,
    /// The replica goes on writing after it has lost a partition.
    NoGate,
    /// A new owner acts on its caches as they are.
    NoBarrier,
    /// A key plans again before the caches show its writes.
    NoReadYourWrites,
    /// A watch panics at the ServiceAccount named `failpoint`.
    PanicWatch,
    /// A controller actor does.
    PanicController,
    /// A controller actor blocks its thread for good at that ServiceAccount.
    Hang,
    /// The replica runs as many arbiters as on a large machine.
    ManyArbiters,
}

impl Failpoint {
    pub fn is_on(self) -> bool {
        static WORDS: std::sync::LazyLock<String> =
            std::sync::LazyLock::new(|| std::env::var("SHOAL_FAILPOINTS").unwrap_or_default());
        let is_named = |word: &str| word.replace('-', "").eq_ignore_ascii_case(&format!("{self:?}"));
        cfg!(feature = "testing") && !WORDS.is_empty() && WORDS.split(',').any(is_named)
    }

    /// Panics or hangs, if this failpoint is on and that is the object that sets it off.
    pub fn strike_at(self, kind: &str, name: &str) {
        while cfg!(feature = "testing") && name == "failpoint" && kind == "ServiceAccount" && self.is_on() {
            assert!(matches!(self, Self::Hang), "the failpoint {self:?} is on");
            std::thread::park();
        }
    }
}

/// Whether a shadow replica plans this partition. `SHOAL_SHADOW_SHARE=N` leaves it one in N, as in a ring of that size,
/// and 0 leaves it none.
pub(crate) fn is_in_shadow_share(partition: usize) -> bool {
    let share = std::env::var("SHOAL_SHADOW_SHARE").ok().filter(|_| cfg!(feature = "testing"));
    share.and_then(|it| it.parse().ok()).is_none_or(|share| partition.checked_rem(share) == Some(0))
}

/// The User-Agent with the present time, in microseconds, before its closing bracket.
pub(crate) fn stamped(agent: &http::HeaderValue) -> Option<http::HeaderValue> {
    let open = agent.to_str().ok()?.strip_suffix(')')?;
    format!("{open} gated={})", jiff::Timestamp::now().as_microsecond()).try_into().ok()
}
