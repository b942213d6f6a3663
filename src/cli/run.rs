//! `tailrace run`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use clap::builder::BoolishValueParser;
use tailrace::{Image, ImageSource, Message, Prompt, Request};
use tailrace_core::MAX_IMAGE_BYTES;
use tailrace_open::flags::adapter;
use tailrace_open::flags::model_args::ModelArgs;
use tailrace_open::flags::remote_args::RemoteArgs;

use super::answer::Transcript;
use super::{chat, note, retrieval};

const DEFAULT_MAX_TOKENS: usize = 256;
/// Far more text than any context holds.
const MAX_STDIN_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, such as HuggingFaceTB/SmolLM2-360M-Instruct, a folder, a .gguf, .tar.gz or .mar file,
    /// s3://bucket/prefix, http(s)://..., sagemaker://endpoint or bedrock://model
    target: String,

    /// The text to continue, embed or classify, or the query to rerank for; `-` reads it from standard input. Without one, this is a chat
    prompt: Option<String>,

    /// Answer the prompt as a user's message, through the model's chat template
    #[arg(long, env = "TAILRACE_CHAT", value_parser = BoolishValueParser::new())]
    chat: bool,

    /// A system prompt, which makes the prompt a user's message
    #[arg(long, env = "TAILRACE_SYSTEM", value_name = "TEXT")]
    system: Option<String>,

    /// An image to ask about, which makes the prompt a user's message; may be repeated
    #[arg(long, env = "TAILRACE_IMAGE_FILE", value_name = "FILE")]
    image: Vec<PathBuf>,

    /// Print the prompt's vector [default: on for an embedder in this process]
    #[arg(long, env = "TAILRACE_EMBED", requires = "prompt", conflicts_with_all = ["chat", "image", "system"], value_parser = BoolishValueParser::new())]
    embed: bool,

    /// A text for a reranker to score against the prompt; may be repeated
    #[arg(long, env = "TAILRACE_DOCUMENT", value_name = "TEXT", requires = "prompt", conflicts_with_all = ["chat", "image", "system", "embed"])]
    document: Vec<String>,

    /// Most tokens in an answer [default: 256, and no limit without a PROMPT]
    #[arg(long, env = "TAILRACE_MAX_TOKENS", value_name = "N")]
    max_tokens: Option<usize>,

    /// 0 always takes the likeliest token [default: 0, and with --top-p the model's own]
    #[arg(long, env = "TAILRACE_TEMPERATURE", allow_negative_numbers = true)]
    temperature: Option<f32>,

    /// Sample from the likeliest tokens that together have this probability
    #[arg(long, env = "TAILRACE_TOP_P", value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,

    /// Makes a sampled answer repeatable
    #[arg(long, env = "TAILRACE_SEED")]
    seed: Option<u64>,

    /// Print one JSON object at the end, in place of the stream
    #[arg(long, env = "TAILRACE_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    model_args: ModelArgs,

    #[command(flatten)]
    remote_args: RemoteArgs,
}

pub fn main(args: Args) -> Result<()> {
    let text = match args.prompt {
        Some(dash) if dash == "-" => Some(read_stdin()?),
        None if args.json => bail!("--json needs a PROMPT"),
        given => given,
    };
    let mut request = Request::new(Prompt::Chat(Vec::new()));
    request.max_tokens = args.max_tokens;
    // A greedy answer would take no notice of --top-p.
    request.sampling.temperature = args.temperature.or(args.top_p.is_none().then_some(0.0));
    request.sampling.top_p = args.top_p;
    (request.implied.max_tokens, request.implied.temperature) = (args.max_tokens.is_none(), args.temperature.is_none());
    request.sampling.seed = args.seed;
    request.validate()?;

    let images = args.image.iter().map(|path| read_image(path)).collect::<Result<Vec<_>>>()?;
    let mut options = args.remote_args.add_to(args.model_args.into());
    request.adapter = adapter::request_names(&args.target, &mut options).pop();

    let model = tailrace::open(&args.target, &options)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let system = args.system.map(|text| Message::new("system", text));
    let Some(text) = text else { return chat::main(&*model, request, system, images, &runtime) };
    let (is_chat, adapter) = (args.chat || system.is_some() || !images.is_empty(), request.adapter.as_deref());
    if !args.document.is_empty() {
        return runtime.block_on(retrieval::rerank(&*model, &text, &args.document, adapter, args.json));
    } else if args.embed || model.model().embedding_size.is_some() && !is_chat {
        return runtime.block_on(retrieval::embed(&*model, text, adapter, args.json));
    }
    request.prompt = match is_chat {
        true => Prompt::Chat(system.into_iter().chain([chat::question(&text, images)]).collect()),
        false => Prompt::Text(text),
    };
    request.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let (began, mut transcript) = (Instant::now(), Transcript::default());
    let events = runtime.block_on(model.generate(request))?;
    let timed = runtime.block_on(transcript.follow(events, began, !args.json));
    if args.json {
        let result =
            timed.as_ref().map_or_else(|error| transcript.broken_off(error), |timed| timed.to_json(&transcript));
        writeln!(io::stdout(), "{result}")?;
        timed?;
    } else {
        writeln!(io::stdout())?;
        note(timed?.summary());
    }
    if !is_chat && model.model().has_chat_template && transcript.text.trim().is_empty() && args.max_tokens != Some(0) {
        note("The model took the prompt for a finished text, and added nothing. To ask it as a question, add --chat.");
    }
    Ok(())
}

fn read_image(path: &Path) -> Result<Image> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the image {}", path.display()))?;
    if bytes.len() > MAX_IMAGE_BYTES {
        bail!("{} is over the limit of {} MiB for an image; scale it down", path.display(), MAX_IMAGE_BYTES >> 20);
    }
    Ok(Image::new(0, ImageSource::Bytes(bytes.into())))
}

/// Without what an editor or a shell adds: a byte-order mark, carriage returns and a last line end.
fn read_stdin() -> Result<String> {
    let mut text = String::new();
    io::stdin()
        .take(MAX_STDIN_BYTES + 1)
        .read_to_string(&mut text)
        .context("cannot read the prompt from standard input")?;
    if text.len() as u64 > MAX_STDIN_BYTES {
        bail!("the prompt is over the limit of {} MiB", MAX_STDIN_BYTES >> 20);
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
