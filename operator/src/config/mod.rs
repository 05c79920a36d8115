//! Flags and flag values that several commands share.

pub mod duration;
pub mod kubeconfig;
#[cfg(test)]
mod properties;
