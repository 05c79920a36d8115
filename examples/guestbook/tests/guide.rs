//! Keeps the guide's files and figures those of this crate.

const GUIDE: &str = include_str!("../../../docs/writing-a-controller.md");

fn read(file: &str) -> String {
    std::fs::read_to_string(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(file)).expect(file)
}

#[test]
fn the_guide_shows_the_files_as_they_are() {
    let blocks: Vec<_> =
        GUIDE.split("\n```rs\n// ").skip(1).filter_map(|it| it.split_once("\n```\n")).collect();
    assert_eq!(blocks.len(), 7);
    for (file, shown) in blocks.iter().filter_map(|(block, _)| block.split_once('\n')) {
        assert_eq!(shown, read(file).trim_end(), "{file}");
    }
}

#[test]
fn the_guide_counts_lines_truly() {
    let rows: [(&str, &[&str]); 2] = [
        ("and `main.rs`", &["src/controller.rs", "src/lib.rs", "src/main.rs"]),
        ("Plain kube-runtime", &["examples/kube_runtime.rs"]),
    ];
    for (label, files) in rows {
        let text: String = files.iter().map(|file| read(file)).collect();
        let count =
            text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("//")).count();
        assert!(GUIDE.contains(&format!("{label} | {count} |")), "{label}: {count}");
    }
}
