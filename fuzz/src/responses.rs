//! No response may make a watch panic, hang or take much memory, whichever view reads it.

#![no_main]

use shoal_actors::fuzzing::read_every_way;
use shoal_controllers::views::{node::Node, pod::Pod, secret::Secret, service::Service};

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    read_every_way::<Pod>(body);
    read_every_way::<Node>(body);
    read_every_way::<Service>(body);
    read_every_way::<Secret>(body);
});
