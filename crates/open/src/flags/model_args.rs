use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;

use super::{adapter, size};
use crate::Options;

/// The flags of every command that reads a model's weights.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct WeightArgs {
    /// Branch, tag or commit of a hub model [default: main]
    #[arg(long, env = "TAILRACE_REVISION")]
    revision: Option<String>,

    /// auto, exact, bf16, int8 or int4 [default: auto, which keeps the model's own weights]
    #[arg(long, env = "TAILRACE_WEIGHTS")]
    weights: Option<String>,

    /// Compute threads [default: the physical cores that this process may use]
    #[arg(long, env = "TAILRACE_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,

    /// Instruction set: amx, avx512, avx2, i8mm, neon or portable, which give the same bits, or amxbf16, avx512bf16 or
    /// neonbf16, which round activations [default: the fastest that --weights allows]
    #[arg(long, env = "TAILRACE_ISA")]
    isa: Option<String>,
}

/// The flags of every command that runs a model.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    #[command(flatten)]
    weight_args: WeightArgs,

    /// auto, cpu or cuda [default: auto, which takes NVIDIA GPUs if there are any]
    #[arg(long, env = "TAILRACE_DEVICE")]
    device: Option<String>,

    /// Split the model over so many devices [default: the fewest that hold it]
    #[arg(long, env = "TAILRACE_TENSOR_PARALLEL", value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    tensor_parallel: Option<u8>,

    /// Bind compute threads to cores or NUMA nodes, where they cover all of those [default: on]
    #[arg(long, env = "TAILRACE_PIN_THREADS", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pin_threads: Option<bool>,

    /// Most tokens in a prompt and its answer together [default: the model's]
    #[arg(long, env = "TAILRACE_CONTEXT", value_name = "TOKENS")]
    context: Option<NonZero<usize>>,

    /// Memory for keys and values, such as 2GiB [default: by the model and the free memory]
    #[arg(long, env = "TAILRACE_KV_CACHE", value_name = "SIZE", value_parser = size::parse)]
    kv_cache: Option<usize>,

    /// The type of cached keys and values: f16, int16, or int8, which takes half the memory [default: f16 for exact
    /// weights and on a GPU, and otherwise int16]
    #[arg(long, env = "TAILRACE_KV", value_name = "TYPE")]
    kv: Option<String>,

    /// Reuse the work done on prompts that begin alike [default: on]
    #[arg(long, env = "TAILRACE_PREFIX_CACHE", value_name = "on|off", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    prefix_cache: Option<bool>,

    /// Guess tokens ahead, which never changes an answer: lookup, mtp, self, off or a draft model [default: auto,
    /// which is mtp for a model with such a head, and otherwise lookup]
    #[arg(long, env = "TAILRACE_SPECULATE", value_name = "MODE|MODEL")]
    speculate: Option<String>,

    /// A Jinja file to lay out chats with [default: the model's own]
    #[arg(long, env = "TAILRACE_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<PathBuf>,

    /// A LoRA adapter: a folder, a hub id, an archive or s3://bucket/prefix, or a remote endpoint's name for one. It may
    /// be repeated. Among several models, write NAME@MODEL=PATH
    #[arg(long, env = "TAILRACE_ADAPTER", value_name = "NAME=PATH", value_delimiter = ',', value_parser = adapter::parse)]
    adapter: Vec<(String, String)>,

    /// Memory for the weights of the adapters that are in use [default: 2GiB]
    #[arg(long, env = "TAILRACE_ADAPTER_MEMORY", value_name = "SIZE", value_parser = size::parse)]
    adapter_memory: Option<usize>,

    /// Most images in a request; 0 leaves a model's vision tower unloaded [default: 32]
    #[arg(long, env = "TAILRACE_MAX_IMAGES", value_name = "N")]
    max_images: Option<usize>,

    /// Most requests that run at once [default: 64]
    #[arg(long, env = "TAILRACE_MAX_BATCH", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    max_batch: Option<u16>,

    /// Most requests that wait beside those; more are refused [default: 256]
    #[arg(long, env = "TAILRACE_MAX_QUEUE", value_name = "N")]
    max_queue: Option<usize>,

    /// After so long in one step, the engine counts as stuck [default: 60, and more for a large or slow model]
    #[arg(long, env = "TAILRACE_STEP_TIMEOUT", value_name = "SECONDS", value_parser = super::seconds)]
    step_timeout: Option<Duration>,
}

impl From<WeightArgs> for Options {
    fn from(args: WeightArgs) -> Self {
        let WeightArgs { revision, weights, threads, isa } = args;
        Self { revision, weights, isa, threads: threads.and_then(NonZero::new), ..Self::default() }
    }
}

impl From<ModelArgs> for Options {
    fn from(args: ModelArgs) -> Self {
        let mut options = Self::from(args.weight_args);
        options.device = args.device;
        options.tensor_parallel = args.tensor_parallel.and_then(NonZero::new);
        options.pin_threads = args.pin_threads;
        options.context = args.context;
        options.kv_cache = args.kv_cache;
        options.kv = args.kv;
        options.prefix_cache = args.prefix_cache;
        options.chat_template = args.chat_template;
        options.speculate = args.speculate;
        options.adapters = args.adapter;
        options.adapter_memory = args.adapter_memory;
        options.max_images = args.max_images;
        options.max_batch = args.max_batch.and_then(NonZero::new);
        options.max_queue = args.max_queue;
        options.step_timeout = args.step_timeout;
        options
    }
}
