//! `tailrace decode`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use serde_json::{Map, json};
use tailrace_wire::{Decoder, Dialect};

use super::note;

#[derive(clap::Args)]
pub struct Args {
    /// A reply's body, as it came [default: standard input]
    file: Option<PathBuf>,

    /// tgi, lmi, lmi-outputs, jumpstart, openai, torchserve or text [default: found from the bytes]
    #[arg(long, env = "TAILRACE_DIALECT")]
    dialect: Option<Dialect>,

    /// The body must be SageMaker's or Bedrock's frames [default: found from the bytes]
    #[arg(long, env = "TAILRACE_EVENT_STREAM", value_parser = BoolishValueParser::new())]
    event_stream: bool,

    /// Print one JSON object at the end, in place of the text
    #[arg(long, env = "TAILRACE_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
}

pub fn main(args: Args) -> Result<()> {
    let path = args.file.filter(|path| path.as_os_str() != "-");
    let unreadable =
        || format!("cannot read {}", path.as_ref().map_or("standard input".into(), |path| path.to_string_lossy()));
    let input: Box<dyn Read> = match &path {
        Some(path) => Box::new(File::open(path).with_context(unreadable)?),
        None => Box::new(io::stdin()),
    };
    let (mut input, mut out) = (BufReader::with_capacity(1 << 16, input), io::stdout().lock());
    let mut decoder = Decoder::new(args.dialect);
    if args.event_stream {
        decoder = decoder.framed(true);
    }
    let (mut pieces, mut text, mut result) = (Vec::new(), String::new(), Ok(()));
    while !decoder.is_over() {
        let bytes = input.fill_buf().with_context(unreadable)?;
        let len = bytes.len();
        result = if len == 0 { decoder.finish(&mut pieces) } else { decoder.push(bytes, &mut pieces) };
        input.consume(len);
        text.extend(pieces.drain(..).map(|piece| piece.text));
        if !args.json {
            out.write_all(text.as_bytes()).and_then(|()| out.flush())?;
            text.clear();
        }
    }

    let outcome = decoder.outcome();
    if args.json {
        let fields = [
            ("text", json!(text)),
            ("finish_reason", json!(outcome.finish_reason)),
            ("prompt_tokens", json!(outcome.usage.prompt_tokens)),
            ("completion_tokens", json!(outcome.usage.completion_tokens)),
            ("error", json!(result.as_ref().err().map(|error| error.summary()))),
        ];
        let stated =
            fields.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.to_owned(), value));
        writeln!(out, "{}", json!(Map::from_iter(stated)))?;
    } else if io::IsTerminal::is_terminal(&out) {
        writeln!(out)?;
    }
    if result.is_ok() && outcome.is_unknown_json {
        note("no dialect was recognised, so this is the JSON as it came");
    }
    if outcome.has_other_answers {
        note("the reply has several answers, and this is the first");
    }
    Ok(result?)
}
