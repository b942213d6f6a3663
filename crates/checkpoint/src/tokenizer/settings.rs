//! `tokenizer_config.json`, read as transformers' `AutoTokenizer` reads it.

use serde_json::{Value, json};

use crate::{Config, Error, Files};

pub(super) const ADDED_TOKENS: &str = "added_tokens_decoder";
const EXTRA_TOKENS: &str = "extra_special_tokens";
/// What transformers 4 called [`EXTRA_TOKENS`].
const ADDITIONAL_TOKENS: &str = "additional_special_tokens";

/// The roles that every tokenizer knows, in the order in which their tokens are added to a vocabulary.
const STANDARD_ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The tokenizer class of transformers. It decides which settings count, and their defaults.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// Takes the stages of `tokenizer.json` as they are.
    Generic,
    Llama,
    Gemma,
    Gpt2,
    GptNeoX,
    Qwen2,
    Roberta,
    Bert,
    /// As `Bert`, without token types.
    DistilBert,
}

impl Class {
    fn named(name: &str) -> Option<Self> {
        Some(match name.to_lowercase().trim_end_matches("fast") {
            "pretrainedtokenizer" | "tokenizersbackend" => Self::Generic,
            "llamatokenizer" => Self::Llama,
            "gemmatokenizer" => Self::Gemma,
            "gpt2tokenizer" => Self::Gpt2,
            "gptneoxtokenizer" => Self::GptNeoX,
            "qwen2tokenizer" => Self::Qwen2,
            "robertatokenizer" => Self::Roberta,
            "berttokenizer" | "electratokenizer" | "convberttokenizer" | "mobileberttokenizer" => Self::Bert,
            "distilberttokenizer" => Self::DistilBert,
            _ => return None,
        })
    }

    fn of_model(model_type: &str, declared_name: Option<&str>) -> Self {
        match (model_type, declared_name) {
            // Checkpoints of these families often declare the wrong class, so transformers does not ask them.
            ("qwen2", _) => Self::Qwen2,
            _ if is_qwen3_5_or_later(model_type) => Self::Qwen2,
            ("mistral" | "mixtral" | "phi3", _) => Self::Generic,
            (_, Some(name)) => Self::named(name).unwrap_or(Self::Generic),
            ("qwen3" | "qwen3_moe" | "qwen3_next" | "qwen3_vl" | "qwen3_vl_moe", None) => Self::Qwen2,
            ("gemma2" | "gemma3" | "gemma3_text", None) => Self::Gemma,
            ("gpt2" | "gptj", None) => Self::Gpt2,
            ("gpt_neox", None) => Self::GptNeoX,
            ("roberta", None) => Self::Roberta,
            ("bert" | "distilbert", None) => Self::Bert,
            (_, None) => Self::Generic,
        }
    }

