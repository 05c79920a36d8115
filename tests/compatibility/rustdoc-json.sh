#!/bin/sh
# Stands in for rustdoc, and writes the JSON that cargo-semver-checks reads. That format is unstable, so it needs
# RUSTC_BOOTSTRAP. Build scripts watch that variable: if cargo saw it, every dependency would be compiled again.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@" \
  -Z unstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow
