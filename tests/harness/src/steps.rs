//! For a test without the usual harness, whose program is also an operator.

/// Whether the command line asks to run the test called `name`. As in the usual harness, arguments choose by a part of a name.
pub fn is_chosen(name: &str) -> bool {
    let (flags, filters): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it.starts_with('-'));
    let is_named = filters.is_empty() || filters.iter().any(|it| name.contains(it));
    is_named && !flags.iter().any(|it| it == "--list" || it == "--ignored")
}

/// Calls each step with `cluster`, and reports it as the usual harness would.
#[macro_export]
macro_rules! steps {
    ($cluster:expr, $($step:path),* $(,)?) => {
        let began = std::time::Instant::now();
        $(
            $step($cluster).await?;
            println!("test {} ... ok, at {:.1?}", stringify!($step), began.elapsed());
        )*
    };
}
