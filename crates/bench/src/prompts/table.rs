//! CSV and TSV, as spreadsheets save them and people type them.

use csv::StringRecord;
use serde_json::Value;

use super::row::{Omissions, Row};
use crate::Error;
use crate::files::{Text, TextFile, is_alike, plain};

/// It opens and closes a table that was pasted from Markdown.
const FENCE: &str = "```";
const DELIMITERS: [u8; 4] = *b",;\t|";
/// A spreadsheet may have a title above its header.
const LINES_BEFORE_HEADER: usize = 10;
const TOTALS: [&str; 5] = ["total", "totals", "subtotal", "grandtotal", "sum"];

const SPACE_BEFORE_QUOTE: &str = "a quote after a space does not enclose its cell; remove the space before it";

#[derive(Clone, Copy)]
struct Syntax {
    delimiter: u8,
    /// Plain TSV has none: a quote in it is text.
    has_quoting: bool,
}

struct Record {
    line: u64,
    /// As it was written.
    source: String,
    cells: StringRecord,
}

struct Records<'a>(csv::Reader<Text<'a>>);

impl Records<'_> {
    /// The next record that is not blank.
    fn next(&mut self) -> Result<Option<Record>, Error> {
        loop {
            let (start, mut cells) = (self.0.position().byte(), StringRecord::new());
            // Rows may have any width, so only `Text` can fail, and its error names the file.
            if !self.0.read_record(&mut cells).map_err(|error| Error::Input(error.to_string()))? {
                return Ok(None);
            }
            let num_bytes = (self.0.position().byte() - start) as usize;
            let text = self.0.get_mut();
            let read = &text.ahead()[..num_bytes];
            let num_empty_lines = read.len() - read.trim_start_matches('\n').len();
            let line = text.line() + num_empty_lines as u64;
            let record = Record { line, source: read.trim_matches('\n').to_owned(), cells };
            text.consume(num_bytes);
            if record.filled().next().is_some() {
                return Ok(Some(record));
            }
        }
    }

    fn any(mut self, is_wanted: impl Fn(&Record) -> bool) -> Result<bool, Error> {
        while let Some(record) = self.next()? {
            if is_wanted(&record) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Syntax {
    fn records(self, file: &mut TextFile) -> Result<Records<'_>, Error> {
        let reader = csv::ReaderBuilder::new()
            .delimiter(self.delimiter)
            .quoting(self.has_quoting)
            .has_headers(false)
            .flexible(true)
            .from_reader(file.text()?);
        Ok(Records(reader))
    }

    fn header(self, file: &mut TextFile, columns: &[&str]) -> Result<Option<Record>, Error> {
        let mut records = self.records(file)?;
        for _ in 0..LINES_BEFORE_HEADER {
            let Some(record) = records.next()? else { break };
            if record.filled().any(|cell| columns.iter().any(|column| is_alike(column, cell))) {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// The reader drops a quote that does not enclose its whole cell, and reads on over any number of rows.
    fn is_well_quoted(self, record: &Record) -> bool {
        let mut rest = record.source.as_str();
        for cell in &record.cells {
            let after = if self.has_quoting && rest.starts_with('"') {
                // Spaces after the closing quote become part of the cell.
                let enclosed = |cell: &str| rest.strip_prefix(&format!("\"{}\"", cell.replace('"', "\"\"")));
                enclosed(cell).or_else(|| enclosed(cell.trim_end_matches(' '))).map(|it| it.trim_start_matches(' '))
            } else {
                rest.strip_prefix(cell)
            };
            let Some(after) = after else { return false };
            rest = after.strip_prefix(char::from(self.delimiter)).unwrap_or(after);
        }
        true
    }
}

impl Record {
    fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(str::trim).filter(|cell| !cell.is_empty())
    }

    /// A Markdown table's fence or rule, or the line with which Excel is told the delimiter.
    fn is_markup(&self) -> bool {
        let is_rule = |cell: &str| cell.contains("--") && cell.chars().all(|c| "-:".contains(c));
        let is_fence = self.source.starts_with(FENCE) && !self.source.trim_end().contains(' ');
        is_fence || self.line == 1 && self.source.starts_with("sep=") || self.filled().all(is_rule)
    }

    /// A word such as `Total`, with nothing but figures beside it.
    fn is_total(&self) -> bool {
        let is_label = |cell: &str| cell.len() < 20 && TOTALS.contains(&plain(cell).as_str());
        let is_figure =
            |cell: &str| cell.starts_with('=') || cell.chars().all(|c| c.is_ascii_digit() || " .,$%-".contains(c));
        let mut words = self.filled().filter(|cell| !is_figure(cell));
        words.next().is_some_and(is_label) && words.next().is_none()
    }
}

/// Of the delimiters that give a header, the one that gives it most columns.
fn find_header(file: &mut TextFile, columns: &[&str]) -> Result<(Syntax, Record), Error> {
    let usual = if file.name.to_lowercase().ends_with(".tsv") { b'\t' } else { b',' };
    let mut headers = Vec::new();
    for delimiter in DELIMITERS {
        let syntax = Syntax { delimiter, has_quoting: true };
        headers.extend(syntax.header(file, columns)?.map(|header| (syntax, header)));
    }
    let widest = headers.into_iter().max_by_key(|(syntax, header)| (header.cells.len(), syntax.delimiter == usual));
    widest.ok_or_else(|| Error::at(&file.name, 1, format!("there is no column `{}`", columns.join("` or `"))))
}

/// Spreadsheets quote the cells of a TSV, and most programs do not. A stray quote in a regular table shows which it is.
fn is_plain_tsv(quoted: Syntax, file: &mut TextFile, header: &Record) -> Result<bool, Error> {
    let plain = Syntax { has_quoting: false, ..quoted };
    let is_ragged = |record: &Record| record.line > header.line && record.cells.len() != header.cells.len();
    Ok(quoted.delimiter == b'\t'
        && !header.source.contains('"')
        && quoted.records(file)?.any(|record| !quoted.is_well_quoted(record))?
        && !plain.records(file)?.any(is_ragged)?)
}

fn check(file: &str, syntax: Syntax, record: &Record, width: usize) -> Result<(), Error> {
    let is_a_row = |line: &str| line.split('\t').count() == width;
    let problem = if !syntax.is_well_quoted(record) {
        "a quote opens here, and does not close at the end of its cell; put the whole cell in quotes, and double those in it"
    } else if record.cells.iter().skip(width).any(|cell| !cell.trim().is_empty()) {
        "the row has more cells than the header; put quotes around text that has a delimiter"
    } else if syntax.delimiter == b'\t' && record.source.contains('\n') && record.source.lines().all(is_a_row) {
        "a quote opens here and closes in another row, so this may be one row or several; save the file as CSV or JSON lines"
    } else {
        return Ok(());
    };
    Err(Error::at(file, record.line, problem))
}

/// The reader takes a quote after a space for text. `None` if such a quote does not close in its cell.
fn unpadded(cell: &str) -> Option<String> {
    match cell.trim().strip_prefix('"').filter(|_| cell.starts_with(' ')) {
        Some(quoted) => Some(quoted.strip_suffix('"')?.replace("\"\"", "\"")),
        None => Some(cell.trim().to_owned()),
    }
}

pub(super) fn read(
    file: &mut TextFile,
    columns: &[&str],
    omissions: &mut Omissions,
    mut each: impl FnMut(Row<'_>, &mut Omissions) -> Result<(), Error>,
) -> Result<(), Error> {
    let (mut syntax, header) = find_header(file, columns)?;
    syntax.has_quoting = !is_plain_tsv(syntax, file, &header)?;
    // People type a space after each delimiter, and Markdown pads its cells.
    let mut later_names = header.cells.iter().skip(1).filter(|name| !name.is_empty()).peekable();
    let is_padded = later_names.peek().is_some() && later_names.all(|name| name.starts_with(' '));

    let mut records = syntax.records(file)?;
    let file = records.0.get_ref().name;
    while let Some(record) = records.next()? {
        if record.line == header.line || record.is_markup() {
            continue;
        } else if record.line < header.line {
            omissions.add_line("a line above the header", record.line);
            continue;
        } else if record.cells == header.cells {
            omissions.add_line("the header again", record.line);
            continue;
        }
        check(file, syntax, &record, header.cells.len())?;
        if record.is_total() {
            omissions.add_line("a row of totals", record.line);
            continue;
        }
        let mut fields = Vec::new();
        for (name, cell) in header.cells.iter().zip(&record.cells) {
            let cell = if is_padded { unpadded(cell) } else { Some(cell.to_owned()) };
            let cell = cell.ok_or_else(|| Error::at(file, record.line, SPACE_BEFORE_QUOTE))?;
            fields.push((name.to_owned(), if cell.trim().is_empty() { Value::Null } else { cell.into() }));
        }
        each(Row::new(file, record.line, fields), omissions)?;
    }
    Ok(())
}
