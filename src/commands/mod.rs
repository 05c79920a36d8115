//! One module per subcommand, and what several share.

pub mod check;
mod cluster_version;
pub mod controllers;
pub mod dev;
mod manager_pod;
pub mod routes;
pub mod run;
pub mod transfer;
pub mod values;
pub mod version;