    fn default_tokens(self) -> Value {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Generic => json!({}),
            Self::Llama => json!({"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
            Self::Gemma => json!({
                "bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>",
                "mask_token": "<mask>",
            }),
            Self::Gpt2 => json!({"bos_token": END, "eos_token": END, "unk_token": END}),
            Self::GptNeoX => json!({"bos_token": END, "eos_token": END, "unk_token": END, "pad_token": "<|padding|>"}),
            Self::Qwen2 => json!({"eos_token": END, "unk_token": END, "pad_token": END}),
            Self::Roberta => json!({
                "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>",
                "pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>",
            }),
            Self::Bert | Self::DistilBert => json!({
                "unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]", "cls_token": "[CLS]",
                "mask_token": "[MASK]",
            }),
        }
    }
}

pub(crate) struct TokenizerSettings {
    /// What the files say, and the class's default tokens.
    pub config: Config,
    pub(super) class: Class,
    pub(super) declared_class: Option<String>,
    pub(super) model_type: String,
    /// Llama's tokens, for a model whose class has no defaults. Templates get them, and the vocabulary does not.
    assumed_tokens: Value,
}

impl TokenizerSettings {
    pub fn read(source: &Files) -> Result<Self, Error> {
        let model = source.config_or_empty("config.json")?;
        let mut config = source.config_or_empty("tokenizer_config.json")?;
        if config.value(ADDED_TOKENS).is_none()
            && let Some(mut older) = source.optional_config("special_tokens_map.json")?
        {
            // The older file wins, except for this list.
            if config.value(ADDITIONAL_TOKENS).is_some() {
                older = older.without(ADDITIONAL_TOKENS);
            }
            config = config.with_overrides(older);
        }

        let declared_class = config.optional::<String>("tokenizer_class")?.or(model.optional("tokenizer_class")?);
        let model_type = model.model_type();
        let class = Class::of_model(&model_type, declared_class.as_deref());
        let is_declared_generic = declared_class.as_deref().and_then(Class::named) == Some(Class::Generic);
        let assumed_class = if class == Class::Generic && !is_declared_generic { Class::Llama } else { Class::Generic };
        Ok(Self {
            config: config.with_defaults(class.default_tokens()),
            class,
            declared_class,
            model_type,
            assumed_tokens: assumed_class.default_tokens(),
        })
    }

    /// Each token that has a role, such as `eos_token` or `image_token`, in the order in which they are added.
    pub(super) fn named_tokens(&self) -> Vec<(&str, &Value)> {
        let standard = STANDARD_ROLES.into_iter().filter_map(|role| Some((role, self.config.value(role)?)));
        let is_own_role = |key: &str| key.ends_with("_token") && !STANDARD_ROLES.contains(&key);
        let own = self.config.fields().iter().filter(|(key, _)| is_own_role(key));
        let extra = self.config.value(EXTRA_TOKENS).and_then(Value::as_object).into_iter().flatten();
        let others = own.chain(extra).map(|(role, token)| (role.as_str(), token));
        standard.chain(others).filter(|(_, token)| spelling(token).is_some()).collect()
    }

    /// The special tokens that have no role.
    pub(super) fn listed_tokens(&self) -> &[Value] {
        let list = |key| self.config.value(key).and_then(Value::as_array).filter(|list| !list.is_empty());
        list(EXTRA_TOKENS).or_else(|| list(ADDITIONAL_TOKENS)).map_or(&[], Vec::as_slice)
    }

    /// Each role and its token's spelling, as a template gets them.
    pub fn special_tokens(&self) -> impl Iterator<Item = (&str, &str)> {
        let assumed = self.assumed_tokens.as_object().into_iter().flatten();
        let assumed = assumed.filter(|(role, _)| !self.config.fields().contains_key(*role));
        let all = assumed.map(|(role, token)| (role.as_str(), token)).chain(self.named_tokens());
        all.filter_map(|(role, token)| Some((role, spelling(token)?)))
    }

    pub(super) fn token(&self, role: &str) -> Option<&str> {
        self.special_tokens().find(|(known, _)| *known == role).map(|(_, token)| token)
    }

    /// Whether the model is told which text of a pair each token belongs to.
    pub fn gives_token_types(&self) -> Result<bool, Error> {
        Ok(match self.config.optional::<Vec<String>>("model_input_names")? {
            Some(names) => names.iter().any(|name| name == "token_type_ids"),
            None => self.class == Class::Bert,
        })
    }

    pub fn refuse_unsupported(&self) -> Result<(), Error> {
        self.config.expect("sanitize_control_tokens", json!(false))?;
        Ok(self.config.expect("fast_tokenizer_files", json!([]))?)
    }
}

/// A token is a string, or an object with its `content`.
pub(super) fn spelling(token: &Value) -> Option<&str> {
    token.as_str().or_else(|| token["content"].as_str())
}

pub(super) fn is_qwen3_5_or_later(model_type: &str) -> bool {
    model_type.starts_with("qwen3_5") || model_type.starts_with("qwen4")
}
