//! `tailrace run`.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::builder::BoolishValueParser;
use futures_util::StreamExt;
use serde_json::json;
use tailrace::{End, Event, FinishReason, Generate, Message, Prompt, Request};

use super::model_args::ModelArgs;
use super::note;

/// Far more text than any context holds.
const MAX_STDIN_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A hub id, such as HuggingFaceTB/SmolLM2-360M-Instruct, or a folder
    model: String,

    /// The text to continue; `-` reads it from standard input
    prompt: String,

    /// Answer the prompt as a user's message, through the model's chat template
    #[arg(long, env = "TAILRACE_CHAT", value_parser = BoolishValueParser::new())]
    chat: bool,

    /// Most tokens in the answer
    #[arg(long, env = "TAILRACE_MAX_TOKENS", value_name = "N", default_value_t = 256)]
    max_tokens: usize,

    /// 0 always takes the likeliest token
    #[arg(long, env = "TAILRACE_TEMPERATURE", default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,

    /// Makes a sampled answer repeatable
    #[arg(long, env = "TAILRACE_SEED")]
    seed: Option<u64>,

    /// Print one JSON object at the end, in place of the stream
    #[arg(long, env = "TAILRACE_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    model_args: ModelArgs,
}

pub fn main(args: Args) -> Result<()> {
    let text = if args.prompt == "-" { read_stdin()? } else { args.prompt };
    let mut request =
        Request::new(if args.chat { Prompt::Chat(vec![Message::new("user", text)]) } else { Prompt::Text(text) });
    request.max_tokens = Some(args.max_tokens);
    request.sampling.temperature = args.temperature;
    request.sampling.seed = args.seed;
    request.validate()?;

    let model = tailrace::open(&args.model, &args.model_args.into())?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let mut stdout = io::stdout();
    if args.json {
        let mut text = Vec::new();
        let timed = runtime.block_on(stream(&*model, request, &mut text))?;
        writeln!(stdout, "{}", timed.to_json(&String::from_utf8_lossy(&text)))?;
    } else {
        let timed = runtime.block_on(stream(&*model, request, &mut stdout));
        writeln!(stdout)?;
        note(timed?.summary());
    }
    Ok(())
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

async fn stream(model: &dyn Generate, request: Request, out: &mut impl Write) -> Result<Timed> {
    let (began, mut prefill) = (Instant::now(), Duration::ZERO);
    let mut events = model.generate(request).await?;
    while let Some(event) = events.next().await {
        match event? {
            Event::Start(_) => prefill = began.elapsed(),
            Event::Piece(piece) => out.write_all(piece.text.as_bytes()).and_then(|()| out.flush())?,
            Event::End(end) => return Ok(Timed { end, prefill, decode: began.elapsed() - prefill }),
        }
    }
    bail!("the answer was cut off")
}

struct Timed {
    end: End,
    /// Until the first token.
    prefill: Duration,
    decode: Duration,
}

impl Timed {
    fn prefill_rate(&self) -> f64 {
        self.end.usage.prompt_tokens as f64 / self.prefill.as_secs_f64()
    }

    /// The first token comes with the prefill, so one alone has no rate.
    fn decode_rate(&self) -> Option<f64> {
        let tokens = self.end.usage.completion_tokens;
        (tokens > 1).then(|| (tokens - 1) as f64 / self.decode.as_secs_f64())
    }

    fn summary(&self) -> String {
        let usage = self.end.usage;
        let decode = self.decode_rate().map(|rate| format!(" at {rate:.1} tokens/s")).unwrap_or_default();
        let cut = if self.end.reason == FinishReason::Length { ", ended by the length limit" } else { "" };
        let prefill = self.prefill_rate();
        format!(
            "prompt: {} tokens at {prefill:.1} tokens/s; answer: {} tokens{decode}{cut}",
            usage.prompt_tokens, usage.completion_tokens
        )
    }

    fn to_json(&self, text: &str) -> serde_json::Value {
        json!({
            "text": text,
            "finish_reason": if self.end.reason == FinishReason::Length { "length" } else { "stop" },
            "prompt_tokens": self.end.usage.prompt_tokens,
            "completion_tokens": self.end.usage.completion_tokens,
            "accepted_prediction_tokens": self.end.usage.guessed_tokens,
            "prefill_tokens_per_second": self.prefill_rate(),
            "decode_tokens_per_second": self.decode_rate(),
        })
    }
}
