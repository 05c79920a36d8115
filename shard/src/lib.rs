//! Decides which shoal replica may act on a key.
