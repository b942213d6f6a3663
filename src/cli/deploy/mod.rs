//! `tailrace deploy`.

mod args;
mod hints;
mod prepare;
mod verify;
mod workshop;

use anyhow::{Result, bail};
use clap::builder::BoolishValueParser;
use serde_json::json;
use tailrace::Options;
use tailrace_deploy::{Deployment, MODEL_NAME_VARIABLE, Order};
use tailrace_open::flags::aws_args::AwsArgs;

use self::args::OrderArgs;
use self::prepare::Preparer;
use self::verify::Verifier;
use super::compile::CompileArgs;
use super::json_flag::JsonFlag;
use super::signals::interruption;
use super::{WATCHER, price_list};

#[derive(clap::Args)]
pub struct Args {
    /// Skip the test request
    #[arg(long, env = "TAILRACE_NO_VERIFY", value_parser = BoolishValueParser::new())]
    no_verify: bool,

    /// Print the calls, and make none
    #[arg(long, env = "TAILRACE_DRY_RUN", value_parser = BoolishValueParser::new())]
    dry_run: bool,

    #[command(flatten)]
    aws_args: AwsArgs,

    #[command(flatten)]
    json: JsonFlag,

    #[command(flatten)]
    order_args: OrderArgs,

    #[command(flatten, next_help_heading = "Compiling")]
    compile_args: CompileArgs,
}

/// A misspelt variable would be passed over in silence, in a container that takes minutes to start.
fn warn_of_unknown_variables(order: &Order) {
    let serve = <super::serve::Args as clap::Args>::augment_args(clap::Command::new("serve"));
    let is_known = |name: &str| {
        ["TAILRACE_MODEL", MODEL_NAME_VARIABLE, "TAILRACE_CACHE", "TAILRACE_CUDA_LIBRARIES"].contains(&name)
            || serve.get_arguments().any(|flag| flag.get_env().is_some_and(|it| it == name))
    };
    for name in order.environment.keys().filter(|name| name.starts_with("TAILRACE_") && !is_known(name)) {
        super::note(format_args!("warning: {name} is no variable of `tailrace serve`"));
    }
}

pub async fn main(args: Args) -> Result<()> {
    let (order, sources) = args.order_args.resolve()?;
    warn_of_unknown_variables(&order);
    let mut deployment = Deployment::new(args.aws_args.connect().await?, order, WATCHER)?;
    let (prices, instance_type) = (price_list(&deployment.aws), &deployment.order.instance_type);
    let price = if args.dry_run { prices.known(instance_type) } else { prices.current(instance_type).await };
    let hourly_cost = deployment.quote(price.as_ref());
    if !args.dry_run {
        deployment.look_ahead().await?;
    }
    let mut preparer = Preparer::new(&deployment, Options::from(args.compile_args), args.dry_run);
    let (models, roles) = preparer.prepare(&sources).await?;
    if args.dry_run {
        let calls = deployment.calls(&models).await?;
        let listed =
            calls.iter().map(|it| json!({"service": it.service, "operation": it.operation, "input": it.input}));
        let result = json!({"hourly_cost": hourly_cost, "calls": Vec::from_iter(listed)});
        return args.json.print(result, Vec::from_iter(calls.iter().map(ToString::to_string)).join("\n"));
    }

    let order = &deployment.order;
    let verifier = Verifier { order, roles: &roles, dialect: args.order_args.dialect(), aws_args: &args.aws_args };
    let verify = (!args.no_verify).then_some(async || verifier.ask_all().await);
    let interrupted = interruption()?;
    let deployed = tokio::select! {
        deployed = deployment.run(&models, verify) => deployed?,
        () = interrupted => bail!("interrupted. {}", deployment.how_to_go_on()),
    };
    let result = json!({
        "name": order.name,
        "change": deployed.change,
        "config": deployed.config,
        "image": deployed.image,
        "model_data": deployed.model_data[0],
        "components": Vec::from_iter(order.component_names().filter(|_| order.has_components())),
        "openai_url": hints::openai_url(&deployment, &roles),
        "hourly_cost": hourly_cost,
        "answer": deployed.answer,
    });
    let proof = deployed.answer.map(|answer| format!(", and answered {answer:?}")).unwrap_or_default();
    let hints = hints::all(&deployment, &roles);
    args.json.print(result, format_args!("`{}` is InService ({}){proof}\n{hints}", order.name, deployed.change))
}
