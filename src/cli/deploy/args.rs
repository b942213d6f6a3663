//! The flags of `tailrace deploy`, and the order that they make.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::builder::BoolishValueParser;
use clap::value_parser;
use tailrace::Dialect;
use tailrace_deploy::{Container, Hosting, ModelNames, Order, Rolling, Routing, Scaling, Share, Vpc};
use tailrace_open::flags::{adapter, size, split_name};

use crate::cli::image::executable;
use crate::cli::{assignment, cuda};

#[derive(clap::Args)]
pub struct OrderArgs {
    /// A hub id, a folder, a .gguf, .tar.gz or .mar file, or s3://bucket/prefix. As NAME=MODEL it is an inference
    /// component, and there may be several
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,

    /// The endpoint to create or update
    #[arg(long, env = "TAILRACE_NAME")]
    name: String,

    /// Such as ml.c7i.2xlarge
    #[arg(long, env = "TAILRACE_INSTANCE_TYPE", value_name = "TYPE")]
    instance_type: String,

    /// The execution role, with which SageMaker reads the artifacts and the image
    #[arg(long, env = "TAILRACE_ROLE", value_name = "ARN")]
    role: String,

    /// A LoRA adapter, as an inference component; may be repeated. Among several models, write NAME@MODEL=PATH
    #[arg(long, env = "TAILRACE_ADAPTER", value_name = "NAME=PATH", value_delimiter = ',', value_parser = adapter::parse)]
    adapter: Vec<(String, String)>,

    /// Queue the requests, which may then take an hour, and leave their replies in S3
    #[arg(long = "async", env = "TAILRACE_ASYNC", value_parser = BoolishValueParser::new())]
    is_async: bool,

    /// The production variant's name
    #[arg(long, env = "TAILRACE_VARIANT", value_name = "NAME", default_value = "AllTraffic")]
    variant: String,

    /// A tag for all that is created; may be repeated
    #[arg(long, env = "TAILRACE_TAG", value_name = "KEY=VALUE", value_parser = assignment)]
    tag: Vec<(String, String)>,

    #[command(flatten)]
    scale: ScaleArgs,

    #[command(flatten)]
    container: ContainerArgs,

    #[command(flatten)]
    instance: InstanceArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Scaling")]
struct ScaleArgs {
    /// [default: --min-instances, or 1]
    #[arg(long, env = "TAILRACE_INSTANCES", value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    instances: Option<u32>,

    /// The fewest that autoscaling leaves. With 0, an idle endpoint costs nothing, and a call wakes it
    /// [default: --instances, or 1]
    #[arg(long, env = "TAILRACE_MIN_INSTANCES", value_name = "N", value_parser = value_parser!(u32).range(0..=1000))]
    min_instances: Option<u32>,

    /// Scale on concurrent requests, up to this many
    #[arg(long, env = "TAILRACE_MAX_INSTANCES", value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    max_instances: Option<u32>,

    /// The concurrent requests for each instance that autoscaling and routing aim at
    #[arg(long, env = "TAILRACE_TARGET_CONCURRENCY", value_name = "N", default_value = "8", value_parser = value_parser!(u32).range(1..))]
    target_concurrency: u32,

    /// Which instance gets a request [default: prefix, where a model that generates may have several]
    #[arg(long, env = "TAILRACE_ROUTING")]
    routing: Option<Strategy>,

    /// How much of a request decides its instance under prefix routing, from 1024 to 65536 [default: 4096]
    #[arg(long, env = "TAILRACE_PREFIX_LENGTH", value_name = "BYTES", value_parser = value_parser!(u32).range(1024..=65_536))]
    prefix_length: Option<u32>,

    /// Update this share of the instances at a time, from 5 to 50 [default: all at once]
    #[arg(long, env = "TAILRACE_ROLLING", value_name = "PERCENT", value_parser = batch_percent)]
    rolling: Option<u32>,

    /// After each batch of a rolling update, up to 3600 [default: 60]
    #[arg(long, env = "TAILRACE_ROLLING_WAIT", value_name = "SECONDS", requires = "rolling", value_parser = value_parser!(u32).range(0..=3600))]
    rolling_wait: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Strategy {
    Prefix,
    LeastOutstanding,
    Random,
}

fn batch_percent(text: &str) -> Result<u32, &'static str> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    percent.filter(|percent| (5..=50).contains(percent)).ok_or("expected a percentage from 5 to 50")
}

#[derive(clap::Args)]
#[command(next_help_heading = "Container")]
struct ContainerArgs {
    /// A variable for the container; may be repeated
    #[arg(long, env = "TAILRACE_ENV", value_name = "NAME=VALUE", value_parser = assignment, hide_env_values = true)]
    env: Vec<(String, String)>,

