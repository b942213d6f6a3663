//! A user's text file, read a piece at a time so that a large one is never in memory whole.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use crate::Error;

/// The whole of ShareGPT is a third of this.
const MAX_BYTES: u64 = 2 << 30;
const PIECE_BYTES: usize = 64 << 10;

/// A file within the size limit. It can be read more than once, which finding a table's syntax needs.
pub(crate) struct TextFile {
    /// The path or URL that messages show.
    pub name: String,
    file: File,
}

impl TextFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let name = path.to_string_lossy().into_owned();
        let file = File::open(path).map_err(Error::io(path))?;
        let metadata = file.metadata().map_err(Error::io(path))?;
        // A pipe states no size, and can be read only once.
        if !metadata.is_file() {
            return Self::copy_of(&name, file);
        }
        Self::check_size(&name, metadata.len())?;
        Ok(Self { name, file })
    }

    /// Keeps `bytes` in a temporary file.
    pub fn copy_of(name: &str, bytes: impl Read) -> Result<Self, Error> {
        let mut file = tempfile::tempfile().map_err(Error::io(&std::env::temp_dir()))?;
        let size = io::copy(&mut bytes.take(MAX_BYTES + 1), &mut file).map_err(Error::io(Path::new(name)))?;
        Self::check_size(name, size)?;
        Ok(Self { name: name.to_owned(), file })
    }

    pub fn check_size(name: &str, size: u64) -> Result<(), Error> {
        if size > MAX_BYTES {
            let [size, limit] = [size, MAX_BYTES].map(|bytes| bytes as f64 / f64::from(1 << 30));
            let problem = format!("{name} has {size:.1} GiB, over the limit of {limit} GiB; give a part of it");
            return Err(Error::Input(problem));
        }
        Ok(())
    }

    /// Starts from the top.
    pub fn text(&mut self) -> Result<Text<'_>, Error> {
        self.file.rewind().map_err(Error::io(Path::new(&self.name)))?;
        let decoded = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(&self.file);
        let source = BufReader::new(decoded);
        Ok(Text { name: &self.name, source, window: String::new(), start: 0, lent: 0, line: 1 })
    }

    pub fn whole(&mut self) -> Result<String, Error> {
        let mut text = self.text()?;
        while text.read_more()? {}
        Ok(text.window)
    }
}

/// A window that moves over a file's text, in which every line end is `\n`.
pub(crate) struct Text<'a> {
    pub name: &'a str,
    source: BufReader<DecodeReaderBytes<&'a File, Vec<u8>>>,
    window: String,
    /// Where in `window` the text that has not been consumed starts.
    start: usize,
    /// How much of the unconsumed text `Read` has handed out.
    lent: usize,
    /// The number of the line that `start` is in.
    line: u64,
}

impl Text<'_> {
    /// The text that has been read from the file and not yet consumed.
    pub fn ahead(&self) -> &str {
        &self.window[self.start..]
    }

    /// The number of the line in which the text ahead starts.
    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn consume(&mut self, num_bytes: usize) {
        self.line += count_line_ends(&self.ahead()[..num_bytes]);
        self.start += num_bytes;
        self.lent = self.lent.saturating_sub(num_bytes);
    }

    /// Consumes white space, and returns the character after it.
    pub fn next_visible(&mut self) -> Result<Option<char>, Error> {
        loop {
            self.consume(self.ahead().len() - self.ahead().trim_start().len());
            if !self.ahead().is_empty() || !self.read_more()? {
                return Ok(self.ahead().chars().next());
            }
        }
    }

    /// Doubles the text ahead, so that parsing a long row again after each call takes linear time in all.
    /// Returns false at the end of the file.
    pub fn read_more(&mut self) -> Result<bool, Error> {
        self.window.drain(..std::mem::take(&mut self.start));
        let bytes = self.next_piece(self.window.len().max(PIECE_BYTES)).map_err(Error::io(Path::new(self.name)))?;
        let Some(piece) = bytes.utf8_chunks().next() else { return Ok(false) };
        let (text, has_nul) = piece.valid().split_once('\0').map_or((piece.valid(), false), |(text, _)| (text, true));
        self.window += &text.replace("\r\n", "\n").replace('\r', "\n");
        let problem = match (has_nul, piece.invalid()) {
            (false, []) => return Ok(true),
            (true, _) => "this is not text; save the file as UTF-8",
            (false, _) => "this is not UTF-8; save the file as UTF-8",
        };
        Err(Error::at(self.name, self.line + count_line_ends(&self.window), problem))
    }

    /// Reads `size` bytes, and any more that it takes not to end inside a character or a `\r\n`.
    fn next_piece(&mut self, size: usize) -> io::Result<Vec<u8>> {
        let mut piece = Vec::with_capacity(size);
        self.source.by_ref().take(size as u64).read_to_end(&mut piece)?;
        while let Some(&byte) = self.source.fill_buf()?.first() {
            let continues_character = matches!(byte, 0x80..0xc0);
            let continues_line_end = byte == b'\n' && piece.ends_with(b"\r");
            if !continues_character && !continues_line_end {
                break;
            }
            piece.push(byte);
            self.source.consume(1);
        }
        Ok(piece)
    }
}

/// Reading consumes nothing, so that the caller can still see what a parser has read as it was written.
impl Read for Text<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.lent == self.ahead().len() {
            self.read_more().map_err(io::Error::other)?;
        }
        let num_bytes = (&self.ahead().as_bytes()[self.lent..]).read(buffer)?;
        self.lent += num_bytes;
        Ok(num_bytes)
    }
}

fn count_line_ends(text: &str) -> u64 {
    text.matches('\n').count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole(bytes: &[u8]) -> Result<String, String> {
        TextFile::copy_of("f", bytes).and_then(|mut file| file.whole()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_character_or_a_line_end_may_lie_across_two_pieces() {
        for length in PIECE_BYTES - 8..=PIECE_BYTES {
            let start = "a".repeat(length);
            assert_eq!(whole(format!("{start}🙂\r\n\rb").as_bytes()), Ok(format!("{start}🙂\n\nb")));
        }
    }

    #[test]
    fn bytes_that_are_not_text_are_named_by_their_line() {
        for line_end in ["\n", "\r\n", "\r"] {
            let start = format!("\u{feff}{}", format!("a{line_end}").repeat(99_999));
            let refusal = |end: &[u8]| whole(&[start.as_bytes(), end].concat()).unwrap_err();
            assert_eq!(refusal(b"caf\xe9"), "f:100000: this is not UTF-8; save the file as UTF-8");
            assert_eq!(refusal(b"a\0"), "f:100000: this is not text; save the file as UTF-8");
        }
    }
}
