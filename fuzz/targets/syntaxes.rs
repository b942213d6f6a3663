//! A model's reply in each syntax of tool calls and reasoning. An input is a byte for the syntax, a byte of options, a
//! byte that seeds the cuts, and the reply.
//!
//! The reply comes from an endpoint, as text that is cut anywhere, or from a model in this process, as tokens. Only the
//! second has special tokens and grammars.

#![no_main]

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, LazyLock, Mutex};

use futures_util::{FutureExt, StreamExt, stream};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tailrace_backend::{self as backend, Backend, Batch, CacheCapacity, Capacity, KvType, Logits, Output, Sink, Want};
use tailrace_checkpoint::TextFiles;
use tailrace_core::{
    Answer, BoxFuture, End, Error, Event, EventStream, FinishReason, Generate, Message, ModelInfo, Piece, Prompt,
    Request, Stats, ToolChoice,
};
use tailrace_engine::{Engine, Options, Speculation, Templated, Text};
use tailrace_fuzz::block_on;

const END: &str = "<|eos|>";
/// The tags after which these templates' models wait.
const END_TAGS: [&str; 4] = [END, "<|return|>", "<|call|>", "<|tool_response>"];
const CONTEXT: usize = 8192;
/// A grammar may want more tokens than the reply has, to close what it has opened.
const EXTRA_TOKENS: usize = 32;

// The bits of the options.
const IS_LOCAL: u8 = 1;
const AT_MOST_ONE_CALL: u8 = 2;
const SHOWS_SPECIAL_TOKENS: u8 = 4;
const IS_STRICT: u8 = 8;
const DEMANDS_A_CALL: u8 = 16;

#[derive(Deserialize)]
struct Syntax {
    template: String,
}

