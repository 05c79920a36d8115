//! A slow pod webhook in one namespace does not hold up the others.
