//! One module per subcommand.

pub mod check;
pub mod controllers;
pub mod dev;
pub mod routes;
pub mod run;
