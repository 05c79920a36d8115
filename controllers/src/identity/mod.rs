//! Accounts, credentials and roles.

pub mod service_account;
