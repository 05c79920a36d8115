//! One module per subcommand.

pub mod dev;
pub mod locate;
pub mod routes;
pub mod run;
pub mod shards;
