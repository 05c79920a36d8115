//! The runtime that shoal's controllers run on.
