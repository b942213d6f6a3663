//! Stored runs with their figures, and which to choose.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::figures::Figures;
use crate::folder::{FORMAT_VERSION, Manifest, Run};
use crate::report::numbers::{dollars, figure, short, time};
use crate::tally::Tally;
use crate::{Budgets, Error};

pub struct Results {
    /// The first folder's. Its runs are in `rows`.
    pub(crate) manifest: Manifest,
    pub(crate) rows: Vec<Row>,
    /// Unless several are compared.
    pub(crate) folder: Option<PathBuf>,
}

pub(crate) struct Row {
    pub run: Run,
    pub tally: Tally,
    pub figures: Figures,
}

impl Row {
    fn new(run: Run, tally: Tally, manifest: &Manifest) -> Self {
        Self { figures: Figures::new(&run, &tally, &manifest.budgets, manifest.traffic), run, tally }
    }

    pub fn label(&self) -> String {
        format!("{} at {}", self.figures.name, self.run.load)
    }
}

impl Results {
    /// `budgets` and `traffic` replace the stored ones.
    pub fn read(folder: &Path, budgets: Option<Budgets>, traffic: Option<f64>) -> Result<Self, Error> {
        let mut manifest = Manifest::read(folder)?;
        (manifest.budgets, manifest.traffic) = (budgets.unwrap_or(manifest.budgets), traffic.or(manifest.traffic));
        let mut tallies = Vec::from_iter(manifest.runs.iter().map(|_| Tally::default()));
        manifest.read_records(folder, |record| {
            tallies[record.run].add(&record, &manifest.budgets);
            Ok(())
        })?;
        let rows =
            manifest.runs.iter().zip(tallies).map(|(run, tally)| Row::new(run.clone(), tally, &manifest)).collect();
        Ok(Self { manifest, rows, folder: Some(folder.to_owned()) })
    }

    pub fn aims(&self) -> (Budgets, Option<f64>) {
        (self.manifest.budgets, self.manifest.traffic)
    }

    /// Each part has a label, which goes before its runs' names.
    pub fn compare(mut self, label: &str, others: Vec<(String, Self)>) -> Self {
        self.manifest.is_complete &= others.iter().all(|(_, other)| other.manifest.is_complete);
        let own = std::mem::take(&mut self.rows);
        for (label, rows) in
            [(label.to_owned(), own)].into_iter().chain(others.into_iter().map(|(label, it)| (label, it.rows)))
        {
            for mut row in rows {
                row.figures.name = format!("{label}: {}", row.figures.name);
                self.rows.push(row);
            }
        }
        (self.manifest.title, self.manifest.is_search, self.folder) = ("Benchmarks compared".to_owned(), false, None);
        self
    }

    pub(crate) fn of_interest(&self) -> impl Iterator<Item = &Row> + Clone {
        self.rows.iter().filter(|row| row.run.is_of_interest)
    }