    /// Deploy another container, with the artifacts as they are
    #[arg(long, env = "TAILRACE_IMAGE", value_name = "URI", conflicts_with_all = ["binary", "base", "weights"])]
    image: Option<String>,

    /// Another build of Tailrace, such as the release's archive for arm64 [default: this one]
    #[arg(long, env = "TAILRACE_BINARY", value_name = "FILE")]
    binary: Option<PathBuf>,

    /// An image to build on [default: nothing]
    #[arg(long, env = "TAILRACE_BASE", value_name = "REFERENCE")]
    base: Option<String>,

    /// What the container takes. Tailrace's own is told it; any other is tested in it [default: each is tried]
    #[arg(long, env = "TAILRACE_DIALECT")]
    dialect: Option<Dialect>,

    /// For an instance to fetch the artifacts, from 60 to 3600 [default: by their size]
    #[arg(long, env = "TAILRACE_DOWNLOAD_TIMEOUT", value_name = "SECONDS", value_parser = value_parser!(u64).range(60..=3600))]
    download_timeout: Option<u64>,

    /// For the container to become healthy, from 60 to 3600 [default: by the artifacts' size]
    #[arg(long, env = "TAILRACE_STARTUP_TIMEOUT", value_name = "SECONDS", value_parser = value_parser!(u64).range(60..=3600))]
    startup_timeout: Option<u64>,

    /// What a copy of each component reserves [default: an equal share of an instance without GPUs]
    #[arg(long, env = "TAILRACE_VCPUS", value_name = "N", value_parser = vcpus)]
    vcpus: Option<f64>,

    /// The same for GPUs or other accelerators [default: an equal share]
    #[arg(long, env = "TAILRACE_GPUS", value_name = "N", value_parser = value_parser!(u64).range(1..=64))]
    gpus: Option<u64>,

    /// The same for memory, from 128MiB [default: 1GiB]
    #[arg(long, env = "TAILRACE_MEMORY", value_name = "SIZE", value_parser = megabytes)]
    memory: Option<u64>,
}

fn vcpus(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|count| (0.25..=1024.0).contains(count))
        .ok_or("expected a number from 0.25 to 1024")
}

fn megabytes(text: &str) -> Result<u64, String> {
    Some(size::parse(text)? as u64 >> 20)
        .filter(|&size| size >= 128)
        .ok_or_else(|| "expected at least 128MiB".to_owned())
}

#[derive(clap::Args)]
#[command(next_help_heading = "Network and storage")]
struct InstanceArgs {
    /// The subnets of a VPC to run in [default: the endpoint's, or none]
    #[arg(long, env = "TAILRACE_SUBNETS", value_name = "IDS", value_delimiter = ',')]
    subnets: Vec<String>,

    /// That VPC's security groups
    #[arg(long, env = "TAILRACE_SECURITY_GROUPS", value_name = "IDS", value_delimiter = ',')]
    security_groups: Vec<String>,

    /// Encrypts the instances' volumes, and asynchronous replies [default: the endpoint's, or AWS's own]
    #[arg(long, env = "TAILRACE_KMS_KEY", value_name = "KEY")]
    kms_key: Option<String>,

    /// SageMaker's InferenceAmiVersion, which chooses the GPU driver [default: what the image needs]
    #[arg(long, env = "TAILRACE_AMI", value_name = "NAME")]
    ami: Option<String>,

    /// The instance's disk [default: twice the artifacts, and at least 30]
    #[arg(long, env = "TAILRACE_VOLUME_SIZE", value_name = "GB", value_parser = value_parser!(u64).range(1..=512))]
    volume_size: Option<u64>,

    /// Where the artifacts go [default: sagemaker-REGION-ACCOUNT, which is created]
    #[arg(long, env = "TAILRACE_BUCKET", value_name = "NAME")]
    bucket: Option<String>,
}

/// Where one of an order's models comes from, and each of its adapters.
pub struct Sources {
    pub model: String,
    pub adapters: Vec<String>,
}

impl ScaleArgs {
    /// The instances at the start, and their autoscaling.
    fn resolve(&self) -> Result<(u32, Option<Scaling>)> {
        let min = self.min_instances.or(self.instances).unwrap_or(1);
        // SageMaker starts every endpoint with an instance.
        let instances = self.instances.unwrap_or(min.max(1));
        let max = match self.max_instances {
            None if min == 0 => Some(instances),
            None if self.min_instances.is_some() => bail!("--min-instances {min} needs --max-instances"),
            max => max,
        };
        Ok((instances, max.map(|max| Scaling { min, max, target: self.target_concurrency.into() })))
    }

