//! The `database` program.

fn main() -> std::process::ExitCode {
    database::operator().main()
}
