//! From targets to what is measured.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tailrace::{Dialect, Generate, Options};
use tailrace_aws::Aws;
use tailrace_bench::{About, Counter, Length, Load, Plan, Subject, Workload};
use tailrace_client::Client;
use tailrace_fetch::HubSettings;
use tailrace_open::flags::{adapter, split_name};
use tailrace_package::Package;
use tokio::runtime::Handle;

use super::hardware::Hardware;
use super::price_args::{Position, PriceArgs};
use super::prompt_args::PromptArgs;
use super::sagemaker::{hardware_of, watched};
use super::secrets::without_secrets;

pub fn open_tokenizer(model: &str, revision: Option<&str>) -> Result<Counter> {
    let (hub, model) = (
        HubSettings::from_env(),
        model.strip_suffix("tokenizer.json").map_or(model.to_owned(), |folder| format!("{folder}.")),
    );
    let file = tailrace_fetch::open(&Package::open(Some(&model), &[], &hub)?.model, revision, &hub)?.tokenizer()?;
    Ok(Counter::Tokenizer(Arc::new(
        tailrace_engine::token_counter(&file).with_context(|| format!("the tokenizer of {model}"))?,
    )))
}

pub fn opener(target: String, options: Options) -> Box<dyn Fn() -> Result<Arc<dyn Generate>, String>> {
    Box::new(move || tailrace::open(&target, &options).map_err(|error| error.to_string()))
}

pub fn add_to(
    plan: &mut Plan,
    targets: Vec<String>,
    prompts: &PromptArgs,
    prices: &PriceArgs,
    options: &Options,
    runtime: &Handle,
) -> Result<()> {
    let targets = Vec::from_iter(targets.iter().map(|target| split_name(target)));
    let given = options.tokenizer.as_deref().map(|model| open_tokenizer(model, None)).transpose()?;
    // A model of this process has its own. Opening it also finds a mistyped one before any run.
    let own = |&(_, target): &(_, &str)| match Client::is_remote(target) {
        true => Ok(given.clone().unwrap_or(Counter::None)),
        false => open_tokenizer(target, options.revision.as_deref()),
    };
    let counters: Vec<_> = targets.iter().map(own).collect::<Result<_>>()?;
    let workloads = prompts.workloads(
        given.as_ref().or(counters.iter().find(|it| !matches!(it, Counter::None))).unwrap_or(&Counter::None),
    )?;
    let (remote, mut pricing, mut aws) = (&options.remote, prices.pricing()?.unwrap_or_default(), None);

    let places = Vec::from_iter(targets.iter().map(|&(_, target)| target));
    for (index, (&(name, target), counter)) in targets.iter().zip(counters).enumerate() {
        let shown = without_secrets(plan, target, options)?;
        let name = name.unwrap_or(&shown).to_owned();
        if plan.subjects.iter().any(|other| other.about.name == name) {
            bail!("two targets are called `{name}`; name each, as NAME=TARGET");
        }
        if shown.starts_with("sagemaker://") && aws.is_none() {
            aws = Some(Arc::new(runtime.block_on(Aws::new(remote.region.as_deref(), remote.role_arn.as_deref()))?));
        }
        let hardware = match &aws {
            _ if !Client::is_remote(target) => Hardware::this_machine(),
            Some(aws) => runtime.block_on(hardware_of(&shown, remote, aws, &mut pricing)),
            None => Hardware::Unknown,
        };
        let is_streamed = prompts.generates()
            && remote.stream
            && !matches!(remote.dialect, Some(Dialect::JumpStart | Dialect::Labels));
        let mut about = About {
            name,
            target: shown,
            is_streamed,
            instance_type: None,
            instances: 1,
            price: None,
            is_stand_in: None,
            parameters: Default::default(),
        };
        prices.apply(&mut about, Position::of(index, &places), &hardware, &pricing, remote.model.as_ref())?;
        let mut own_options = options.clone();
        let adapters = adapter::request_names(target, &mut own_options);
        let with_adapters = |workload: &Workload| Workload { adapters: adapters.clone(), ..workload.clone() };
        plan.subjects.push(Subject {
            watched: aws.as_ref().and_then(|aws| runtime.block_on(watched(&about.target, remote.variant.clone(), aws))),
            about,
            open: opener(target.to_owned(), own_options),
            is_remote: Client::is_remote(target),
            counter,
            envelope: None,
            workloads: workloads.iter().map(with_adapters).collect(),
            loads: vec![Load::Concurrency(1)],
            length: Length::default(),
        });
    }
    let names = Vec::from_iter(plan.subjects.iter().map(|subject| subject.about.name.as_str()));
    plan.title = match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    };
    Ok(())
}
