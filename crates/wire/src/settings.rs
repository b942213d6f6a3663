//! A request's settings, which a dialect takes as it writes them. What it leaves is refused by name, never dropped.

use serde_json::{Value, json};
use tailrace_core::{Error, NextTurn, Prompt, Request, ToolChoice};

use crate::Dialect;

/// The limit for a request that has none, where the far side's own would be 16 or 30.
pub(crate) const PLENTY_OF_TOKENS: usize = 512;

/// What the caller's own dialect may have called a setting.
const OTHER_SPELLINGS: [(&str, &str); 7] = [
    ("max_tokens", "`max_new_tokens`"),
    ("temperature", "`do_sample`"),
    ("truncate_prompt_tokens", "`truncate`"),
    ("logprobs", "`top_n_tokens`, `best_of`"),
    ("echo", "`decoder_input_details`, `prompt_logprobs`"),
    ("chat_template_kwargs", "`reasoning_effort`, `documents`"),
    (Settings::CONSTRAINT, "`grammar`, `json_schema`, `structured_outputs`, `guided_*`"),
];

/// The settings of a request that have not been written yet, under vLLM's names.
pub(crate) struct Settings {
    pub dialect: Dialect,
    left: Vec<Setting>,
}

struct Setting {
    name: &'static str,
    value: Value,
    need: Need,
}

#[derive(Clone, Copy, PartialEq)]
enum Need {
    Wanted,
    /// A default of the caller's dialect.
    Implied,
    /// It switches a control off.
    Neutral,
}

/// As it was written: 0.9, not 0.8999999761581421.
fn decimal(value: f32) -> Value {
    value.to_string().parse::<f64>().ok().into()
}

impl Settings {
    pub const CONSTRAINT: &str = "response_format";
    pub const IMAGES: &str = "image_url";
    pub const SHARE_PENALTY: &str = "parameters.frequency_penalty";

    pub fn of(request: &Request, dialect: Dialect) -> Self {
        let Request { sampling, chat, implied, .. } = request;
        let mut left = Vec::new();
        let mut add = |name, value: Option<Value>, need| left.extend(value.map(|value| Setting { name, value, need }));
        let unless = |is_implied| if is_implied { Need::Implied } else { Need::Wanted };
        add("max_tokens", request.max_tokens.map(Value::from), unless(implied.max_tokens));
        add("max_length", request.max_length.map(Value::from), unless(implied.max_tokens));
        add("temperature", sampling.temperature.map(decimal), unless(implied.temperature));
        let mut control = |name, value: Option<Value>, off: f64| {
            let need = if value.as_ref().and_then(Value::as_f64) == Some(off) { Need::Neutral } else { Need::Wanted };
            add(name, value, need);
        };
        control("repetition_penalty", sampling.repetition_penalty.map(decimal), 1.0);
        if !sampling.is_greedy() {
            control("top_k", sampling.top_k.map(Value::from), 0.0);
            control("top_p", sampling.top_p.map(decimal), 1.0);
            control("min_p", sampling.min_p.map(decimal), 0.0);
            control("typical_p", sampling.typical_p.map(decimal), 1.0);
            control("seed", sampling.seed.map(Value::from), f64::NAN);
        }
        let penalty = |value: f32| (value != 0.0).then(|| decimal(value));
        let flag = |is_set: bool, value: bool| is_set.then_some(value.into());
        let has_images = matches!(&request.prompt, Prompt::Chat(chat) if chat.iter().any(|it| !it.images.is_empty()));
        let wanted = [
            ("presence_penalty", penalty(sampling.presence_penalty)),
            ("frequency_penalty", penalty(sampling.frequency_penalty)),
            (Self::SHARE_PENALTY, penalty(sampling.share_penalty)),
            ("logit_bias", (!sampling.logit_bias.is_empty()).then(|| json!(sampling.logit_bias))),
            ("min_tokens", (request.min_tokens > 0).then(|| request.min_tokens.into())),
            ("truncate_prompt_tokens", request.truncate.map(Value::from)),
            ("add_special_tokens", request.add_special_tokens.map(Value::from)),
            ("stop", (!request.stop.is_empty()).then(|| json!(request.stop))),
            ("include_stop_str_in_output", flag(request.keep_stop && !request.stop.is_empty(), true)),
            ("stop_token_ids", (!request.stop_token_ids.is_empty()).then(|| json!(request.stop_token_ids))),
            ("skip_special_tokens", flag(request.show_special_tokens, false)),
            ("logprobs", request.logprobs.filter(|_| !implied.logprobs).map(Value::from)),
            ("echo", flag(request.echo, true)),
            ("adapter_id", request.adapter.clone().map(Value::from)),
            (Self::IMAGES, flag(has_images, true)),
            (Self::CONSTRAINT, flag(request.constraint.is_some(), true)),
            (
                "tools",
                (!chat.tools.is_empty() && (chat.tool_choice != ToolChoice::None || dialect == Dialect::OpenAi))
                    .then(|| json!(chat.tools)),
            ),
            ("add_generation_prompt", flag(chat.next_turn != NextTurn::Assistant, false)),
            ("continue_final_message", flag(chat.next_turn == NextTurn::Continued, true)),
        ];
        let variables = (!chat.variables.is_empty()).then(|| json!(chat.variables));
        add("chat_template_kwargs", variables, unless(implied.chat_variables));
        add("cache_salt", request.cache_salt.clone().map(Value::from), unless(implied.cache_salt));
        add("ignore_eos", flag(request.ignore_eos, true), unless(implied.ignore_eos));
        wanted.into_iter().for_each(|(name, value)| add(name, value, Need::Wanted));
        Self { dialect, left }
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        Some(self.left.remove(self.left.iter().position(|setting| setting.name == name)?).value)
    }

