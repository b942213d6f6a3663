//! CSV and TSV, as spreadsheets save them and people type them.

use csv::StringRecord;
use serde_json::Value;

use super::row::{Omissions, Row};
use crate::Error;
use crate::files::{is_alike, plain};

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

struct Record<'a> {
    line: u64,
    /// As it was written.
    source: &'a str,
    cells: StringRecord,
}

impl Syntax {
    /// Without those that are blank.
    fn records(self, text: &str) -> impl Iterator<Item = Record<'_>> {
        let mut reader = csv::ReaderBuilder::new()
            .delimiter(self.delimiter)
            .quoting(self.has_quoting)
            .has_headers(false)
            .flexible(true)
            .from_reader(text.as_bytes());
        let records = std::iter::from_fn(move || {
            let (start, mut cells) = (reader.position().clone(), StringRecord::new());
            // Text in memory, whose rows may have any width, gives no errors.
            reader.read_record(&mut cells).ok().filter(|&has_read| has_read)?;
            let read = &text[start.byte() as usize..reader.position().byte() as usize];
            let source = read.trim_start_matches('\n');
            let line = start.line() + (read.len() - source.len()) as u64;
            Some(Record { line, source: source.trim_end_matches('\n'), cells })
        });
        records.filter(|record| record.filled().next().is_some())
    }

    fn header<'a>(self, text: &'a str, columns: &[&str]) -> Option<Record<'a>> {
        let is_header = |record: &Record<'_>| record.filled().any(|cell| columns.iter().any(|it| is_alike(it, cell)));
        self.records(text).take(LINES_BEFORE_HEADER).find(is_header)
    }

    /// The reader drops a quote that does not enclose its whole cell, and reads on over any number of rows.
    fn is_well_quoted(self, record: &Record<'_>) -> bool {
        let mut rest = record.source;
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

impl Record<'_> {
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
fn find_header<'a>(file: &str, text: &'a str, columns: &[&str]) -> Option<(Syntax, Record<'a>)> {
    let usual = if file.to_lowercase().ends_with(".tsv") { b'\t' } else { b',' };
    let syntaxes = DELIMITERS.map(|delimiter| Syntax { delimiter, has_quoting: true });
    let headers = syntaxes.into_iter().filter_map(|syntax| Some((syntax, syntax.header(text, columns)?)));
    headers.max_by_key(|(syntax, header)| (header.cells.len(), syntax.delimiter == usual))
}

/// Spreadsheets quote the cells of a TSV, and most programs do not. A stray quote in a regular table shows which it is.
fn is_plain_tsv(quoted: Syntax, text: &str, header: &Record<'_>) -> bool {
    let mut plain_rows = Syntax { has_quoting: false, ..quoted }.records(text).filter(|it| it.line > header.line);
    quoted.delimiter == b'\t'
        && !header.source.contains('"')
        && quoted.records(text).any(|record| !quoted.is_well_quoted(&record))
        && plain_rows.all(|record| record.cells.len() == header.cells.len())
}

fn check(file: &str, syntax: Syntax, record: &Record<'_>, width: usize) -> Result<(), Error> {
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
    file: &str,
    text: &str,
    columns: &[&str],
    omissions: &mut Omissions,
    mut each: impl FnMut(Row<'_>, &mut Omissions) -> Result<(), Error>,
) -> Result<(), Error> {
    let no_header = || Error::at(file, 1, format!("there is no column `{}`", columns.join("` or `")));
    let (mut syntax, header) = find_header(file, text, columns).ok_or_else(no_header)?;
    syntax.has_quoting = !is_plain_tsv(syntax, text, &header);
    // People type a space after each delimiter, and Markdown pads its cells.
    let mut later_names = header.cells.iter().skip(1).filter(|name| !name.is_empty()).peekable();
    let is_padded = later_names.peek().is_some() && later_names.all(|name| name.starts_with(' '));

    for record in syntax.records(text).filter(|record| record.line != header.line && !record.is_markup()) {
        if record.line < header.line {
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
