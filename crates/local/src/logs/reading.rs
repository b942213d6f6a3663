//! Reads a part of a stream's file, whose events are in the order of both their numbers and their times.
//!
//! `is_early` holds for the events up to some point, which is found by bisection, and for none after it.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use super::Event;

/// So near, reading on costs no more than another jump.
const NEAR_BYTES: u64 = 8 << 10;

/// Those that begin at `offset` or later: a line that lacks its start or its end is no event.
fn events_at(mut file: impl Read + Seek, offset: u64) -> io::Result<impl Iterator<Item = Event>> {
    file.seek(SeekFrom::Start(offset))?;
    let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
    Ok(lines.filter_map(|line| serde_json::from_slice::<Event>(&line).ok()))
}

/// An offset shortly before the first event that is not early.
fn approach(file: &mut (impl Read + Seek), is_early: &impl Fn(&Event) -> bool) -> io::Result<u64> {
    let (mut low, mut high) = (0u64, file.seek(SeekFrom::End(0))?);
    while high - low > NEAR_BYTES {
        let middle = low.midpoint(high);
        let found = events_at(&mut *file, middle)?.next();
        (low, high) = if found.is_some_and(|event| is_early(&event)) { (middle, high) } else { (low, middle) };
    }
    Ok(low)
}

pub(super) fn after_early(
    mut file: impl Read + Seek,
    is_early: impl Fn(&Event) -> bool,
) -> io::Result<impl Iterator<Item = Event>> {
    let offset = approach(&mut file, &is_early)?;
    Ok(events_at(file, offset)?.skip_while(is_early))
}

pub(super) fn last_early(
    mut file: impl Read + Seek,
    count: usize,
    is_early: impl Fn(&Event) -> bool,
) -> io::Result<Vec<Event>> {
    let (mut offset, mut stride) = (approach(&mut file, &is_early)?, NEAR_BYTES);
    loop {
        let mut events = Vec::from_iter(events_at(&mut file, offset)?.take_while(&is_early));
        if events.len() >= count || offset == 0 {
            return Ok(events.split_off(events.len().saturating_sub(count)));
        }
        (offset, stride) = (offset.saturating_sub(stride), 2 * stride);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;

    struct Metered {
        file: Cursor<String>,
        bytes_read: usize,
    }

    impl Read for Metered {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.file.read(buffer).inspect(|len| self.bytes_read += len)
        }
    }

    impl Seek for Metered {
        fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
            self.file.seek(to)
        }
    }

    #[test]
    fn a_page_takes_a_small_part_of_the_file_to_read() {
        // A full disk has cut every seventh.
        let is_whole = |number: &u64| number % 7 != 3;
        let line = |number: u64| match is_whole(&number) {
            true => format!("[{number},{},\"it has [1,2,\\\"x\\\"] in it, and [1,2,\"]\n", number / 10),
            false => format!("[{number},\n"),
        };
        let text = String::from_iter((0..100_000).map(line));
        let (len, mut file) = (text.len(), Metered { file: Cursor::new(text), bytes_read: 0 });
        for from in [0, 1, 3, 250, 49_999, 99_999, 100_000] {
            let is_early = |event: &Event| event.0 < from;
            file.bytes_read = 0;
            let later = Vec::from_iter(after_early(&mut file, is_early).unwrap().take(500).map(|event| event.0));
            assert_eq!(later, Vec::from_iter((from..100_000).filter(is_whole).take(500)));
            let earlier = last_early(&mut file, 500, is_early).unwrap();
            assert!(earlier.iter().rev().map(|event| event.0).eq((0..from).rev().filter(is_whole).take(500)));
            assert!(file.bytes_read < len / 10, "{} of {len} bytes", file.bytes_read);
        }
    }
}
