//! The `guestbook` program.

fn main() -> std::process::ExitCode {
    guestbook::operator().main()
}
