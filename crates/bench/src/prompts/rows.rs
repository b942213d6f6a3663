//! Reads the rows of a file of JSON or CSV.

use super::row::{Omissions, Row};
use super::{json, table};
use crate::Error;
use crate::files::TextFile;

/// A table's header is the first line that has one of `columns`.
pub(crate) fn read(
    file: &mut TextFile,
    columns: &[&str],
    mut each: impl FnMut(&mut Row<'_>, &mut Omissions) -> Result<(), Error>,
) -> Result<Omissions, Error> {
    let mut visit = |mut row: Row<'_>, omissions: &mut Omissions| {
        each(&mut row, omissions)?;
        row.check_twins()?;
        row.note_unused(omissions);
        Ok(())
    };
    let is_named_json = [".json", ".jsonl"].iter().any(|end| file.name.to_lowercase().ends_with(end));
    let mut omissions = Omissions::default();
    if is_named_json || matches!(file.text()?.next_visible()?, Some('{' | '[')) {
        json::read(file.text()?, |row| visit(row, &mut omissions))?;
    } else {
        table::read(file, columns, &mut omissions, visit)?;
    }
    Ok(omissions)
}