    pub fn rename(&mut self, object: &mut Value, name: &str, key: &str) {
        self.take(name).into_iter().for_each(|value| object[key] = value);
    }

    pub fn spell(&mut self, object: &mut Value, names: &[&str]) {
        names.iter().for_each(|name| self.rename(object, name, name));
    }

    pub fn drop_neutral(&mut self) {
        self.left.retain(|setting| setting.need != Need::Neutral);
    }

    pub fn max_tokens_or_plenty(&mut self) -> Value {
        self.take("max_tokens").unwrap_or(PLENTY_OF_TOKENS.into())
    }

    /// The start of `parameters`, for the dialects that refuse a temperature of 0.
    pub fn sampled_or_greedy(&mut self, request: &Request) -> Value {
        if request.sampling.is_greedy() {
            self.take("temperature");
        }
        json!({"do_sample": !request.sampling.is_greedy()})
    }

    pub fn text_prompt<'a>(&self, request: &'a Request) -> Result<&'a str, Error> {
        let (what, fix) = match &request.prompt {
            Prompt::Text(text) => return Ok(text),
            Prompt::Chat(_) => ("`messages`", "give --tokenizer for a chat template, or send a prompt"),
            Prompt::Pair(..) => ("a pair of texts", "send one text"),
            _ => ("token ids", "send text"),
        };
        Err(Error::invalid(format!("the endpoint's dialect, {}, does not take {what}; {fix}", self.dialect)))
    }

    pub fn refuse_the_rest(self) -> Result<(), Error> {
        let spelled = |Setting { name, .. }: &Setting| match OTHER_SPELLINGS.iter().find(|(own, _)| own == name) {
            Some((_, others)) => format!("`{name}` (or {others})"),
            None => format!("`{name}`"),
        };
        let names = Vec::from_iter(self.left.iter().filter(|setting| setting.need == Need::Wanted).map(spelled));
        if names.is_empty() {
            return Ok(());
        }
        let (names, dialect) = (names.join(", "), self.dialect);
        Err(Error::invalid(format!("the dialect {dialect} cannot express {names}; leave that out")))
    }
}
