//! SageMaker's control plane, and what models, configs and endpoints have in common.

mod endpoints;
mod specs;
mod tags;

use std::sync::Arc;

use serde_json::{Value, json};
use tailrace_wire::sagemaker::ACCOUNT;

use crate::input::Input;
use crate::protocol::Fault;
use crate::records::{Record, Table};
use crate::{Cloud, now};

const MAX_RECORDS: usize = 2000;
/// Of a request that is stored as it came.
const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_DEPTH: usize = 16;

#[derive(Clone, Copy)]
struct Kind {
    /// As in `EndpointConfigName`.
    field: &'static str,
    in_arn: &'static str,
    in_words: &'static str,
}

const MODEL: Kind = Kind { field: "Model", in_arn: "model", in_words: "model" };
const CONFIG: Kind = Kind { field: "EndpointConfig", in_arn: "endpoint-config", in_words: "endpoint configuration" };
const ENDPOINT: Kind = Kind { field: "Endpoint", in_arn: "endpoint", in_words: "endpoint" };

pub(crate) fn call(cloud: &Arc<Cloud>, region: &str, action: &str, input: &Input<'_>) -> Option<Result<Value, Fault>> {
    let store = &cloud.records;
    let as_given = || {
        let fields = input.value.as_object().into_iter().flatten().filter(|(key, _)| *key != "Tags");
        let body = Value::from_iter(fields.map(|(key, value)| (key, value.clone())));
        let is_modest = depth(&body) <= MAX_DEPTH && body.to_string().len() <= MAX_BODY_BYTES;
        is_modest
            .then_some(body)
            .ok_or_else(|| Fault::validation("The request is over the limit of 64 KiB, or of 16 levels."))
    };
    Some(match action {
        "CreateModel" => specs::check_model(input)
            .and_then(|_| store.change(|records| MODEL.create(&mut records.models, region, input, as_given()?))),
        "CreateEndpointConfig" => store.change(|records| {
            specs::layout(input, &records.models)?;
            CONFIG.create(&mut records.configs, region, input, as_given()?)
        }),
        "DescribeModel" => MODEL.describe(&store.read().models, input),
        "DescribeEndpointConfig" => CONFIG.describe(&store.read().configs, input),
        "DeleteModel" => store.change(|records| MODEL.delete(&mut records.models, input)),
        "DeleteEndpointConfig" => store.change(|records| CONFIG.delete(&mut records.configs, input)),
        "ListModels" => MODEL.list(&store.read().models, input, |_| Some(json!({}))),
        "ListEndpointConfigs" => CONFIG.list(&store.read().configs, input, |_| Some(json!({}))),
        "CreateEndpoint" => endpoints::create(cloud, region, input),
        "DescribeEndpoint" => endpoints::describe(cloud, input),
        "UpdateEndpoint" => endpoints::update(cloud, input),
        "UpdateEndpointWeightsAndCapacities" => endpoints::resize(cloud, input),
        "DeleteEndpoint" => endpoints::delete(cloud, input),
        "ListEndpoints" => endpoints::list(cloud, input),
        "ListTags" => tags::list(&mut store.read(), input),
        "AddTags" => store.change(|records| tags::add(records, input)),
        "DeleteTags" => store.change(|records| tags::delete(records, input)),
        _ => return None,
    })
}

impl Kind {
    fn name<'a>(self, input: &Input<'a>) -> Result<&'a str, Fault> {
        input.at(&format!("{}Name", self.field)).name()
    }

    fn absent(self, name: &str) -> Fault {
        Fault::validation(format!("Could not find {} \"{name}\".", self.in_words))
    }

    fn find<'t, T>(self, table: &'t Table<T>, input: &Input<'_>) -> Result<&'t Record<T>, Fault> {
        let name = self.name(input)?;
        table.get(&name.to_lowercase()).ok_or_else(|| self.absent(name))
    }

    fn summary<T>(self, record: &Record<T>, mut more: Value) -> Value {
        more[format!("{}Name", self.field)] = record.name.as_str().into();
        more[format!("{}Arn", self.field)] = record.arn.as_str().into();
        more["CreationTime"] = record.created.into();
        more
    }

    fn create<T>(self, table: &mut Table<T>, region: &str, input: &Input<'_>, body: T) -> Result<Value, Fault> {
        let (name, tags) = (self.name(input)?.to_owned(), tags::read(input)?);
        let arn = format!("arn:aws:sagemaker:{region}:{ACCOUNT}:{}/{name}", self.in_arn);
        if table.contains_key(&name.to_lowercase()) {
            return Err(Fault::validation(format!("Cannot create already existing {} \"{arn}\".", self.in_words)));
        } else if table.len() >= MAX_RECORDS {
            let message = format!("tailrace local keeps at most {MAX_RECORDS} of {}; delete some", self.in_words);
            return Err(Fault::new(400, "ResourceLimitExceeded", message));
        }
        let (output, created) = (json!({format!("{}Arn", self.field): arn}), now());
        table.insert(name.to_lowercase(), Record { name, arn, created, modified: created, tags, body });
        Ok(output)
    }

    fn describe(self, table: &Table<Value>, input: &Input<'_>) -> Result<Value, Fault> {
        self.find(table, input)
            .map(|record| self.summary(record, record.body.as_object().cloned().unwrap_or_default().into()))
    }

    fn delete(self, table: &mut Table<Value>, input: &Input<'_>) -> Result<Value, Fault> {
        let name = self.name(input)?;
        table.remove(&name.to_lowercase()).map(|_| json!({})).ok_or_else(|| self.absent(name))
    }

    /// `more` gives a record's other fields, or leaves it out.
    fn list<T>(
        self,
        table: &Table<T>,
        input: &Input<'_>,
        more: impl Fn(&Record<T>) -> Option<Value>,
    ) -> Result<Value, Fault> {
        let part = input.at("NameContains").maybe(Input::text)?.unwrap_or_default().to_lowercase();
        let span = |what: &str| {
            let [after, before] =
                ["After", "Before"].map(|side| input.at(&format!("{what}Time{side}")).maybe(Input::time));
            Ok::<_, Fault>(after?.unwrap_or(0.0)..before?.unwrap_or(f64::MAX))
        };
        let (created, modified) = (span("Creation")?, span("LastModified")?);
        let wanted = table.iter().filter(|(key, it)| {
            key.contains(&part) && created.contains(&it.created) && modified.contains(&it.modified)
        });
        let mut found = Vec::from_iter(wanted.filter_map(|(_, record)| Some(self.summary(record, more(record)?))));
        match input.at("SortBy").maybe(|it| it.one_of(&["Name", "CreationTime", "Status"]))? {
            Some("Name") => {}
            Some("Status") => found.sort_by_key(|summary| summary["EndpointStatus"].to_string()),
            _ => found.sort_by_key(|summary| summary["CreationTime"].as_f64().map(f64::to_bits)),
        }
        if input.at("SortOrder").maybe(|it| it.one_of(&["Ascending", "Descending"]))? != Some("Ascending") {
            found.reverse();
        }
        let (page, next) = input.page(["NextToken", "MaxResults"], [10, 100], found)?;
        Ok(json!({format!("{}s", self.field): page, "NextToken": next}))
    }
}

fn depth(value: &Value) -> usize {
    let inner =
        value.as_array().into_iter().flatten().chain(value.as_object().into_iter().flat_map(|fields| fields.values()));
    inner.map(|inner| 1 + depth(inner)).max().unwrap_or(0)
}
