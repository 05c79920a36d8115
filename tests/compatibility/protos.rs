//! The gRPC services and messages of the release are unchanged, or have only grown.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::ONE_AT_A_TIME;
use crate::programs::{ROOT, require, run};
use crate::release::Release;

#[test]
fn the_protos_pass_buf_breaking() -> Result<()> {
    let _turn = ONE_AT_A_TIME.blocking_lock();
    require("buf", "install it from conda-forge, or as https://buf.build/docs/installation says")?;
    let (current, released) = (Path::new(ROOT).join("proto"), Release::unpack()?.source.join("proto"));
    run(Command::new("buf").arg("breaking").arg(current).arg("--against").arg(released)).map(drop)
}
