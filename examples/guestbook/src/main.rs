//! The `guestbook` program.

use guestbook::{controller::Guestbooks, crd::Guestbook};
use shoal_operator::Operator;

fn main() -> std::process::ExitCode {
    Operator::new("guestbook", "guestbook-system")
        .crd::<Guestbook>()
        .reconciler("guestbook", Guestbooks)
        .main()
}
