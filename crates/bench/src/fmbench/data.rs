//! From FMBench's source data and prompt template to the prompts of each payload file.

use std::sync::Arc;

use regex::Regex;
use serde_json::Value;
use unicode_normalization::UnicodeNormalization;

use super::format;
use super::place::Place;
use crate::files::{Node, is_alike};
use crate::prompts::packed::{Packed, PackedRows, RowStart};
use crate::prompts::row::Row;
use crate::prompts::rows;
use crate::{Counter, Dataset, Error, Prompts, Work, Workload};

/// A row of the source data.
struct Entry {
    start: RowStart,
    language: Option<String>,
    tokens: usize,
}

/// Each payload file's workload, if it has prompts.
pub(super) struct Data(Vec<(String, Option<Workload>)>);

impl Data {
    pub fn read(root: &Node<'_>, place: &Place<'_>, counter: &Counter, note: fn(&str)) -> Result<Self, Error> {
        let (rows, entries) = entries(root, place, counter, note)?;
        let pattern = root.section("metrics")?.get("dataset_of_interest");
        let interest = Regex::new(&pattern.text()?.unwrap_or_default())
            .map_err(|_| pattern.error("is not a regular expression"))?;
        let mut is_taken = vec![false; entries.len()];
        let payload = |filter: &Node<'_>| {
            let (name, language) = (filter.get("payload_file").required_text()?, filter.get("language").text()?);
            let [least, most] =
                ["min", "max"].map(|end| filter.get(&format!("{end}_length_in_tokens")).count(0, u32::MAX));
            let lengths = least?.unwrap_or(0) as usize..most?.unwrap_or(u32::MAX) as usize;
            let is_in_language = |own: &String| language.as_ref().is_none_or(|wanted| is_alike(wanted, own));
            let mut fitting = Vec::new();
            for (entry, is_taken) in entries.iter().zip(&mut is_taken) {
                if lengths.contains(&entry.tokens) && entry.language.as_ref().is_none_or(is_in_language) {
                    fitting.push(entry.start);
                    *is_taken = true;
                }
            }
            let workload = Dataset::new(&rows, fitting).map(|dataset| Workload {
                name: name.clone(),
                prompts: Prompts::Listed(dataset),
                work: Work::Generate,
                adapters: Vec::new(),
                is_of_interest: interest.is_match(&name),
                // The experiment's own parameters say all this.
                output_tokens: None,
                max_tokens: 1,
                is_chat: false,
                temperature: None,
            });
            Ok((name, workload))
        };
        let data = Self(
            root.require("datasets")?.require("filters")?.items().iter().map(payload).collect::<Result<_, Error>>()?,
        );
        if let empty @ [_, ..] =
            &Vec::from_iter(data.0.iter().filter(|(_, it)| it.is_none()).map(|(name, _)| name.as_str()))[..]
        {
            note(&format!("No prompt has the length and language of {}", empty.join(", ")));
        }
        if let left_out @ 1.. = is_taken.iter().filter(|&&is_taken| !is_taken).count() {
            note(&format!("{left_out} of {} rows have the length and language of no filter", entries.len()));
        }
        Ok(data)
    }

    pub fn workloads(&self, names: &Node<'_>) -> Result<Vec<Workload>, Error> {
        let workload = |node: &Node<'_>| {
            let name = node.required_text()?;
            let found = self.0.iter().find(|(known, _)| *known == name).map(|(_, workload)| workload.clone());
            found.ok_or_else(|| {
                node.error(format!("is {name}, which is the `payload_file` of none of `datasets.filters`"))
            })
        };
        let workloads =
            Vec::from_iter(names.items().iter().map(workload).collect::<Result<Vec<_>, _>>()?.into_iter().flatten());
        if workloads.is_empty() { Err(names.error("names no file that has prompts")) } else { Ok(workloads) }
    }
}

fn entries(
    root: &Node<'_>,
    place: &Place<'_>,
    counter: &Counter,
    note: fn(&str),
) -> Result<(Arc<PackedRows>, Vec<Entry>), Error> {
    let (reading, datasets) = (root.require("s3_read_data")?, root.require("datasets")?);
    let within = |key, usual: &str, file: String| {
        Ok::<_, Error>(format!("{}/{file}", reading.get(key).text()?.as_deref().unwrap_or(usual).trim_end_matches('/')))
    };
    let keys: Vec<_> =
        datasets.require("prompt_template_keys")?.items().iter().map(Node::required_text).collect::<Result<_, _>>()?;
    let template_path = within(
        "prompt_template_dir",
        "prompt_template",
        reading.get("prompt_template_file").text()?.unwrap_or_default(),
    )?;
    let template_file = place.name(&template_path);
    let template = match place.open(&template_path)? {
        Some(mut file) => file.whole()?,
        None => {
            note(&format!(
                "warning: there is no template {template_file}, so a prompt is its fields, one after the other"
            ));
            Vec::from_iter(keys.iter().map(|key| format!("{{{key}}}"))).join("\n\n")
        }
    };
    if template.trim().is_empty() {
        return Err(Error::at(&template_file, 1, "the template is empty; write it, or remove the file"));
    }
    for (line, number) in template.lines().zip(1..) {
        let checked = format::fill(line, |name| keys.iter().any(|key| key == name).then(String::new));
        checked.map_err(|name| {
            Error::at(&template_file, number, format!("`{{{name}}}` is not among `datasets.prompt_template_keys`"))
        })?;
    }
    let [question, truth] = ["question_col_key", "ground_truth_col_key"].map(|key| datasets.get(key).text());
    let (question, truth, keys) = (question?, truth?, Vec::from_iter(keys.iter().map(String::as_str)));
    let mut packed_rows = PackedRows::default();
    let mut entry = |row: &Row<'_>| {
        let field = |key: &str| {
            row.get(&[key])
                .map(|(_, value)| value.as_str().map_or_else(|| Value::to_string(value), |it| it.nfc().collect()))
        };
        let text = format::fill(template.trim(), field).map_err(|key| row.lacks(&[key]))?;
        let tokens = counter.count(&text, true).map_or(0, |(tokens, _)| tokens);
        let (question, ground_truth) = (question.as_deref().and_then(field), truth.as_deref().and_then(field));
        let packed = Packed { text: Some(text), question, ground_truth, ..Packed::default() };
        let start = packed_rows.add(&packed).map_err(|problem| row.error(problem))?;
        Ok(Entry { start, language: field("language"), tokens })
    };

    let (files, mut entries, mut missing) = (reading.require("source_data_files")?, Vec::new(), Vec::new());
    for node in files.items() {
        let name = node.required_text()?;
        if name.starts_with("hf:") {
            return Err(
                node.error("is a dataset on the hub, which is not fetched; save it as JSON lines, and name that file")
            );
        }
        match place.open(&within("source_data_prefix", "source_data", name.clone())?)? {
            Some(mut file) => {
                let mut omissions = rows::read(&mut file, &keys, |row, _| entry(row).map(|it| entries.push(it)))?;
                // The config says which fields make a prompt.
                omissions.fields.clear();
                omissions.notes(&file.name).iter().for_each(|line| note(line));
            }
            None => missing.push(name),
        }
    }
    let folder = place.name(&within("source_data_prefix", "source_data", String::new())?);
    if entries.is_empty() {
        return Err(files.error(format!("names no file in {folder} that has rows; if they are elsewhere, give --data")));
    } else if !missing.is_empty() {
        note(&format!("warning: {folder} lacks {}", missing.join(", ")));
    }
    Ok((packed_rows.into(), entries))
}
