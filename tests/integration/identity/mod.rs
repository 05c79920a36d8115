pub mod cleaners;
pub mod credentials;
mod root_ca;
mod service_account;
