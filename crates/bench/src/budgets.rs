//! The limits that a run must keep to.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::report::numbers::{dollars, percent, time};

/// A run keeps a time limit if its 95th percentile does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budgets {
    pub(crate) ttft_ms: Option<f64>,
    pub(crate) tpot_ms: Option<f64>,
    pub(crate) latency_ms: Option<f64>,
    pub(crate) error_rate: f64,
    pub(crate) cost_per_10k: Option<f64>,
}

fn number_and_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim().trim_start_matches('$').to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !(c.is_ascii_digit() || c == '.')).unwrap_or(text.len()));
    Some((number.parse().ok().filter(|number: &f64| number.is_finite())?, unit.trim().to_owned()))
}

fn seconds_in(unit: &str) -> Option<f64> {
    let units = [
        (&["ms"][..], 1e-3),
        (&["s", "sec"], 1.0),
        (&["m", "min"], 60.0),
        (&["h", "hour"], 3600.0),
        (&["d", "day"], 86_400.0),
    ];
    units.into_iter().find(|(names, _)| names.contains(&unit)).map(|(_, seconds)| seconds)
}

/// A bare number is seconds.
pub fn parse_seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = number_and_unit(text)
        .and_then(|(number, unit)| Some(number * if unit.is_empty() { 1.0 } else { seconds_in(&unit)? }));
    seconds
        .filter(|seconds| (1e-3..=1e7).contains(seconds))
        .ok_or("expected a time such as 30s or 5m, of at most 100 days")
}

/// In requests a second, which a bare number is.
pub fn parse_traffic(text: &str) -> Result<f64, &'static str> {
    let rate = number_and_unit(text).and_then(|(number, unit)| {
        Some(number / if unit.is_empty() { 1.0 } else { seconds_in(unit.strip_prefix('/')?)? })
    });
    rate.filter(|rate| (1e-4..=1e7).contains(rate)).ok_or("expected a rate above 0, such as 20, 20/s or 1200/min")
}

impl FromStr for Budgets {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut budgets = Self::default();
        let mut keys = Vec::new();
        for limit in text.split(',').map(str::trim).filter(|limit| !limit.is_empty()) {
            let (key, value) =
                limit.split_once(['=', ':']).ok_or_else(|| format!("`{limit}` is not like ttft=500ms"))?;
            let (number, unit) = number_and_unit(value).ok_or_else(|| format!("`{limit}` has no number"))?;
            let milliseconds = || {
                seconds_in(&unit)
                    .map(|each| Some(number * (each * 1e3)))
                    .ok_or_else(|| format!("`{limit}` needs a unit, ms or s"))
            };
            let key = key.trim().to_lowercase();
            if keys.contains(&key) {
                return Err(format!("`{key}` has two limits; keep one"));
            }
            keys.push(key.clone());
            match (key.as_str(), unit.as_str()) {
                ("ttft", _) => budgets.ttft_ms = milliseconds()?,
                ("tpot", _) => budgets.tpot_ms = milliseconds()?,
                ("latency" | "e2e" | "e2el", _) => budgets.latency_ms = milliseconds()?,
                ("errors", "%") => budgets.error_rate = number / 100.0,
                ("errors", "") if number < 1.0 => budgets.error_rate = number,
                ("errors", _) => return Err(format!("`{limit}` needs a percent sign")),
                ("cost", "") => budgets.cost_per_10k = Some(number),
                _ => {
                    return Err(format!(
                        "`{limit}` is none of ttft=500ms, tpot=50ms, latency=5s, errors=1% and cost=20"
                    ));
                }
            }
        }
        Ok(budgets)
    }
}

impl Budgets {
    pub fn limits_time(&self) -> bool {
        self.ttft_ms.or(self.tpot_ms).or(self.latency_ms).is_some()
    }
}

impl fmt::Display for Budgets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limits = [
            self.latency_ms.map(|limit| format!("p95 latency {}", time(limit))),
            self.ttft_ms.map(|limit| format!("p95 time to first token {}", time(limit))),
            self.tpot_ms.map(|limit| format!("p95 time per token {}", time(limit))),
            self.cost_per_10k.map(|limit| format!("{} for 10,000 requests", dollars(limit))),
            Some(if self.error_rate == 0.0 {
                "no errors".to_owned()
            } else {
                format!("{} errors", percent(self.error_rate))
            }),
        ];
        f.write_str(&Vec::from_iter(limits.into_iter().flatten()).join(", "))
    }
}

#[test]
fn limits_are_read_as_people_write_them() {
    let expected = Budgets {
        ttft_ms: Some(500.0),
        tpot_ms: Some(50.0),
        latency_ms: Some(2500.0),
        error_rate: 0.01,
        cost_per_10k: Some(20.0),
    };
    assert_eq!("ttft=500ms, TPOT = 50 ms,latency=2.5s,errors=1%,cost=$20,".parse(), Ok(expected));
    for unclear in ["ttft=500", "ttft", "speed=1s", "errors=1", "ttft=-1s", "cost=5ms", "ttft=1s,ttft=2s"] {
        assert!(unclear.parse::<Budgets>().is_err(), "{unclear}");
    }
    assert_eq!(["90", "1.5m", "0", "x"].map(|text| parse_seconds(text).ok()), [Some(90.0), Some(90.0), None, None]);
    assert_eq!(["20", "1200/min", "20s"].map(|text| parse_traffic(text).ok()), [Some(20.0), Some(20.0), None]);
}
