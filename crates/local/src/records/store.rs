//! Keeps the records in `state.json`. Its version stands for the whole state folder, and every later release must go
//! on reading every version that was released.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use serde_json::{Value, json};

use super::Records;
use crate::protocol::Fault;
use crate::{Error, locked, write_atomically};

pub(crate) const FILE: &str = "state.json";
const FORMAT_VERSION: u64 = 2;

pub(crate) struct Store {
    path: PathBuf,
    records: Mutex<Records>,
}

impl Store {
    pub fn open(path: PathBuf) -> Result<Self, Error> {
        let shown = path.display();
        let damaged = |error| Error::Start(format!("{shown} is damaged: {error}; mend it, or give another --state"));
        let records = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let records = Records { format_version: FORMAT_VERSION, ..Records::default() };
                write_atomically(&path, &to_bytes(&records)).map(|()| records).map_err(Error::io(&path))?
            }
            text => {
                let text = text.map_err(Error::io(&path))?;
                let mut value: Value = serde_json::from_str(&text).map_err(damaged)?;
                if let Some(newer) = value["format_version"].as_u64().filter(|&version| version > FORMAT_VERSION) {
                    return Err(Error::Start(format!(
                        "{shown} has format version {newer}, and this Tailrace reads up to {FORMAT_VERSION}; upgrade"
                    )));
                }
                if value["format_version"] == 1 {
                    migrate_from_1(&mut value);
                }
                serde_json::from_value(value).map_err(damaged)?
            }
        };
        Ok(Self { path, records: Mutex::new(records) })
    }

    pub fn read(&self) -> MutexGuard<'_, Records> {
        locked(&self.records)
    }

    /// All of the change is on disk when this returns, or none of it has happened.
    pub fn change<T>(&self, change: impl FnOnce(&mut Records) -> Result<T, Fault>) -> Result<T, Fault> {
        let mut records = self.read();
        let mut changed = records.clone();
        let result = change(&mut changed)?;
        write_atomically(&self.path, &to_bytes(&changed))?;
        *records = changed;
        Ok(result)
    }
}

fn to_bytes(records: &Records) -> Vec<u8> {
    format!("{:#}\n", json!(records)).into()
}

/// Version 1 had only models, configs and endpoints, and each variant had a container.
fn migrate_from_1(records: &mut Value) {
    records["format_version"] = FORMAT_VERSION.into();
    for table in ["components", "jobs", "scalable_targets", "alarms"] {
        records[table] = json!({});
    }
    let endpoints = records["endpoints"].as_object_mut().into_iter().flat_map(|table| table.values_mut());
    let fields = endpoints.filter_map(|record| record.get_mut("body")?.as_object_mut()).flat_map(|it| it.values_mut());
    let variants = fields.filter_map(|layout| layout.get_mut("variants")?.as_array_mut()).flatten();
    for variant in variants.filter_map(Value::as_object_mut) {
        let mut take = |key| (key, variant.remove(key).unwrap_or_default());
        let launch = Value::from_iter(["container", "download_seconds", "startup_seconds"].map(&mut take));
        let routing = if take("routes_at_random").1 == true { "Random" } else { "LeastOutstanding" };
        variant.extend([("runs".to_owned(), json!({"Model": launch})), ("routing".to_owned(), routing.into())]);
    }
}
