//! Accounts, credentials and roles.

pub mod root_ca;
pub mod service_account;
