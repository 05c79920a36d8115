//! No response may make a watch panic, hang or take much memory, whichever view reads it.

#![no_main]

libfuzzer_sys::fuzz_target!(|body: &[u8]| shoal_controllers::read_with_every_schema(body));
