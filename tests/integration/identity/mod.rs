mod admission_policy;
pub mod cleaners;
pub mod credentials;
mod requests;
mod root_ca;
mod service_account;