    /// Within all budgets, the cheapest, or the fastest where no price is known.
    pub(crate) fn best_of<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> Option<&'a Row> {
        let rank = |Row { run, figures, .. }: &Row| match self.is_lone_search() {
            true => [0.0, 0.0, -run.load.amount()],
            false => {
                // For a given traffic, what counts is the fleet, however idle it is.
                let [fleet, each] = [figures.cost.hourly_for_traffic, figures.cost.per_10k_transactions]
                    .map(|it| it.unwrap_or(f64::MAX));
                [fleet, each, -figures.requests_per_second.unwrap_or(0.0)]
            }
        };
        let order = |a: &&Row, b: &&Row| rank(a).partial_cmp(&rank(b)).unwrap_or(std::cmp::Ordering::Equal);
        rows.filter(|row| row.figures.is_within_budgets && row.run.is_finished).min_by(order)
    }

    fn is_lone_search(&self) -> bool {
        self.manifest.is_search && self.names().len() == 1
    }

    pub(crate) fn best(&self) -> Option<&Row> {
        self.best_of(self.of_interest())
    }

    fn distinct<'a>(&'a self, of: impl Fn(&'a Figures) -> &'a str) -> Vec<&'a str> {
        let mut all = Vec::new();
        for text in self.rows.iter().map(|row| of(&row.figures)) {
            all.extend((!all.contains(&text)).then_some(text));
        }
        all
    }

    pub(crate) fn names(&self) -> Vec<&str> {
        self.distinct(|figures| &figures.name)
    }

    pub(crate) fn has_several_workloads(&self) -> bool {
        self.distinct(|figures| &figures.workload).len() > 1
    }

    pub(crate) fn full_label(&self, row: &Row) -> String {
        if self.has_several_workloads() { format!("{}, {}", row.label(), row.run.workload) } else { row.label() }
    }

    /// One sentence.
    pub fn verdict(&self) -> String {
        let budgets = &self.manifest.budgets;
        let with = |row: &Row| {
            if self.has_several_workloads() { format!(" with {}", row.run.workload) } else { String::new() }
        };
        let Some(best) = self.best() else {
            let nearest = self.of_interest().filter(|row| !row.figures.misses.is_empty());
            let nearest = nearest.min_by_key(|row| {
                (row.tally.successes() == 0, row.figures.misses.len(), row.figures.excess(budgets).to_bits())
            });
            return match nearest {
                Some(row) => format!(
                    "No run is within the budgets; the nearest is {}{}, where {}.",
                    row.label(),
                    with(row),
                    row.figures.misses.join(" and ")
                ),
                None => "No run has finished.".to_owned(),
            };
        };
        let Figures { cost, latency_ms, transactions_per_minute, instance_type, .. } = &best.figures;
        let is_unpriced = |row: &Row| row.figures.is_within_budgets && row.figures.cost.per_10k_transactions.is_none();
        let scope = if *budgets == Budgets::default() { "without errors" } else { "within the budgets" };
        let merit = match cost.per_10k_transactions {
            _ if self.is_lone_search() && self.of_interest().all(|row| row.figures.is_within_budgets) => {
                "the highest load that was tried, and still"
            }
            _ if self.is_lone_search() => "the highest load",
            Some(_) if self.of_interest().any(is_unpriced) => "of those with a known price the cheapest",
            Some(_) => "the cheapest",
            None => "the fastest",
        };
        let price = cost
            .per_10k_transactions
            .map_or("an unknown price".to_owned(), |cost| format!("{} for 10,000 requests", dollars(cost)));
        let fleet = self.manifest.traffic.zip(cost.instances_for_traffic).map(|(traffic, count)| {
            let hourly = cost.hourly_for_traffic.map(|hourly| format!(" at {} an hour", dollars(hourly)));
            format!(
                "; {} requests a second need {count} instance{}{}",
                short(traffic),
                if count == 1 { "" } else { "s" },
                hourly.unwrap_or_default()
            )
        });
        let repeats = best.figures.repeats.filter(|&repeats| repeats > 0).map(|repeats| {
            format!("; {} of its {} prompts were repeats", short(repeats as f64), short(best.figures.requests as f64))
        });
        format!(
            "Choose {}{}, {merit} {scope}{}: {price}, {} a minute, and 95% of them within {}{}{}.",
            best.label(),
            instance_type.as_ref().map(|name| format!(" on {name}")).unwrap_or_default(),
            with(best),
            figure(transactions_per_minute.unwrap_or_default()),
            time(latency_ms.p95.unwrap_or_default()),
            fleet.unwrap_or_default(),
            repeats.unwrap_or_default()
        )
    }

    /// Each once, with the runs that it is about.
    pub fn warnings(&self) -> Vec<String> {
        let mut all: Vec<(String, Vec<String>)> = Vec::new();
        for row in &self.rows {
            let errors =
                row.tally.errors.iter().map(|(kind, (count, message))| format!("{count} failed ({kind}): {message}"));
            for warning in errors.chain(row.figures.warnings.clone()) {
                match all.iter_mut().find(|(known, _)| *known == warning) {
                    Some((_, runs)) => runs.push(self.full_label(row)),
                    None => all.push((warning, vec![self.full_label(row)])),
                }
            }
        }
        let line = |(warning, runs): (String, Vec<String>)| match runs.len() {
            1 => format!("{}: {warning}", runs[0]),
            count => format!("{count} runs: {warning}"),
        };
        let unfinished =
            (!self.manifest.is_complete).then(|| "the benchmark did not end, so runs may be missing".to_owned());
        unfinished.into_iter().chain(all.into_iter().map(line)).collect()
    }

    pub fn summary(&self) -> Value {
        let best = self.best().and_then(|best| self.rows.iter().position(|row| std::ptr::eq(row, best)));
        json!({
            "version": FORMAT_VERSION,
            "title": self.manifest.title,
            "seed": self.manifest.seed.filter(|_| self.folder.is_some()),
            "is_complete": self.manifest.is_complete,
            "verdict": self.verdict(),
            "best_run": best,
            "budgets": self.manifest.budgets,
            "traffic_per_second": self.manifest.traffic,
            "runs": Vec::from_iter(self.rows.iter().map(|row| &row.figures)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Check;
    use crate::figures::tests::{run, tally};

    /// Each run is a name, an hourly price, the clients and every request's seconds.
    fn results(budgets: &str, runs: &[(&str, Option<f64>, u32, f64)]) -> Results {
        let manifest = json!({"version": 1, "title": "", "digest": "", "budgets": budgets.parse::<Budgets>().unwrap(), "is_search": false, "is_complete": true, "runs": []});
        let manifest: Manifest = serde_json::from_value(manifest).unwrap();
        let row = |&(name, hourly, clients, seconds): &(&str, Option<f64>, u32, f64)| {
            let price = json!(hourly.map(|hourly| json!({"hourly": hourly, "source": ""})));
            Row::new(
                run(name, clients, 1, price),
                tally((0..clients).map(|_| (0.0, seconds)), &manifest.budgets),
                &manifest,
            )
        };
        Results { rows: runs.iter().map(row).collect(), manifest, folder: None }
    }

    #[test]
    fn the_cheapest_within_all_budgets_wins_or_none_does() {
        let runs = [("small", Some(0.36), 2, 1.0), ("small", Some(0.36), 8, 3.0), ("large", Some(36.0), 64, 0.5)];
        assert_eq!(
            results("latency=2s", &runs).verdict(),
            "Choose small at 2 clients, the cheapest within the budgets: $0.50 for 10,000 requests, 120 a minute, and 95% of them within 1.00 s."
        );
        assert!(results("latency=600ms", &runs).verdict().starts_with("Choose large at 64 clients"));
        let none = results("latency=600ms,cost=0.6", &runs);
        assert!(
            none.verdict().starts_with("No run is within the budgets") && none.failures(Check::Budget, None).len() == 2
        );
        assert!(results("cost=0.1", &runs).verdict().contains("the nearest is small at 8 clients"));
        let mut light = results("", &[("small", Some(0.72), 2, 1.0), ("large", Some(36.0), 200, 1.0)]);
        assert!(light.verdict().starts_with("Choose large"));
        light.manifest.traffic = Some(1.0);
        light.rows = light.rows.into_iter().map(|row| Row::new(row.run, row.tally, &light.manifest)).collect();
        assert!(light.verdict().starts_with("Choose small"));
        let unpriced = [("free?", None, 9, 1.0), runs[0]];
        assert!(results("", &unpriced).verdict().starts_with("Choose small at 2 clients, of those with a known price"));
        assert!(results("cost=1", &unpriced[..1]).verdict().ends_with("the cost of 10,000 is unknown."));
    }

    #[test]
    fn a_regression_is_a_loss_beyond_the_tolerance() {
        let baseline = results("", &[("old", None, 2, 1.0)]);
        let failures = |clients, seconds| {
            results("", &[("new", None, clients, seconds)]).failures(Check::Regression(0.1), Some(&baseline))
        };
        assert!(failures(2, 1.09).is_empty() && failures(2, 0.5).is_empty());
        assert_eq!(failures(2, 1.2)[0], "new at 2 clients: median latency went from 1.00 s to 1.20 s");
        assert!(failures(3, 1.0)[0].starts_with("no run has the same"));
    }
}
