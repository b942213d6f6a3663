//! Writes the files that are derived from a benchmark's results.

use std::path::Path;

use crate::atomic::write_text;
use crate::{Error, Results, fmbench, report};

impl Results {
    /// Writes the summaries, the report and any of FMBench's files into `folder`.
    pub fn write(&self, folder: &Path) -> Result<(), Error> {
        std::fs::create_dir_all(folder).map_err(Error::io(folder))?;
        write_text(&folder.join("summary.json"), &format!("{:#}\n", self.summary()))?;
        report::write_summary_csv(self, &folder.join("summary.csv"))?;
        write_text(&folder.join("report.html"), &report::page(self))?;
        fmbench::export(self, folder)
    }
}
