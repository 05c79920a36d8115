//! Failpoints that switch safeguards off, so that the fault tests can show that their oracles notice.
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
}

impl Failpoint {
    pub fn is_on(self) -> bool {
        static WORDS: std::sync::LazyLock<String> =
            std::sync::LazyLock::new(|| std::env::var("SHOAL_FAILPOINTS").unwrap_or_default());
        cfg!(feature = "testing") && !WORDS.is_empty() && WORDS.split(',').any(|it| it == format!("{self:?}"))
    }
}

/// The User-Agent with the present time, in microseconds, before its closing bracket.
pub(crate) fn stamped(agent: &http::HeaderValue) -> Option<http::HeaderValue> {
    let open = agent.to_str().ok()?.strip_suffix(')')?;
    format!("{open} gated={})", jiff::Timestamp::now().as_microsecond()).try_into().ok()
}