    fn routing(&self) -> Result<Option<Routing>> {
        Ok(Some(match (self.routing, self.prefix_length) {
            (None, None) => return Ok(None),
            (None | Some(Strategy::Prefix), length) => Routing::Prefix(length.unwrap_or(Routing::PREFIX_LENGTH)),
            (Some(_), Some(_)) => bail!("--prefix-length is for --routing prefix"),
            (Some(Strategy::LeastOutstanding), None) => Routing::LeastOutstanding,
            (Some(Strategy::Random), None) => Routing::Random,
        }))
    }
}

impl OrderArgs {
    pub fn dialect(&self) -> Option<Dialect> {
        self.container.dialect
    }

    /// Also says whether the models were given names of their own.
    fn models(&self) -> Result<(Vec<ModelNames>, Vec<Sources>, bool)> {
        let given = Vec::from_iter(self.models.iter().map(|text| split_name(text)));
        let (mut names, mut sources) = (Vec::new(), Vec::new());
        for &(name, model) in &given {
            if name.is_none() && given.len() > 1 {
                bail!("there are several models, so each needs a name; write NAME={model}");
            }
            names.push(ModelNames { name: name.unwrap_or(&self.name).to_owned(), adapters: Vec::new() });
            sources.push(Sources { model: model.to_owned(), adapters: Vec::new() });
        }
        for (given, place) in &self.adapter {
            let (name, model) = adapter::split_model(given);
            let index = match model {
                None if given == place => bail!("--adapter {place} needs a name; write --adapter NAME={place}"),
                None if names.len() > 1 => {
                    bail!("there are several models; say whose the adapter is, as --adapter {name}@MODEL=PATH")
                }
                None => Some(0),
                Some(model) => names.iter().position(|it| it.name == model),
            };
            let Some(index) = index else {
                bail!("--adapter {given} names none of the models; name one, as NAME=MODEL")
            };
            names[index].adapters.push(name.to_owned());
            sources[index].adapters.push(place.clone());
        }
        Ok((names, sources, given[0].0.is_some()))
    }

    pub fn resolve(&self) -> Result<(Order, Vec<Sources>)> {
        let Self { scale, container, instance, .. } = self;
        let ((models, sources, has_names), (instances, scaling)) = (self.models()?, scale.resolve()?);
        let share = Share { memory_mb: container.memory, vcpus: container.vcpus, accelerators: container.gpus };
        let sleeps = scaling.is_some_and(|scaling| scaling.min == 0);
        let asks_for_components = has_names || !self.adapter.is_empty() || share != Share::default();
        let hosting = match self.is_async {
            true if asks_for_components => bail!(
                "--async takes no NAME=MODEL, --adapter, --vcpus, --gpus or --memory, since its calls cannot name an \
                inference component"
            ),
            true => Hosting::Async,
            false if asks_for_components || sleeps => Hosting::Components,
            false => Hosting::RealTime,
        };
        let dialect = container.dialect.filter(|_| container.image.is_none());
        let dialect = dialect.map(|it| ("TAILRACE_DIALECT".into(), it.to_string()));
        let ids = |given: &[String]| given.iter().flat_map(|ids| ids.split_whitespace()).map(str::to_owned).collect();
        let vpc = Vpc { subnets: ids(&instance.subnets), security_groups: ids(&instance.security_groups) };
        let wait_seconds = scale.rolling_wait.unwrap_or(Rolling::WAIT_SECONDS);
        let order = Order {
            name: self.name.clone(),
            variant: self.variant.clone(),
            hosting,
            models,
            instance_type: self.instance_type.trim().to_lowercase(),
            instances,
            scaling,
            concurrency: scale.target_concurrency,
            routing: scale.routing()?,
            rolling: scale.rolling.map(|percent| Rolling { percent, wait_seconds }),
            share,
            role_arn: self.role.trim().to_owned(),
            container: container.resolve()?,
            environment: dialect.into_iter().chain(container.env.iter().cloned()).collect(),
            bucket: instance.bucket.clone(),
            vpc: Some(vpc).filter(|vpc| vpc.subnets.len() + vpc.security_groups.len() > 0),
            kms_key: instance.kms_key.as_deref().map(|key| key.trim().to_owned()),
            tags: self.tag.iter().cloned().collect(),
            machine_image: instance.ami.as_deref().map(|name| name.trim().to_owned()),
            volume_gb: instance.volume_size,
            download_seconds: container.download_timeout,
            startup_seconds: container.startup_timeout,
        };
        Ok((order, sources))
    }
}

impl ContainerArgs {
    fn resolve(&self) -> Result<Container> {
        Ok(match &self.image {
            Some(uri) => Container::Other(uri.trim().to_owned()),
            None => Container::Tailrace {
                executable: executable(self.binary.as_deref())?,
                cuda: cuda::libraries,
                base: self.base.clone(),
            },
        })
    }
}
