//! The report as a gzipped pprof heap profile. Field numbers are those of pprof's `profile.proto`.
//!
//! It does not use prost, whose dependency `bytes` adds `PartialEq` implementations to slices and
//! strings, which breaks type inference in the program.

use std::io::{self, Write};
use std::vec::Vec;

use flate2::{Compression, write::GzEncoder};

use super::{BlockCounts, Report};

/// The type and unit of each sample value. Viewers select the last by default.
const SAMPLE_TYPES: [[&str; 2]; 6] = [
    ["alloc_objects", "count"],
    ["alloc_space", "bytes"],
    ["inuse_objects", "count"],
    ["inuse_space", "bytes"],
    ["peak_objects", "count"],
    ["peak_space", "bytes"],
];

#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn from_integers(fields: impl IntoIterator<Item = (u8, u64)>) -> Self {
        let mut message = Self::default();
        for (field, value) in fields {
            message.0.push(field << 3);
            message.push_varint(value);
        }
        message
    }

    fn push_bytes(&mut self, field: u8, bytes: &[u8]) {
        self.0.push(field << 3 | 2);
        self.push_varint(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
    }

    fn push_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}

pub(super) fn encode_profile(report: &Report) -> io::Result<Vec<u8>> {
    let (mut profile, mut strings) = (Message::default(), std::vec![""]);
    let mut add_string = |text| {
        strings.push(text);
        strings.len() as u64 - 1
    };
    for [kind, unit] in SAMPLE_TYPES {
        profile.push_bytes(
            1,
            &Message::from_integers([(1, add_string(kind)), (2, add_string(unit))]).0,
        );
    }
    // Frame `index` is the location and the function with ID `index + 2`. ID 1 is the empty stack's.
    let frames =
        report.frames.iter().map(|frame| (&*frame.function, frame.file.as_deref(), frame.line));
    for (id, (name, file, line)) in (1..).zip([("(unknown)", None, None)].into_iter().chain(frames))
    {
        let mut location = Message::from_integers([(1, id), (2, 1)]);
        location.push_bytes(4, &Message::from_integers([(1, id), (2, line.unwrap_or(0).into())]).0);
        profile.push_bytes(4, &location.0);
        let function = [(1, id), (2, add_string(name)), (4, file.map_or(0, &mut add_string))];
        profile.push_bytes(5, &Message::from_integers(function).0);
    }
    // A mapping with `has_functions` tells pprof not to look for the binary.
    profile.push_bytes(3, &Message::from_integers([(1, 1), (7, 1)]).0);
    for stack in &report.stacks {
        let BlockCounts {
            allocations,
            allocated_bytes,
            live_blocks,
            live_bytes,
            peak_blocks,
            peak_bytes,
        } = stack.counts;
        let sizes = [live_blocks, live_bytes, peak_blocks, peak_bytes].map(|value| value as u64);
        let values =
            [allocations, allocated_bytes].into_iter().chain(sizes).map(|value| (2, value));
        let ids = stack
            .frames
            .iter()
            .rev()
            .map(|&index| index as u64 + 2)
            .chain(stack.frames.is_empty().then_some(1));
        profile.push_bytes(2, &Message::from_integers(ids.map(|id| (1, id)).chain(values)).0);
    }
    strings.iter().for_each(|text| profile.push_bytes(6, text.as_bytes()));

    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(&profile.0)?;
    encoder.finish()
}