static MODELS: LazyLock<Vec<(Templated, Local)>> = LazyLock::new(|| {
    let syntaxes: Vec<Syntax> = serde_json::from_str(include_str!("../syntaxes.json")).unwrap();
    let gateway = |template| Templated::new(text(template, false).0, Box::new(Endpoint(ModelInfo::default())), true);
    syntaxes.iter().map(|syntax| (gateway(&syntax.template), Local::start(&syntax.template))).collect()
});
/// What the [`Endpoint`] sends next.
static PARTS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// A tokenizer with a token for each character and for each of the template's tags, and the size of its vocabulary.
fn text(template: &str, tags_are_special: bool) -> (Text, usize) {
    let characters = ('\t'..='\n').chain(' '..='~').chain("é水".chars());
    let vocabulary = Map::from_iter(characters.zip(0..).map(|(character, id)| (character.to_string(), json!(id))));
    let tag = Regex::new(r#"<[^\s<>{}=']*[|_][^\s<>{}=']*>|</?think>|\[/?[A-Z_]{4,}\]"#).unwrap();
    let tags = BTreeSet::from_iter(tag.find_iter(template).map(|tag| tag.as_str()).chain([END]));
    let added = tags.iter().zip(vocabulary.len()..).map(|(tag, id)| {
        json!({
            "id": id, "content": tag, "special": tags_are_special || END_TAGS.contains(tag),
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": []});
    let tokenizer = json!({"added_tokens": Vec::from_iter(added), "decoder": {"type": "Fuse"}, "model": model});
    let files = TextFiles {
        tokenizer: tokenizer.to_string(),
        chat_template: Some(template.to_owned()),
        special_tokens: [("eos_token".to_owned(), END.to_owned())].into(),
        ..TextFiles::default()
    };
    (Text::new(files).unwrap(), vocabulary.len() + tags.len())
}

struct Endpoint(ModelInfo);

impl Generate for Endpoint {
    fn generate(&self, _: Request) -> BoxFuture<'_, Result<EventStream, Error>> {
        let parts = std::mem::take(&mut *PARTS.lock().unwrap());
        let pieces = parts.into_iter().map(|text| Event::Piece(Piece { text, ..Piece::default() }));
        let events = stream::iter(pieces.chain([Event::End(End::default())]).map(Ok)).boxed();
        async { Ok(events) }.boxed()
    }

    fn model(&self) -> &ModelInfo {
        &self.0
    }

    fn health(&self) -> Result<Stats, Error> {
        Ok(Stats::default())
    }
}

/// A model that likes the tokens of `wishes` best, one after the other, and its end token next best.
struct Wishful {
    capacity: Capacity,
    wishes: Arc<Mutex<VecDeque<u32>>>,
    end_id: u32,
}

impl Backend for Wishful {
    fn capacity(&self) -> &Capacity {
        &self.capacity
    }

    fn placement(&self) -> backend::Placement {
        backend::Placement::on_cpu(String::new(), 1)
    }

    fn step(&mut self, batch: &Batch, sink: Sink<'_>) -> Result<(), backend::Error> {
        for (row, &want) in batch.wants().iter().enumerate().filter(|(_, want)| **want != Want::Nothing) {
            let wish = self.wishes.lock().unwrap().pop_front().unwrap_or(self.end_id);
            let mut values = vec![-20.0; self.capacity.vocab_size];
            values[self.end_id as usize] = -10.0;
            values[wish as usize] = 0.0;
            let logits = Logits { values: &values, arg_max: wish, log_sum_exp: 0.0 };
            sink(0, row, if want == Want::ArgMax { Output::ArgMax(wish) } else { Output::Logits(logits) });
        }
        Ok(())
    }
}

struct Local {
    engine: Engine,
    text: Text,
    wishes: Arc<Mutex<VecDeque<u32>>>,
}

impl Local {
    fn start(template: &str) -> Self {
        let (own_text, vocab_size) = text(template, true);
        let capacity = Capacity {
            vocab_size,
            context: CONTEXT,
            caches: vec![CacheCapacity::Paged { blocks: CONTEXT / backend::BLOCK_TOKENS, window: None }],
            kv_type: KvType::F16,
            max_batch: 1,
            step_tokens: CONTEXT,
            indivisible_rows: 0,
            runs_whole_texts: false,
            draws_tokens: false,
            workers: 1,
            weight_bytes: 1,
            attention_break_even: CONTEXT,
            drafter: None,
        };
        let wishes = Arc::default();
        let end_id = own_text.end_ids()[0];
        let backend: Box<dyn Backend> = Box::new(Wishful { capacity, wishes: Arc::clone(&wishes), end_id });
        let options = Options { prefix_cache: false, ..Options::default() };
        let engine = Engine::start("model", own_text, backend.into(), Speculation::Off, &options).unwrap();
        Self { engine, text: text(template, true).0, wishes }
    }
}

fn request(options: u8) -> Request {
    let properties = json!({
        "code": {"type": "string"},
        "id": {"type": ["string", "null"]},
        "n": {"type": "integer"},
        "on": {"type": "array", "items": {"type": "boolean"}},
    });
    let schema = json!({"properties": properties, "required": ["n"], "additionalProperties": false});
    let mut request = Request::new(Prompt::Chat(vec![Message::new("user", "Q")]));
    request.chat.tools = vec![
        json!({"function": {"name": "f", "parameters": schema, "strict": options & IS_STRICT != 0}}),
        json!({"function": {"name": "g"}}),
    ];
    request.chat.at_most_one_call = options & AT_MOST_ONE_CALL != 0;
    request.show_special_tokens = options & SHOWS_SPECIAL_TOKENS != 0;
    request.sampling.temperature = Some(0.0);
    request
}

/// No answer may fail, since the grammar can enforce all of the tools' schemas.
fn answer(model: &dyn Generate, request: Request) -> Answer {
    let max_calls = if request.chat.at_most_one_call { 1 } else { usize::MAX };
    let answer = block_on(async { Answer::collect(model.generate(request).await?).await }).unwrap();
    let calls = answer.tool_calls();
    assert!(calls.len() <= max_calls, "{calls:?}");
    assert!(calls.iter().enumerate().all(|(index, call)| call.index == index && !call.id.is_empty()), "{calls:?}");
    answer
}

/// The reasoning, the text and the calls must not depend on where the reply is cut.
fn check_cuts(gateway: &Templated, reply: &str, options: u8, seed: u8) {
    let read = |parts: Vec<String>| {
        *PARTS.lock().unwrap() = parts;
        let answer = answer(gateway, request(options));
        let calls = Vec::from_iter(answer.tool_calls().into_iter().map(|call| (call.name, call.arguments)));
        (answer.reasoning(), answer.text(), calls)
    };
    let mut rng = fastrand::Rng::with_seed(seed.into());
    let mean_chars = 1 + seed % 8;
    let parts = reply.split_inclusive(|_| rng.u8(..mean_chars) == 0).map(str::to_owned).collect();
    assert_eq!(read(vec![reply.to_owned()]), read(parts));
}

/// An answer that has ended of itself must have the call that was demanded, and strict arguments must fit their schema.
fn check_promises(model: &Local, reply: &str, options: u8) {
    let wishes = model.text.token_ids(reply, false).unwrap();
    let mut request = request(options);
    request.max_tokens = Some(wishes.len() + EXTRA_TOKENS);
    if options & DEMANDS_A_CALL != 0 {
        request.chat.tool_choice = ToolChoice::Required;
    }
    *model.wishes.lock().unwrap() = wishes.into();
    let answer = answer(&model.engine, request);
    if answer.end.reason != FinishReason::EndToken {
        return;
    }
    let calls = answer.tool_calls();
    assert!(options & DEMANDS_A_CALL == 0 || !calls.is_empty(), "no call in {:?}", answer.text());
    for call in calls.iter().filter(|call| options & IS_STRICT != 0 && call.name == "f") {
        let arguments = serde_json::from_str::<Value>(&call.arguments);
        assert!(arguments.is_ok_and(|it| it["n"].is_number()), "{call:?}");
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let &[syntax, options, seed, ref reply @ ..] = bytes else { return };
    let (gateway, local) = &MODELS[usize::from(syntax) % MODELS.len()];
    let reply = String::from_utf8_lossy(reply);
    match options & IS_LOCAL {
        0 => check_cuts(gateway, &reply, options, seed),
        _ => check_promises(local, &reply, options),
    }
});
