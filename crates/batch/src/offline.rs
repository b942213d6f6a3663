//! One file answered into another, with no server. A run goes on from whatever its output holds.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use tailrace_core::Error;

use crate::input::{Input, LineId, LineLimits};
use crate::journal::{Entry, Journal};
use crate::record::Tally;
use crate::runner::{self, Answerer};

pub struct Offline<'a> {
    input: Input<'a>,
    output: &'a Path,
    /// Where each line stands in the input.
    places: HashMap<LineId, usize>,
    journal: Journal,
    entries: Vec<Entry>,
    tally: Tally,
}

fn in_file(path: &Path) -> impl Fn(Error) -> Error {
    move |error| Error::new(error.kind(), format!("{}: {error}", path.display()))
}

impl<'a> Offline<'a> {
    /// Earlier answers in `output` are kept, if they are `target`'s to lines of this input. Earlier failures are tried again.
    pub fn open(input: &'a Path, output: &'a Path, target: &'a str, limits: LineLimits) -> Result<Self, Error> {
        if let Some(path) = [input, output].into_iter().find(|path| path.exists() && !path.is_file()) {
            return Err(in_file(path)(Error::invalid("it must be a regular file, since a batch reads it twice")));
        }
        let (input, mut places) = (Input { path: input, limits, scope: target, url: None }, HashMap::new());
        input.check(|id| _ = places.insert(id, places.len())).map_err(in_file(input.path))?;

        let mut entries = Vec::new();
        let unusable =
            |error: Error| in_file(output)(Error::new(error.kind(), format!("{error}; name another output")));
        let mut journal = Journal::open(output, |entry| entries.push(entry)).map_err(unusable)?;
        if entries.iter().any(|entry| entry.tally.completed > 0 && !places.contains_key(&entry.id)) {
            return Err(unusable(Error::invalid("it has answers of another model, or to lines that the input lacks")));
        }
        let (num_found, mut seen) = (entries.len(), HashSet::new());
        entries.retain(|entry| entry.tally.completed > 0 && seen.insert(entry.id));
        if entries.len() < num_found {
            journal.rewrite(&mut entries).map_err(in_file(output))?;
        }
        let mut tally = Tally::default();
        entries.iter().for_each(|entry| tally.add(entry.tally));
        Ok(Self { input, output, places, journal, entries, tally })
    }

    pub fn num_lines(&self) -> usize {
        self.places.len()
    }

    /// Of all that the output holds.
    pub fn tally(&self) -> Tally {
        self.tally
    }

    /// Answers the lines that are left, and then puts the output in the order of the input. After each line, `progress`
    /// is told the tally, and why the line failed if it did.
    pub async fn run(
        &mut self,
        answerer: &dyn Answerer,
        mut progress: impl FnMut(Tally, Option<&str>),
    ) -> Result<(), Error> {
        let Self { input, output, places, journal, entries, tally } = self;
        let done = HashSet::<_>::from_iter(entries.iter().map(|entry| entry.id));
        let lines = input.lines().map_err(in_file(input.path))?.map(|line| line.map_err(in_file(input.path)));
        let left = lines.filter(|line| !line.as_ref().is_ok_and(|line| done.contains(&line.id)));
        runner::run(left, answerer, |record| {
            let entry = journal.append(&record.to_line()).map_err(in_file(output))?;
            tally.add(entry.tally);
            entries.push(entry);
            progress(*tally, record.failure());
            Ok(())
        })
        .await?;

        let place = |entry: &Entry| places.get(&entry.id).copied();
        if entries.is_sorted_by_key(place) {
            return journal.sync().map_err(in_file(output));
        }
        entries.sort_by_key(place);
        journal.rewrite(entries).map_err(in_file(output))
    }
}
