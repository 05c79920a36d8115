//! The deletion of what has lost its owner or its namespace.

pub mod garbage;
pub mod namespace;

/// The most objects that one pass changes, so that a huge owner or namespace takes turns with others.
const BATCH: usize = 500;
/// The most requests that one pass has on their way.
const PARALLEL: usize = 16;
