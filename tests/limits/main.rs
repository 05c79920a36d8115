//! Hard input on real replicas, under caps on memory and time, while a canary shows that other keys go on.
//!
//! `docs/limits.md` describes the cases. `SHOAL_LIMITS_PERCENT` shrinks them.

mod caps;
mod kinds;
mod owners;
mod sizes;
